//! Checks the index's candidates in the table, and halts the search once that has become too dear.

use super::Spec;
use super::bitmap::Bitmap;
use super::rows::Rows;
use crate::custom_scan::Hit;
use vector_ann_search::Tid;
use vector_ann_search::index::{Found, Halt, Verifier};

pub struct Checker<'a> {
    pub rows: &'a mut Rows,
    pub spec: &'a Spec,
    pub bitmap: Option<&'a Bitmap>,
    pub wasted: &'a mut f64,
    pub accepted: &'a mut usize,
    pub wanted: f64,
    /// The price of the next strategy, and whether the estimates favoured it all along.
    pub fallback: (f64, bool),
}

impl Verifier for Checker<'_> {
    fn foresee(&mut self, later: Tid, sooner: Tid) {
        if self.bitmap.is_none() {
            self.rows.heap.foresee(later, sooner);
        }
    }

    fn memory(&self) -> usize {
        super::memory()
    }

    fn verify(&mut self, tid: Tid) -> Result<Option<Found>, Halt> {
        self.judge(tid, Rows::check)
    }

    fn verify_known(&mut self, tid: Tid, distance: f64) -> Result<Option<Found>, Halt> {
        self.judge(tid, |rows, tid| rows.check_known(tid, distance))
    }
}

impl Checker<'_> {
    fn judge(
        &mut self,
        tid: Tid,
        check: impl FnOnce(&mut Rows, Tid) -> Option<Hit>,
    ) -> Result<Option<Found>, Halt> {
        let is_ruled_out = self.bitmap.is_some_and(|bitmap| !bitmap.may_hold(tid));
        if !is_ruled_out && let Some(Hit { tid, distance }) = check(self.rows, tid) {
            *self.accepted += 1;
            return Ok(Some(Found { distance: distance.unwrap_or(f64::NAN), tid }));
        }
        *self.wasted += self.spec.prices.rejection(is_ruled_out);
        let (fallback, is_favoured) = self.fallback;
        let to_come = *self.wasted * (self.wanted / (*self.accepted + 1) as f64 - 1.0);
        let patience = if is_favoured { 0.05 } else { 0.3 };
        if *self.wasted > fallback || *self.wasted > patience * fallback && to_come > fallback {
            Err(Halt)
        } else {
            Ok(None)
        }
    }
}
