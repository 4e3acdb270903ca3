//! Puts the rows of an exact pass in order, in bounded memory.
//!
//! A row is one 128-bit key: its place in the query's order, then its pointer. The nearest few stay in a
//! vector. More go to PostgreSQL's sort, which spills and answers cancels, as `uuid`s, which sort bytewise.

use super::Spec;
use crate::custom_scan::Hit;
use crate::nodes::in_context;
use pgrx::pg_sys::{self, Datum, Tuplesortstate};
use std::ptr::null_mut;
use vector_ann_search::{Result, Tid};

/// Sorting a vector answers no cancel, so it must be brief.
const MOST_IN_VECTOR: usize = 1 << 20;
const SIGN: u64 = 1 << 63;

pub struct Sorter {
    /// The places of the distances that are not numbers.
    null_place: u64,
    nan_place: u64,
    /// How many rows are wanted, and whether those that tie with the last are too.
    wanted: usize,
    ties: bool,
    keys: Vec<u128>,
    /// No greater key is wanted. It is lowered when the vector has this many.
    cutoff: u128,
    next_cut: usize,
    /// With this many, the vector is spilled.
    most_keys: usize,
    spilled: *mut Tuplesortstate,
    context: pg_sys::MemoryContext,
}

impl Sorter {
    /// # Safety
    /// The current memory context lasts until [`Sorter::close`].
    pub unsafe fn new(spec: &Spec, k: usize) -> Sorter {
        let wanted = if spec.is_bounded { k } else { usize::MAX };
        Sorter {
            null_place: if spec.nulls_first { 0 } else { u64::MAX },
            nan_place: if spec.nan_first { 1 } else { u64::MAX - 1 },
            wanted,
            ties: spec.ties,
            keys: Vec::new(),
            cutoff: u128::MAX,
            next_cut: wanted.saturating_mul(2),
            most_keys: MOST_IN_VECTOR.min(super::memory() / 4 / size_of::<u128>()),
            spilled: null_mut(),
            // SAFETY: a plain read on the backend's thread.
            context: unsafe { pg_sys::CurrentMemoryContext },
        }
    }

    /// The two zeros have one place, and the lowest bit tells them apart.
    fn key(&self, Hit { tid, distance }: Hit) -> u128 {
        let place = match distance.map(|distance| distance + 0.0) {
            None => self.null_place,
            Some(distance) if distance.is_nan() => self.nan_place,
            Some(distance) if distance < 0.0 => !distance.to_bits(),
            Some(distance) => distance.to_bits() | SIGN,
        };
        let is_minus_zero = distance.map(f64::to_bits) == Some(SIGN);
        (place as u128) << 64 | (tid.0 << 1 | is_minus_zero as u64) as u128
    }

    fn hit(&self, key: u128) -> Hit {
        let distance = match (key >> 64) as u64 {
            place if place == self.null_place => None,
            place if place == self.nan_place => Some(f64::NAN),
            _ if key & 1 == 1 => Some(-0.0),
            place => Some(f64::from_bits(if place < SIGN { !place } else { place ^ SIGN })),
        };
        Hit { tid: Tid(key as u64 >> 1), distance }
    }

    #[inline]
    pub fn push(&mut self, hit: Hit) -> Result<()> {
        let key = self.key(hit);
        if key > self.cutoff {
            return Ok(());
        }
        self.keys.try_reserve(1)?;
        self.keys.push(key);
        if self.keys.len() >= self.next_cut {
            let last = *self.keys.select_nth_unstable(self.wanted - 1).1;
            self.cutoff = if self.ties { last | u64::MAX as u128 } else { last };
            self.keys.retain(|key| *key <= self.cutoff);
            self.next_cut = 2 * self.keys.len();
        }
        if self.keys.len() >= self.most_keys {
            self.spill();
        }
        Ok(())
    }

    fn spill(&mut self) {
        // SAFETY: the promise made to `new`. A `uuid` is 16 bytes, which the sort copies.
        unsafe {
            if self.spilled.is_null() {
                let _context = in_context(self.context);
                let less =
                    (*pg_sys::lookup_type_cache(pg_sys::UUIDOID, pg_sys::TYPECACHE_LT_OPR as i32)).lt_opr;
                let (none, kilobytes) = (pg_sys::InvalidOid, (super::memory() >> 11) as i32);
                self.spilled = pg_sys::tuplesort_begin_datum(
                    pg_sys::UUIDOID,
                    less,
                    none,
                    false,
                    kilobytes,
                    null_mut(),
                    0,
                );
            }
            for key in self.keys.drain(..) {
                pg_sys::tuplesort_putdatum(self.spilled, key.to_be_bytes().as_ptr().into(), false);
            }
        }
    }

    /// For after the last row.
    pub fn sort(&mut self) {
        if self.spilled.is_null() {
            return self.keys.sort_unstable_by(|a, b| b.cmp(a));
        }
        self.spill();
        // SAFETY: the sort has been begun.
        unsafe { pg_sys::tuplesort_performsort(self.spilled) };
    }

    pub fn next(&mut self) -> Option<Hit> {
        if self.spilled.is_null() {
            return self.keys.pop().map(|key| self.hit(key));
        }
        let (mut value, mut is_null) = (Datum::null(), false);
        // SAFETY: the sort is done, and returns a copy of a `uuid`.
        unsafe {
            #[cfg(feature = "pg15")]
            let is_there =
                pg_sys::tuplesort_getdatum(self.spilled, true, &mut value, &mut is_null, null_mut());
            #[cfg(not(feature = "pg15"))]
            let is_there =
                pg_sys::tuplesort_getdatum(self.spilled, true, true, &mut value, &mut is_null, null_mut());
            let key = is_there.then(|| u128::from_be_bytes(value.cast_mut_ptr::<[u8; 16]>().read()))?;
            pg_sys::pfree(value.cast_mut_ptr());
            Some(self.hit(key))
        }
    }

    /// After an error it is not called: aborting the transaction frees the memory and the files.
    pub fn close(self) {
        if !self.spilled.is_null() {
            // SAFETY: the sort has been begun, and is not used again.
            unsafe { pg_sys::tuplesort_end(self.spilled) };
        }
    }
}
