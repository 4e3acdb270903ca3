//! What the planner tells the join's two nodes.

use crate::nodes::{items, list_of};
use pgrx::pg_sys::{List, Node, Oid};
use serde::{Deserialize, Serialize};
use std::ptr::null_mut;

/// For the node that reads the outer rows.
#[derive(Serialize, Deserialize)]
pub struct Reading {
    /// The executor's parameter that points at the batch.
    pub parameter: i32,
    /// The distance.
    pub function: Oid,
    pub first_size: usize,
}

/// For the node that joins them with one table.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spec {
    pub index: Option<Oid>,
    /// The distance.
    pub function: Oid,
    /// The executor's parameter that points at the batch.
    pub batch: i32,
    /// How many nodes share the batch, and with it the memory.
    pub tables: usize,
    /// Rows that tie with the last one matter.
    pub ties: bool,
    /// The order puts the rows whose distance is NaN, or NULL, before the others.
    pub nan_first: bool,
    pub nulls_first: bool,
    /// Row security is in force.
    pub hides_rows: bool,
    /// Rows pass while `scale * distance + shift` is on the near side of `Expressions::bound`.
    pub threshold: (f64, f64),
    /// The rows that pass the filter, the share of them in one group, and the share of those that are
    /// expected to pass the other conditions on the outer row.
    pub passing_rows: f64,
    pub group_share: f64,
    pub matching_share: f64,
    /// The planner's cost for a pass over the rows.
    pub pass_cost: f64,
}

/// Expressions on the table's row. Any but `column` may be null.
#[derive(Clone, Copy)]
pub struct Expressions {
    /// The distance, where the rows are sorted by it.
    pub call: *mut Node,
    pub column: *mut Node,
    /// LIMIT plus OFFSET.
    pub rows: *mut Node,
    pub bound: *mut Node,
    /// A list: the hash of each value that must equal one of the outer row's.
    pub hashes: *mut List,
    /// A list: the conditions that involve the outer row, the equalities too.
    pub conditions: *mut List,
}

impl Expressions {
    pub fn to_list(self) -> *mut List {
        list_of([self.call, self.column, self.rows, self.bound, self.hashes.cast(), self.conditions.cast()])
    }

    /// # Safety
    /// `list` came from [`Expressions::to_list`].
    pub unsafe fn from_list(list: *const List) -> Expressions {
        // SAFETY: the caller's promise.
        let mut parts = unsafe { items::<Node>(list) };
        let [call, column, rows, bound, hashes, conditions] =
            [(); 6].map(|()| parts.next().unwrap_or(null_mut()));
        Expressions { call, column, rows, bound, hashes: hashes.cast(), conditions: conditions.cast() }
    }
}
