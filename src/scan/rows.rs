//! Tests a table's rows against the filter, and measures the distances of those that pass.

use super::{Expressions, Spec};
use crate::custom_scan::Hit;
use crate::storage::{Detoaster, Heap, Row};
use crate::types::Kind;
use pgrx::pg_sys::{self, Datum, ExprState};
use vector_ann_search::Tid;
use vector_ann_search::codec::Metric;

pub struct Rows {
    pub heap: Heap,
    pub measurer: Measurer,
}

pub struct Measurer {
    node: *mut pg_sys::PlanState,
    pub row: Row,
    pub filter: *mut ExprState,
    column: *mut ExprState,
    kind: Kind,
    metric: Metric,
    pub detoaster: Detoaster,
    /// The query vector, in memory.
    pub query: Option<Datum>,
    pub checked: usize,
}

impl Rows {
    /// # Safety
    /// `scan` is the search's node, with its table, slot and filter set up, and outlasts the result.
    pub unsafe fn new(scan: &mut pg_sys::ScanState, expressions: Expressions, spec: &Spec) -> Rows {
        // SAFETY: the caller's promise.
        unsafe {
            let node = &raw mut scan.ps;
            let column = pg_sys::ExecInitExpr(expressions.column.cast(), node);
            (*scan.ps.ps_ExprContext).ecxt_scantuple = scan.ss_ScanTupleSlot;
            Rows {
                heap: Heap::new(scan.ss_currentRelation, (*scan.ps.state).es_snapshot, scan.ss_ScanTupleSlot),
                measurer: Measurer {
                    node,
                    row: Row::new(scan.ps.ps_ExprContext),
                    filter: scan.ps.qual,
                    column,
                    kind: spec.kind,
                    metric: spec.metric,
                    detoaster: Detoaster::new(),
                    query: None,
                    checked: 0,
                },
            }
        }
    }

    /// The row that an index points at, if it is visible and passes.
    pub fn check(&mut self, tid: Tid) -> Option<Hit> {
        pg_sys::check_for_interrupts!();
        self.heap.fetch(tid).then(|| self.measurer.test_and_measure(&self.heap))?
    }

    /// The same without reading its vector.
    pub fn check_known(&mut self, tid: Tid, distance: f64) -> Option<Hit> {
        pg_sys::check_for_interrupts!();
        (self.heap.fetch(tid) && self.measurer.test()).then(|| {
            self.measurer.checked += 1;
            Hit { tid: self.heap.loaded(), distance: Some(distance) }
        })
    }

    pub fn close(&mut self) {
        self.measurer.detoaster.close();
    }
}

impl Measurer {
    /// The row that `heap` has loaded, if it passes. The filter comes first: it may be row security.
    pub fn test_and_measure(&mut self, heap: &Heap) -> Option<Hit> {
        self.test().then(|| self.measure(heap))
    }

    fn test(&mut self) -> bool {
        self.row.reset();
        if self.row.passes(self.filter) {
            return true;
        }
        // SAFETY: the promise made to `Rows::new`.
        if let Some(counts) = unsafe { (*self.node).instrument.as_mut() } {
            counts.nfiltered1 += 1.0;
        }
        self.checked += 1;
        false
    }

    /// The version of the row that `heap` has loaded, which has passed.
    #[inline]
    pub fn measure(&mut self, heap: &Heap) -> Hit {
        self.checked += 1;
        self.row.reset();
        // SAFETY: the column and the query are of the index's kind.
        let distance = self.row.with(self.column, |value| unsafe {
            let (query, value) = (self.query?, self.detoaster.fetch(value?));
            Some(self.kind.distance(self.metric, value, query))
        });
        Hit { tid: heap.loaded(), distance }
    }
}
