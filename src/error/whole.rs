//! Keeps PostgreSQL's errors whole on their way through Rust frames.
//!
//! pgrx rebuilds an error from its message, detail and hint, read as UTF-8. That loses its context, its other
//! fields, and any SQLSTATE that is not PostgreSQL's own. So wherever a user's code runs, a copy is taken
//! while the error is first reported, and that copy is what is thrown in the end.

use crate::nodes::{Changed, bytes};
use pgrx::pg_sys::panic::CaughtError;
use pgrx::pg_sys::{self, ErrorData, MemoryContext};
use std::any::Any;
use std::ffi::{c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;

/// Without pgrx's guard, so that an error in them jumps as PostgreSQL expects.
mod unguarded {
    use pgrx::pg_sys::{ErrorData, MemoryContext};

    unsafe extern "C-unwind" {
        pub fn AllocSetContextCreateInternal(
            parent: MemoryContext,
            name: *const std::ffi::c_char,
            least: usize,
            first: usize,
            most: usize,
        ) -> MemoryContext;
        pub fn CopyErrorData() -> *mut ErrorData;
        pub fn ThrowErrorData(report: *mut ErrorData);
    }
}

/// The last report that was made, which may be a notice, or an error that has been handled.
struct Last {
    report: *mut ErrorData,
    /// Holds the report, once there is one.
    memory: MemoryContext,
    parent: MemoryContext,
}

unsafe extern "C-unwind" fn keep(last: *mut c_void) {
    // SAFETY: PostgreSQL calls this while it builds a report, with the argument that `catch` gave it.
    unsafe {
        let last = &mut *last.cast::<Last>();
        last.report = null_mut();
        if pg_sys::CritSectionCount > 0 {
            return;
        } else if last.memory.is_null() {
            let name = c"vector_ann error".as_ptr();
            last.memory = unguarded::AllocSetContextCreateInternal(last.parent, name, 0, 1 << 10, 8 << 10);
        } else {
            pg_sys::MemoryContextReset(last.memory);
        }
        let before = pg_sys::MemoryContextSwitchTo(last.memory);
        last.report = unguarded::CopyErrorData();
        pg_sys::MemoryContextSwitchTo(before);
    }
}

/// Returns any error that PostgreSQL raises in `work`. It lasts until the transaction is aborted, which must follow.
#[inline(always)]
fn catch<T>(work: impl FnOnce() -> T) -> Result<T, *mut ErrorData> {
    // SAFETY: a transaction is in progress. `last` and `callback` outlive their place on the stack.
    unsafe {
        let mut last = Last { report: null_mut(), memory: null_mut(), parent: pg_sys::CurTransactionContext };
        let (previous, arg) = (pg_sys::error_context_stack, (&raw mut last).cast());
        let mut callback = pg_sys::ErrorContextCallback { previous, callback: Some(keep), arg };
        let listening = Changed::new(&raw mut pg_sys::error_context_stack, &raw mut callback);
        let outcome = catch_unwind(AssertUnwindSafe(work));
        drop(listening);
        if outcome.is_ok() && !last.memory.is_null() {
            pg_sys::MemoryContextDelete(last.memory);
        }
        outcome.map_err(|panic| report_of(panic, last.report))
    }
}

/// Goes on unwinding, unless `panic` is what pgrx has made of `report`.
#[cold]
unsafe fn report_of(panic: Box<dyn Any + Send>, report: *mut ErrorData) -> *mut ErrorData {
    // SAFETY: the report is null or a copy, whose message is null or a string.
    let message = unsafe { report.as_ref() }
        .filter(|report| report.elevel == pg_sys::PGERROR as i32 && !report.message.is_null())
        .map(|report| String::from_utf8_lossy(unsafe { bytes(report.message) }));
    match panic.downcast_ref() {
        Some(CaughtError::PostgresError(error)) if message.as_deref() == Some(error.message()) => report,
        _ => resume_unwind(panic),
    }
}

/// A panic's payload: the address of a report.
pub struct Whole(usize);

impl Whole {
    /// # Safety
    /// The frames between here and PostgreSQL hold nothing to drop.
    pub unsafe fn throw(self) -> ! {
        // SAFETY: the caller's promise, and the report is `catch`'s.
        unsafe { unguarded::ThrowErrorData(self.0 as *mut ErrorData) };
        unreachable!("an error report does not return")
    }
}

/// Runs `work`, which may run a user's code. The nearest guard above must be [`guarded`](crate::fmgr::guarded),
/// since pgrx's own does not know [`Whole`].
#[inline(always)]
pub fn keeping_errors_whole<T>(work: impl FnOnce() -> T) -> T {
    catch(work).unwrap_or_else(|report| resume_unwind(Box::new(Whole(report as usize))))
}

/// Lets `amend` change any error that PostgreSQL raises in `work`. It is for use inside [`keeping_errors_whole`].
#[inline]
pub fn amending_errors<T>(amend: impl FnOnce(&mut ErrorData), work: impl FnOnce() -> T) -> T {
    catch(work).unwrap_or_else(|report| {
        // SAFETY: the report is `catch`'s.
        unsafe {
            amend(&mut *report);
            pg_sys::ThrowErrorData(report);
        }
        unreachable!("an error report does not return")
    })
}

/// Adds `more` to one of a report's texts, after `separator` if it had any.
///
/// # Safety
/// `text` is null or a string.
pub unsafe fn append(text: &mut *mut c_char, separator: &[u8], more: &[u8]) {
    // SAFETY: the caller's promise. PostgreSQL copies the bytes.
    unsafe {
        let all = if text.is_null() { more.to_vec() } else { [bytes(*text), separator, more].concat() };
        *text = pg_sys::pnstrdup(all.as_ptr().cast(), all.len());
    }
}
