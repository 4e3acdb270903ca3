//! Query vectors from a SELECT that a user has written.

use crate::error::keeping_errors_whole;
use crate::join::running::Running;
use crate::join::select::{columns, parse_select};
use crate::types::Kind;
use pgrx::pg_sys::{self, Datum};
use std::ffi::CStr;
use std::ptr::null_mut;
use vector_ann_search::Value;

const EXAMPLE: &str = "For example, 'SELECT embedding FROM past_searches'.";

/// Shows `visit` each value of the SELECT's last column, which must be of one of `kinds`, but for NULLs.
///
/// # Safety
/// `select` is text, and the caller is a function that SQL has called.
pub unsafe fn for_each_query(select: Datum, kinds: &[Kind], mut visit: impl FnMut(Value<'static>)) {
    // SAFETY: the caller's promise means that there is an active snapshot. Each step takes what the last made.
    keeping_errors_whole(|| unsafe {
        let text = CStr::from_ptr(pg_sys::text_to_cstring(select.cast_mut_ptr()));
        let query = parse_select("queries", text, EXAMPLE);
        let last = columns(query).pop();
        let kind = last.and_then(|last| Kind::of(pg_sys::exprType((*last).expr.cast())));
        let Some((last, kind)) = last.zip(kind.filter(|kind| kinds.contains(kind))) else {
            let kinds = kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(" or ");
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "the last column of queries must be of type {kinds}"; hint: "{EXAMPLE}");
        };
        let (number, plan) = ((*last).resno, pg_sys::pg_plan_query(query, text.as_ptr(), 0, null_mut()));
        let mut running = Running::start_with(text, kind.into(), plan, null_mut());
        while let Some(row) = running.next() {
            let mut is_null = false;
            let (value, _context) =
                (pg_sys::slot_getattr(row, number.into(), &mut is_null), running.for_row());
            if !is_null {
                visit(kind.value(value));
            }
        }
        running.close();
    })
}
