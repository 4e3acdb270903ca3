//! What the planner tells the join's node, in nodes that PostgreSQL can copy and print.

use crate::nodes::{cells, items, list_of};
use pgrx::pg_sys::{self, List, Node};
use std::ptr::null_mut;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Spec {
    /// Zero if the table has none for this distance.
    pub index: u32,
    /// The distance.
    pub function: u32,
    /// The executor's parameter that points at the batch.
    pub batch: u32,
    /// How many nodes share the batch, and with it the memory.
    pub tables: u32,
    /// Not zero if rows that tie with the last one matter.
    pub ties: u32,
    /// Not zero if the order puts the rows whose distance is NaN, or NULL, before the others.
    pub nan_first: u32,
    pub nulls_first: u32,
    /// Not zero under row security.
    pub hides_rows: u32,
    /// Rows pass while `scale * distance + shift` is on the near side of `Expressions::bound`.
    pub scale: f64,
    pub shift: f64,
    /// The rows that pass the filter, the share of them in one group, and the share of those that are
    /// expected to pass the other conditions on the outer row.
    pub passing_rows: f64,
    pub group_share: f64,
    pub matching_share: f64,
    /// The planner's cost for a pass over the rows.
    pub pass_cost: f64,
}

pub fn int_list(words: impl IntoIterator<Item = i32>) -> *mut List {
    // SAFETY: it appends integers to a list of them.
    words.into_iter().fold(null_mut(), |list, word| unsafe { pg_sys::lappend_int(list, word) })
}

/// # Safety
/// `list` came from [`int_list`].
pub unsafe fn ints(list: *const List) -> Vec<i32> {
    // SAFETY: the caller's promise.
    unsafe { cells(list).iter().map(|cell| cell.int_value).collect() }
}

impl Spec {
    pub fn to_list(self) -> *mut List {
        int_list(self.as_bytes().as_chunks().0.iter().copied().map(i32::from_ne_bytes))
    }

    /// # Safety
    /// `list` came from [`Spec::to_list`].
    pub unsafe fn from_list(list: *const List) -> Spec {
        let mut spec = Spec::new_zeroed();
        // SAFETY: the caller's promise.
        spec.as_mut_bytes().copy_from_slice(unsafe { ints(list) }.as_bytes());
        spec
    }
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
