//! Memory that a long job sets aside, so that running out is an error and not the end of the server.
//!
//! Rust aborts when an ordinary allocation fails. Large buffers are asked for in a way that may fail, but once
//! they have taken everything, the next small one would abort. So the allocator then draws on the reserve,
//! and the job fails at its next poll. The reserve is address space that is never touched.

use crate::index::OrRaise;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use vector_ann_search::Error;

const MEGABYTE: usize = 1 << 20;
const RESERVE_BYTES: usize = 64 * MEGABYTE;
/// For a thread's stack and what the C library needs to start it, which it cannot do without.
const THREAD_BYTES: usize = 4 * MEGABYTE;

/// The reserve's address, and how much of it is left.
static RESERVE: Mutex<(usize, usize)> = Mutex::new((0, 0));
static IS_DRAWN_ON: AtomicBool = AtomicBool::new(false);

/// Gives back what `amount` asks for, in whole megabytes, given what is left.
fn give_back(amount: impl FnOnce(usize) -> usize) -> bool {
    let (start, left) = &mut *RESERVE.lock().unwrap_or_else(PoisonError::into_inner);
    let bytes = amount(*left);
    *left -= bytes;
    // SAFETY: it is the end of the mapping that `Reserve::new` made, which nothing uses.
    bytes > 0 && unsafe { libc::munmap((*start + *left) as *mut _, bytes) } == 0
}

pub struct Reserve(());

impl Reserve {
    /// `None` inside another job, whose reserve serves both.
    pub fn new(threads: usize) -> Option<Reserve> {
        let mut reserve = RESERVE.lock().unwrap_or_else(PoisonError::into_inner);
        if reserve.1 > 0 {
            return None;
        }
        let (bytes, access) = (RESERVE_BYTES + threads * THREAD_BYTES, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
        };
        if start == libc::MAP_FAILED {
            drop(reserve);
            return Err(Error::OutOfMemory).or_raise(None);
        }
        *reserve = (start as usize, bytes);
        Some(Reserve(()))
    }

    /// For just before the job's threads start.
    pub fn release_threads_share() {
        give_back(|left| left.saturating_sub(RESERVE_BYTES));
    }

    #[inline]
    pub fn raise_if_drawn_on() {
        if IS_DRAWN_ON.load(Relaxed) {
            Err(Error::OutOfMemory).or_raise(None)
        }
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        give_back(|left| left);
        IS_DRAWN_ON.store(false, Relaxed);
    }
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

#[inline(always)]
fn or_from_reserve(bytes: usize, allocate: impl Fn() -> *mut u8) -> *mut u8 {
    #[cold]
    fn draw(bytes: usize) -> bool {
        // No request takes all that is left, since it may be one that can fail, ahead of some that cannot.
        let wanted = bytes.next_multiple_of(MEGABYTE) + MEGABYTE;
        let has_drawn = give_back(|left| if wanted <= left / 4 * 3 { wanted } else { 0 });
        IS_DRAWN_ON.fetch_or(has_drawn, Relaxed);
        has_drawn
    }
    loop {
        let allocated = allocate();
        if !allocated.is_null() || !draw(bytes) {
            return allocated;
        }
    }
}

// SAFETY: every call goes to the system's allocator with the caller's own arguments, and one that has failed
// has changed nothing.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_from_reserve(layout.size(), || unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        or_from_reserve(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        or_from_reserve(bytes, || unsafe { System.realloc(old, layout, bytes) })
    }

    #[inline]
    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(old, layout) }
    }
}
