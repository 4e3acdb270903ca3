//! What the planner tells the search, in nodes that PostgreSQL can copy and print.

use crate::nodes::{cells, items, list_of};
use crate::planner::Prices;
use pgrx::pg_sys::{self, List, Node, Oid};
use std::ptr::null_mut;

#[derive(Clone, Copy)]
pub struct Spec {
    pub index: Oid,
    /// The distance.
    pub function: Oid,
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

impl Spec {
    pub fn to_list(self) -> *mut List {
        let flags =
            [self.is_bounded, self.ties, self.nan_first, self.nulls_first, self.skips_nulls].map(u32::from);
        let floats = [self.threshold.0, self.threshold.1].into_iter().chain(self.prices.to_array());
        let words = [self.index.to_u32(), self.function.to_u32()].into_iter().chain(flags);
        let words = words.chain(floats.flat_map(|float| -> [u32; 2] { zerocopy::transmute!(float) }));
        // SAFETY: it appends integers to a list of them.
        words.fold(null_mut(), |list, word| unsafe { pg_sys::lappend_int(list, word as i32) })
    }

    /// # Safety
    /// `list` came from [`Spec::to_list`].
    pub unsafe fn from_list(list: *const List) -> Spec {
        // SAFETY: the caller's promise.
        let word = |at: usize| unsafe { cells(list)[at].int_value as u32 };
        let float = |at: usize| -> f64 { zerocopy::transmute!([word(7 + 2 * at), word(8 + 2 * at)]) };
        let [is_bounded, ties, nan_first, nulls_first, skips_nulls] = [2, 3, 4, 5, 6].map(|at| word(at) != 0);
        let (threshold, prices) =
            ((float(0), float(1)), Prices::from_array(std::array::from_fn(|at| float(2 + at))));
        Spec {
            index: word(0).into(),
            function: word(1).into(),
            is_bounded,
            ties,
            nan_first,
            nulls_first,
            skips_nulls,
            threshold,
            prices,
        }
    }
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
