//! Memory that is set aside, so that running out is an error and not the end of the server.
//!
//! Rust aborts when an ordinary allocation fails. Large buffers are asked for in a way that may fail, but once
//! they have taken everything, the next small one would abort. So the allocator then draws on the reserve,
//! and the work fails at its next poll unless the reserve can be made whole again. The reserve is address
//! space that is never touched. A backend always has a little, and a long job has more.

use crate::index::OrRaise;
use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use vector_ann_search::Error;

const MEGABYTE: usize = 1 << 20;
const STANDING_BYTES: usize = 8 * MEGABYTE;
const JOB_BYTES: usize = 64 * MEGABYTE;
/// For a thread's stack and what the C library needs to start it, which it cannot do without.
const THREAD_BYTES: usize = 4 * MEGABYTE;

struct Mapping {
    start: usize,
    bytes: usize,
    wanted: usize,
}

static MAPPING: Mutex<Mapping> = Mutex::new(Mapping { start: 0, bytes: 0, wanted: STANDING_BYTES });
static IS_SHORT: AtomicBool = AtomicBool::new(true);

impl Mapping {
    fn lock() -> MutexGuard<'static, Mapping> {
        MAPPING.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// To whole megabytes, and never to none.
    fn resize(&mut self, bytes: usize) -> bool {
        let (access, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is ours and nothing uses it, so it may lie wherever the kernel likes.
        let start = unsafe {
            match self.bytes {
                0 => libc::mmap(std::ptr::null_mut(), bytes, access, private, -1, 0),
                before => libc::mremap(self.start as *mut _, before, bytes, libc::MREMAP_MAYMOVE),
            }
        };
        if start != libc::MAP_FAILED {
            (self.start, self.bytes) = (start as usize, bytes);
        }
        IS_SHORT.store(self.bytes < self.wanted, Relaxed);
        start != libc::MAP_FAILED
    }

    fn want(&mut self, bytes: usize) -> bool {
        self.wanted = bytes;
        self.resize(bytes)
    }
}

/// A job's larger reserve.
pub struct Reserve(());

impl Reserve {
    /// `None` inside another job, whose reserve serves both.
    pub fn new(threads: usize) -> Option<Reserve> {
        let reserve = (Mapping::lock().wanted == STANDING_BYTES).then(|| Reserve(()))?;
        Mapping::lock().want(JOB_BYTES + threads * THREAD_BYTES);
        Reserve::poll();
        Some(reserve)
    }

    /// For just before the job's threads start.
    pub fn release_threads_share() {
        Mapping::lock().want(JOB_BYTES);
    }

    /// Raises an error unless the reserve is whole, or can be made so.
    #[inline]
    pub fn poll() {
        #[cold]
        fn refill() -> bool {
            let mut mapping = Mapping::lock();
            let wanted = mapping.wanted;
            mapping.resize(wanted)
        }
        if IS_SHORT.load(Relaxed) && !refill() {
            Err(Error::OutOfMemory).or_raise(None)
        }
    }

    /// Sets aside what a backend always has, if it can.
    pub fn stand() {
        Mapping::lock().want(STANDING_BYTES);
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        Reserve::stand();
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
        let mut mapping = Mapping::lock();
        let left = mapping.bytes;
        wanted <= left / 4 * 3 && mapping.resize(left - wanted)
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
