//! What the planner tells the search.

use crate::nodes::{items, list_of};
use crate::planner::Prices;
use crate::types::Kind;
use pgrx::pg_sys::{List, Node, Oid};
use serde::{Deserialize, Serialize};
use std::ptr::null_mut;
use vector_ann_search::codec::Metric;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spec {
    pub index: Oid,
    pub kind: Kind,
    pub metric: Metric,
    /// The first batch is all that is needed.
    pub is_bounded: bool,
    pub ties: bool,
    /// Where the sort order puts the rows whose distance is NaN, and NULL.
    pub nan_first: bool,
    pub nulls_first: bool,
    /// The filter lets no row with a NULL vector pass.
    pub skips_nulls: bool,
    /// Rows pass while `scale * distance + shift` is on the near side of `Expressions::bound`.
    pub threshold: (f64, f64),
    pub prices: Prices,
}

#[derive(Clone, Copy)]
pub struct Expressions {
    /// The distance as the query writes it, or null.
    pub call: *mut Node,
    pub column: *mut Node,
    pub query: *mut Node,
    /// LIMIT plus OFFSET.
    pub rows: *mut Node,
    /// Null without a threshold.
    pub bound: *mut Node,
}

impl Expressions {
    pub fn to_list(self) -> *mut List {
        list_of([self.call, self.column, self.query, self.rows, self.bound])
    }

    /// # Safety
    /// `list` came from [`Expressions::to_list`].
    pub unsafe fn from_list(list: *const List) -> Expressions {
        // SAFETY: the caller's promise.
        let mut parts = unsafe { items(list) };
        let [call, column, query, rows, bound] = [(); 5].map(|()| parts.next().unwrap_or(null_mut()));
        Expressions { call, column, query, rows, bound }
    }
}
