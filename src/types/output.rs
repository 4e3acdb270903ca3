//! Values built in PostgreSQL's current memory context.

use crate::fmgr::{Call, Returned};
use pgrx::pg_sys::{self, Datum};
use std::ffi::c_int;
use std::slice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAX_ALLOCATION: usize = (1 << 30) - 1;

// Declared again because pgrx wraps each call in a `sigsetjmp`, which costs more than a small vector's
// arithmetic. Used as below, they raise no error.
unsafe extern "C" {
    fn palloc_extended(size: usize, flags: c_int) -> *mut u8;
    pub(super) fn pfree(pointer: *mut u8);
}

/// Uninitialized memory, aligned to eight.
#[inline]
pub fn allocate(size: usize) -> *mut u8 {
    if size <= MAX_ALLOCATION {
        // SAFETY: the size is valid, and the flag turns a failure into a null pointer.
        let start = unsafe { palloc_extended(size, pg_sys::MCXT_ALLOC_NO_OOM as c_int) };
        if !start.is_null() {
            return start;
        }
    }
    raise!(ERRCODE_OUT_OF_MEMORY, "out of memory"; detail: "Failed on request of size {size}.")
}

/// A function's result, zeroed at first.
pub struct Output {
    start: *mut u8,
    body_at: usize,
    body_len: usize,
}

impl Output {
    /// `capacity` includes the final zero byte.
    #[inline]
    pub fn cstring(capacity: usize) -> Output {
        let start = allocate(capacity);
        // SAFETY: they were just allocated.
        unsafe { start.write_bytes(0, capacity) };
        Output { start, body_at: 0, body_len: capacity }
    }

    /// A length word, `header`, and room for `body` more bytes.
    #[inline]
    pub fn varlena<H: IntoBytes + Immutable>(header: H, body: usize) -> Output {
        let body_at = 4 + size_of::<H>();
        let start = allocate(body_at + body);
        // SAFETY: the three parts fill the allocation.
        unsafe {
            start.cast::<u32>().write(((body_at + body) as u32) << 2);
            start.add(4).cast::<H>().write_unaligned(header);
            start.add(body_at).write_bytes(0, body);
        }
        Output { start, body_at, body_len: body }
    }

    #[inline]
    pub fn body<T: FromBytes + IntoBytes>(&mut self) -> &mut [T] {
        // SAFETY: the body is initialized, and nothing else points to it yet.
        let bytes = unsafe { slice::from_raw_parts_mut(self.start.add(self.body_at), self.body_len) };
        <[T]>::mut_from_bytes(bytes).unwrap_or_else(|_| panic!("a body holds whole, aligned elements"))
    }

    #[inline]
    pub fn finish(self) -> Datum {
        self.start.into()
    }
}

impl Returned for Output {
    #[inline]
    fn into_datum(self, _: Call) -> Datum {
        self.finish()
    }
}
