//! Evaluates expressions on the row that is loaded.

use super::unguarded;
use crate::nodes::{downcast, in_context};
use pgrx::pg_sys::{self, Datum, ExprState};

#[derive(Clone, Copy)]
pub struct Row(*mut pg_sys::ExprContext);

impl Row {
    /// # Safety
    /// `context` outlasts the result, and its slot holds a row whenever the result is used. So do the
    /// expressions that it is given, which are compiled for that slot.
    pub unsafe fn new(context: *mut pg_sys::ExprContext) -> Row {
        Row(context)
    }

    pub fn context(self) -> *mut pg_sys::ExprContext {
        self.0
    }

    /// Frees what the last row needed.
    #[inline]
    pub fn reset(self) {
        // SAFETY: the promise made to `new`.
        unsafe {
            if !(*(*self.0).ecxt_per_tuple_memory).isReset {
                pg_sys::MemoryContextReset((*self.0).ecxt_per_tuple_memory);
            }
        }
    }

    #[inline]
    pub fn passes(self, filter: *mut ExprState) -> bool {
        // SAFETY: the promise made to `new`.
        filter.is_null() || unsafe { pg_sys::ExecQual(filter, self.0) }
    }

    /// Whatever `read` allocates is freed with the row.
    #[inline]
    pub fn with<T>(self, expression: *mut ExprState, read: impl FnOnce(Option<Datum>) -> T) -> T {
        // SAFETY: the promise made to `new`.
        unsafe {
            let (_context, mut is_null) = (in_context((*self.0).ecxt_per_tuple_memory), false);
            let column = downcast::<pg_sys::Var>((*expression).expr).filter(|column| column.varno > 0);
            let value = match column.and_then(|column| usize::try_from(column.varattno - 1).ok()) {
                // A guarded call would cost more than reading a column does.
                Some(at) => {
                    let slot = (*self.0).ecxt_scantuple;
                    if (*slot).tts_nvalid as usize <= at {
                        unguarded::slot_getsomeattrs_int(slot, at as i32 + 1);
                    }
                    is_null = *(*slot).tts_isnull.add(at);
                    *(*slot).tts_values.add(at)
                }
                None => pg_sys::ExecEvalExpr(expression, self.0, &mut is_null),
            };
            read((!is_null).then_some(value))
        }
    }
}
