//! What the ways of finding the nearest rows under a filter take, in nanoseconds.
//!
//! The planner and the running search use the same prices, first with estimates and then with counts.

use crate::index::Distance;
use crate::nodes::{binary_call, downcast};
use crate::types::Kind;
use pgrx::pg_sys::{self, Node};
use serde::{Deserialize, Serialize};

/// What a unit of the planner's cost is worth, when everything is cached.
pub const NANOS_PER_COST: f64 = 1500.0;
/// Values past this size are stored out of line.
const TOAST_BYTES: f64 = 2000.0;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Prices {
    pub table_rows: f64,
    pub table_pages: f64,
    /// How many rows the planner expects to pass the filter.
    pub passing_rows: f64,
    /// Getting one more candidate from the index.
    pub candidate: f64,
    /// Testing the filter on one row.
    pub test: f64,
    /// Reading one row's vector and measuring its distance.
    pub distance: f64,
    /// Making a bitmap with other indexes, and how many rows it is expected to hold. Infinite if there is none.
    pub bitmap: f64,
    pub bitmap_rows: f64,
}

impl Prices {
    pub const LIST_CANDIDATE: f64 = 950.0;
    pub const GRAPH_CANDIDATE: f64 = 2200.0;
    const SEARCH: f64 = 30_000.0;
    /// Getting one row from the table by its pointer.
    const FETCH: f64 = 300.0;

    /// A candidate that is fetched and fails the filter, or that the bitmap rules out.
    pub fn rejection(&self, by_bitmap: bool) -> f64 {
        self.candidate + if by_bitmap { 0.0 } else { Prices::FETCH + self.test }
    }

    /// Searches the index, of whose rows `passing` pass.
    pub fn search(&self, k: f64, passing: f64, by_bitmap: bool) -> f64 {
        let candidates = (k * self.table_rows / passing.max(1.0)).min(self.table_rows);
        Prices::SEARCH
            + candidates * self.rejection(by_bitmap)
            + k.min(passing) * (2.0 * Prices::FETCH + self.distance)
    }

    /// Measures every row of a bitmap that holds `rows`.
    pub fn exact_by_bitmap(&self, rows: f64) -> f64 {
        rows * (0.6 * Prices::FETCH + self.test) + rows.min(self.passing_rows.max(rows / 2.0)) * self.distance
    }

    pub fn exact_by_table(&self) -> f64 {
        self.table_pages * 110.0 + self.table_rows * (8.0 + self.test) + self.passing_rows * self.distance
    }

    /// Reads every code in the index.
    pub fn sweep(&self) -> f64 {
        self.table_rows * (self.candidate / 100.0 + self.distance.min(500.0) / 8.0)
    }

    /// Makes the bitmap, and goes on in the better way.
    pub fn with_bitmap(&self, k: f64) -> f64 {
        self.bitmap + self.exact_by_bitmap(self.bitmap_rows).min(self.search(k, self.bitmap_rows, true))
    }

    pub fn best(&self, k: f64) -> f64 {
        self.search(k, self.passing_rows, false).min(self.with_bitmap(k)).min(self.exact_by_table())
    }
}

/// The size of a stored value of `column`. Without a declared size, a usual one is taken.
///
/// # Safety
/// `column` is an expression of that kind.
unsafe fn value_bytes(kind: Kind, column: *mut Node) -> f64 {
    // SAFETY: the caller's promise.
    let dimensions =
        Some(unsafe { pg_sys::exprTypmod(column) }).filter(|declared| *declared > 0).unwrap_or(256) as f64;
    match kind {
        Kind::Vector => 4.0 * dimensions,
        Kind::Halfvec => 2.0 * dimensions,
        Kind::Sparsevec => (8.0 * dimensions).min(800.0),
        Kind::Bit => dimensions / 8.0,
    }
}

/// # Safety
/// `column` is an expression of that kind.
pub unsafe fn is_toasted(kind: Kind, column: *mut Node) -> bool {
    // SAFETY: the caller's promise.
    unsafe { value_bytes(kind, column) > TOAST_BYTES }
}

/// Reading a stored value of `column` and measuring its distance.
///
/// # Safety
/// `column` is an expression of that kind.
pub unsafe fn distance_nanos(kind: Kind, column: *mut Node) -> f64 {
    // SAFETY: the caller's promise.
    let bytes = unsafe { value_bytes(kind, column) };
    20.0 + bytes / 10.0 + if bytes > TOAST_BYTES { 1500.0 + bytes / 6.0 } else { 0.0 }
}

sql_functions! {
    /// Tells the planner what a distance costs at its argument's size: TOAST is invisible to it otherwise.
    fn distance_support(request: *mut Node) -> *mut pg_sys::SupportRequestCost {
        // SAFETY: the planner passes a request, whose node is null or the call.
        let answer = || unsafe {
            let request = downcast::<pg_sys::SupportRequestCost>(request).filter(|request| !request.node.is_null())?;
            let ((_, arguments), kind) = (binary_call(request.node)?, Distance::of_function(request.funcid)?.kind);
            let column = arguments.into_iter().max_by_key(|argument| pg_sys::exprTypmod(*argument))?;
            // PostgreSQL's own operators take about 25 ns a unit of `cpu_operator_cost`, with their overheads.
            (request.startup, request.per_tuple) = (0.0, distance_nanos(kind, column) / 25.0 * pg_sys::cpu_operator_cost);
            Some(&raw mut *request)
        };
        answer().unwrap_or(std::ptr::null_mut())
    }
}
