//! Fetches from TOAST the vectors that a query is about to re-rank.
//!
//! An index on an expression such as `binary_quantize(v)` gives a shortlist, which the query above sorts by `v`.
//! PostgreSQL would open the TOAST table and its index again for each of those rows.

use crate::nodes::{contains, downcast, items, uncast};
use crate::storage::Detoaster;
use pgrx::pg_sys::{self, Node};

/// More vectors would crowd a sort above, which could have held just their pointers.
const MOST_ROWS: usize = 1000;

/// The position in a scan's output of a column that its indexed expression is made from.
#[derive(Clone, Copy)]
pub struct Original(usize);

impl Original {
    /// # Safety
    /// `plan` is a scan of a table, and `indexed` an expression on its row.
    pub unsafe fn find(plan: &pg_sys::Plan, indexed: *mut Node) -> Option<Original> {
        // SAFETY: the caller's promise.
        unsafe {
            if downcast::<pg_sys::Var>(uncast(indexed)).is_some() {
                return None;
            }
            let is_original = |output: *mut pg_sys::TargetEntry| {
                let column = (*output).expr;
                downcast::<pg_sys::Var>(column)
                    .is_some_and(|column| column.varattno > 0 && pg_sys::get_typlen(column.vartype) == -1)
                    && contains(indexed, &|node| pg_sys::equal(node.cast(), column.cast()))
            };
            items(plan.targetlist).position(is_original).map(Original)
        }
    }

    /// Puts the value in `output`, where it lasts until `detoaster` is next used. The search is for `rows` rows.
    ///
    /// # Safety
    /// `output` is what the scan has just projected from a visible row.
    pub unsafe fn fetch(self, output: &mut pg_sys::TupleTableSlot, rows: usize, detoaster: &mut Detoaster) {
        // SAFETY: the caller's promise. A projection's slot is nothing but its values.
        unsafe {
            if rows <= MOST_ROWS && !*output.tts_isnull.add(self.0) {
                let value = output.tts_values.add(self.0);
                *value = detoaster.fetch(*value);
            }
        }
    }
}
