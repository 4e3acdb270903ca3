//! Puts the shard's name into errors. postgres_fdw leaves it out of most, and out of every timeout.
//!
//! It goes into the message, because an error that crosses Rust frames loses its lines of context.

use super::bytes;
use crate::nodes::{Changed, in_context};
use pgrx::pg_sys::{self, panic::CaughtError};
use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Adds what `shard` returns to the message of any error that PostgreSQL raises in `work`.
pub fn naming<T>(shard: impl FnOnce() -> Option<String>, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let Some((CaughtError::PostgresError(error), shard)) = panic.downcast_ref().zip(shard()) else {
            resume_unwind(panic)
        };
        let (detail, hint) = (error.detail().unwrap_or_default(), error.hint().unwrap_or_default());
        crate::error::raise(
            error.sql_error_code(),
            format_args!("{} ({shard})", error.message()),
            error.detail().and(Some(format_args!("{detail}"))),
            error.hint().and(Some(format_args!("{hint}"))),
        )
    })
}

/// # Safety
/// `name` is a string.
pub unsafe fn quoted(name: *const c_char) -> String {
    // SAFETY: the caller's promise.
    format!("\"{}\"", String::from_utf8_lossy(unsafe { bytes(name) }))
}

/// Runs `start`, which starts a plan. The executor opens each foreign table just before it connects to its server.
///
/// # Safety
/// `description` is that plan's.
pub unsafe fn naming_connections(description: *mut pg_sys::QueryDesc, start: impl FnOnce()) {
    // SAFETY: the executor has a place for each table of its plan, or has not yet made any.
    let last_opened = || unsafe {
        let executor = (*description).estate.as_ref().filter(|executor| !executor.es_relations.is_null())?;
        let tables = std::slice::from_raw_parts(executor.es_relations, executor.es_range_table_size as usize);
        let last = &*tables.iter().rev().find_map(|table| table.as_ref())?.rd_rel;
        (last.relkind as u8 == pg_sys::RELKIND_FOREIGN_TABLE)
            .then(|| format!("shard {}", quoted(last.relname.data.as_ptr())))
    };
    naming(last_opened, start);
}

/// Runs `work`, which runs a plan of Citus. That names the worker in an error's context.
pub fn naming_workers(work: impl FnOnce()) {
    unsafe extern "C-unwind" fn note_worker(worker: *mut c_void) {
        // SAFETY: PostgreSQL calls this while it builds a report, with the argument below.
        unsafe {
            let _context = in_context(pg_sys::CurTransactionContext);
            let report = pg_sys::CopyErrorData();
            let context = (*report).context.as_ref().map(|text| String::from_utf8_lossy(bytes(text)));
            let found = context
                .iter()
                .flat_map(|text| text.lines())
                .find_map(|line| line.strip_prefix("while executing command "));
            (*worker.cast::<Cell<Option<String>>>()).set(found.map(|place| format!("shard {place}")));
            pg_sys::FreeErrorData(report);
        }
    }
    let worker = Cell::new(None::<String>);
    // SAFETY: `context` and `worker` outlive the place on the stack.
    unsafe {
        let (previous, arg) = (pg_sys::error_context_stack, worker.as_ptr().cast());
        let mut context = pg_sys::ErrorContextCallback { previous, callback: Some(note_worker), arg };
        let _context = Changed::new(&raw mut pg_sys::error_context_stack, &raw mut context);
        naming(|| worker.take(), work);
    }
}
