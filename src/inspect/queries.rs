//! Query vectors from a SELECT that a user has written.

use crate::join::parse_select;
use crate::nodes::{in_context, items};
use crate::types::Kind;
use pgrx::pg_sys::{self, Datum, TargetEntry};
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
    unsafe {
        let text = pg_sys::text_to_cstring(select.cast_mut_ptr());
        let query = parse_select("queries", CStr::from_ptr(text), EXAMPLE);
        let last = items::<TargetEntry>((*query).targetList).rfind(|column| !(**column).resjunk);
        let kind = last.and_then(|last| Kind::of(pg_sys::exprType((*last).expr.cast())));
        let Some((last, kind)) = last.zip(kind.filter(|kind| kinds.contains(kind))) else {
            let kinds = kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(" or ");
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "the last column of queries must be of type {kinds}"; hint: "{EXAMPLE}");
        };
        let (number, plan) = ((*last).resno, pg_sys::pg_plan_query(query, text, 0, null_mut()));
        let (snapshot, nowhere) = (pg_sys::GetActiveSnapshot(), pg_sys::None_Receiver);
        let running =
            pg_sys::CreateQueryDesc(plan, text, snapshot, null_mut(), nowhere, null_mut(), null_mut(), 0);
        pg_sys::ExecutorStart(running, pg_sys::EXEC_FLAG_SKIP_TRIGGERS as i32);
        let executor = &mut *(*running).estate;
        executor.es_direction = pg_sys::ScanDirection::ForwardScanDirection;
        let row_memory = (*pg_sys::CreateExprContext(executor)).ecxt_per_tuple_memory;
        loop {
            let _context = in_context(executor.es_query_cxt);
            let (row, mut is_null) = (pg_sys::ExecProcNode((*running).planstate), false);
            if row.as_ref().is_none_or(|row| row.tts_flags as u32 & pg_sys::TTS_FLAG_EMPTY != 0) {
                break;
            }
            pg_sys::MemoryContextReset(row_memory);
            let (value, _context) =
                (pg_sys::slot_getattr(row, number.into(), &mut is_null), in_context(row_memory));
            if !is_null {
                visit(kind.value(value));
            }
        }
        pg_sys::ExecutorFinish(running);
        pg_sys::ExecutorEnd(running);
        pg_sys::FreeQueryDesc(running);
    }
}
