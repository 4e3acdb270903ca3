//! Fetches an out-of-line operand once when row after row has the same one, as in
//! `ORDER BY embedding <-> (SELECT embedding FROM items WHERE id = 1)`.

use super::datum::{Scratch, View, plain_payload, toast_pointer};
use crate::fmgr::{Argument, Call};
use pgrx::pg_sys::{self, NodeTag};
use std::ptr::null_mut;
use vector_ann_kernels::prefetch_address;

/// One of the first two arguments, of a function that leaves `fn_extra` alone.
pub struct Repeated<'a, V>(pub V, &'a [u8]);

impl<V> Repeated<'_, V> {
    /// The value, where it may be one of a table's that are read in turn.
    ///
    /// A heap page fills downwards, so a scan's next value ends just before this one, where the CPU does not
    /// look ahead. Asking for it early halves the time of a scan through a large table.
    #[inline(always)]
    pub fn scanned(self) -> V {
        /// Smaller values share cache lines, and larger ones are stored out of line.
        const SIZES: std::ops::Range<usize> = 128..2048;
        let Repeated(value, payload) = self;
        if SIZES.contains(&payload.len()) {
            for line in 1..payload.len() / 64 + 3 {
                prefetch_address(payload.as_ptr().wrapping_sub(64 * line));
            }
        }
        value
    }
}

struct Last {
    /// The value's table, identifier and sizes. A stored value never changes, and its identifier is
    /// not given out again before 2³² others.
    pointer: [u8; 16],
    /// Null until the pointer has come twice running.
    copy: *mut u8,
}

impl<'a, V: View<'a>> Argument<'a> for Repeated<'a, V> {
    #[inline(always)]
    unsafe fn read(call: Call, at: usize, scratch: &'a mut Scratch) -> Self {
        // SAFETY: the caller's promise.
        let payload = unsafe {
            let datum = call.argument(at).value;
            let start = datum.cast_mut_ptr::<u8>();
            if *start & 3 == 0 {
                plain_payload(start)
            } else if toast_pointer(datum).is_some()
                && let Some(copy) = remembered(call, at, start)
            {
                plain_payload(copy)
            } else {
                scratch.payload(datum)
            }
        };
        Repeated(V::of(payload), payload)
    }
}

/// # Safety
/// `start` is argument `at` of the call in progress, and points into a TOAST table.
#[inline(never)]
unsafe fn remembered(call: Call, at: usize, start: *mut u8) -> Option<*mut u8> {
    // SAFETY: `fn_extra` is null or was set here, and lasts as long as `fn_mcxt`.
    unsafe {
        let function = (*call.0).flinfo.as_mut()?;
        // An expression's state ends with its transaction; an index's or a type's lasts the session.
        if !matches!(function.fn_expr.as_ref()?.type_, NodeTag::T_OpExpr | NodeTag::T_FuncExpr) {
            return None;
        }
        if function.fn_extra.is_null() {
            function.fn_extra = pg_sys::MemoryContextAllocZero(function.fn_mcxt, size_of::<[Last; 2]>());
        }
        let last = &mut (*function.fn_extra.cast::<[Last; 2]>())[at];
        let pointer = start.add(2).cast::<[u8; 16]>().read();
        if pointer != last.pointer {
            let stale = std::mem::replace(last, Last { pointer, copy: null_mut() }).copy;
            if !stale.is_null() {
                pg_sys::pfree(stale.cast());
            }
            return None;
        }
        if last.copy.is_null() {
            let mut scratch = Scratch::default();
            let payload = scratch.payload(start.into());
            let size = 4 + payload.len();
            let copy = pg_sys::MemoryContextAlloc(function.fn_mcxt, size).cast::<u8>();
            copy.cast::<u32>().write((size as u32) << 2);
            copy.add(4).copy_from_nonoverlapping(payload.as_ptr(), payload.len());
            last.copy = copy;
        }
        Some(last.copy)
    }
}
