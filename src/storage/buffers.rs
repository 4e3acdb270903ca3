//! An index's pages in shared buffers, logged with generic WAL.

use super::pins::Pins;
use crate::index::{IndexRelation, OrRaise};
use pgrx::pg_sys::{self, Buffer, ForkNumber, ReadBufferMode};
use std::cell::Cell;
use std::ops::Range;
use std::ptr::null_mut;
use std::thread::panicking;
use vector_ann_search::Error;
use vector_ann_search::store::{Block, Page, Store, Writers};

const HEADER_BYTES: usize = size_of::<pg_sys::PageHeaderData>();
const BODY_START: usize = HEADER_BYTES + std::mem::offset_of!(Page, body);
const _: () = assert!(HEADER_BYTES + size_of::<Page>() == pg_sys::BLCKSZ as usize, "pages must be 8 kB");
/// The handle of a page that the file does not have. No buffer has this number.
const PAST_END: u32 = pg_sys::InvalidBuffer;

pub struct Buffers {
    index: pg_sys::Relation,
    pins: Pins,
    fork: ForkNumber::Type,
    /// Set for VACUUM, which reads through a small ring and pauses now and then.
    vacuum: Option<pg_sys::BufferAccessStrategy>,
    /// The file is at least this long.
    known_pages: Cell<Block>,
}

impl Buffers {
    /// # Safety
    /// `index` stays open and locked for as long as the result is used.
    pub unsafe fn new(index: pg_sys::Relation) -> Buffers {
        // SAFETY: the caller's promise.
        let pins = unsafe { Pins::new(index) };
        Buffers { index, pins, fork: ForkNumber::MAIN_FORKNUM, vacuum: None, known_pages: Cell::new(0) }
    }

    pub fn on_init_fork(self) -> Buffers {
        Buffers { fork: ForkNumber::INIT_FORKNUM, ..self }
    }

    /// # Safety
    /// `strategy` is null or outlasts the result.
    pub unsafe fn for_vacuum(self, strategy: pg_sys::BufferAccessStrategy) -> Buffers {
        Buffers { vacuum: Some(strategy), ..self }
    }

    #[inline]
    fn buffer(&self, block: Block, mode: ReadBufferMode::Type) -> Buffer {
        pg_sys::check_for_interrupts!();
        super::Reserve::poll();
        if self.vacuum.is_some() {
            super::pause_vacuum();
        }
        let strategy = self.vacuum.unwrap_or(null_mut());
        match (self.fork, mode) {
            (ForkNumber::MAIN_FORKNUM, ReadBufferMode::RBM_NORMAL) => self.pins.pin(block, strategy),
            _ => self.pins.read(self.fork, block, mode, strategy),
        }
    }

    #[inline]
    fn has_page(&self, block: Block) -> bool {
        block < self.known_pages.get() || self.has_grown_past(block)
    }

    /// Takes a system call only for a page that this backend has yet to see in the file.
    #[inline(never)]
    fn has_grown_past(&self, block: Block) -> bool {
        // SAFETY: the index is open.
        let file = unsafe { (*self.index).rd_smgr.as_ref() };
        // PostgreSQL notes the length that it last saw, and forgets it if the file shrinks.
        let seen = file.map(|file| file.smgr_cached_nblocks[self.fork as usize]);
        let seen = seen.filter(|pages| block < *pages && *pages != pg_sys::InvalidBlockNumber);
        self.known_pages.set(seen.unwrap_or_else(|| self.page_count()));
        block < self.known_pages.get()
    }

    /// The file system is asked for room for many pages at once, which spares writing their zeros.
    #[cfg(not(feature = "pg15"))]
    fn extend(&self, pages: Block) {
        const PAGES_BETWEEN_POLLS: Block = 1024;
        let file = pg_sys::BufferManagerRelation { rel: self.index, ..Default::default() };
        for start in (self.known_pages.get()..pages).step_by(PAGES_BETWEEN_POLLS as usize) {
            pg_sys::check_for_interrupts!();
            let (end, mode) =
                (pages.min(start.saturating_add(PAGES_BETWEEN_POLLS)), ReadBufferMode::RBM_NORMAL);
            // SAFETY: the index is open, and the function takes the extension lock itself.
            unsafe {
                pg_sys::ReleaseBuffer(pg_sys::ExtendBufferedRelTo(file, self.fork, null_mut(), 0, end, mode))
            };
        }
    }

    #[cfg(feature = "pg15")]
    fn extend(&self, pages: Block) {
        let (lock, new) = (pg_sys::ExclusiveLock as i32, pg_sys::InvalidBlockNumber);
        // SAFETY: the index is open, and the extension lock keeps others from adding the same pages.
        unsafe {
            pg_sys::LockRelationForExtension(self.index, lock);
            for _ in self.page_count()..pages {
                pg_sys::check_for_interrupts!();
                let mode = ReadBufferMode::RBM_NORMAL;
                pg_sys::ReleaseBuffer(pg_sys::ReadBufferExtended(
                    self.index,
                    self.fork,
                    new,
                    mode,
                    null_mut(),
                ));
            }
            pg_sys::UnlockRelationForExtension(self.index, lock);
        }
    }

    /// Lets `change` edit copies of pages, then writes and logs them if it returns true, and releases them.
    ///
    /// # Safety
    /// `buffers` are pinned and exclusively locked.
    unsafe fn log(&self, buffers: &[Buffer], flags: u32, change: &mut dyn FnMut(&mut [&mut Page]) -> bool) {
        // SAFETY: the caller's promise; each copy is a whole, aligned page that only this function sees.
        unsafe {
            let record = pg_sys::GenericXLogStart(self.index);
            let register = |buffer: &Buffer| pg_sys::GenericXLogRegisterBuffer(record, *buffer, flags as i32);
            let copies: Vec<pg_sys::Page> = buffers.iter().map(register).collect();
            if flags == pg_sys::GENERIC_XLOG_FULL_IMAGE {
                copies.iter().for_each(|copy| pg_sys::PageInit(*copy, pg_sys::BLCKSZ as usize, 0));
            }
            if change(&mut copies.iter().map(|copy| &mut *contents(*copy)).collect::<Vec<_>>()) {
                for copy in copies {
                    // What lies past `pd_lower` is a hole that WAL leaves out and replays as zeros.
                    let (page, used) = (&mut *contents(copy), (*contents(copy)).bytes().len());
                    page.body[used..].fill(0);
                    (*copy.cast::<pg_sys::PageHeaderData>()).pd_lower = (BODY_START + used) as u16;
                }
                pg_sys::GenericXLogFinish(record);
            } else {
                pg_sys::GenericXLogAbort(record);
            }
            buffers.iter().for_each(|buffer| pg_sys::UnlockReleaseBuffer(*buffer));
        }
    }
}

fn contents(page: pg_sys::Page) -> *mut Page {
    page.wrapping_add(HEADER_BYTES).cast()
}

fn lock_mode(mode: Writers) -> pg_sys::LOCKMODE {
    (if mode == Writers::Shared { pg_sys::ShareLock } else { pg_sys::ExclusiveLock }) as pg_sys::LOCKMODE
}

/// While an error unwinds, nothing is released here: aborting the transaction releases it all.
impl Store for Buffers {
    fn page_count(&self) -> Block {
        // SAFETY: the index is open.
        self.known_pages.set(unsafe { pg_sys::RelationGetNumberOfBlocksInFork(self.index, self.fork) });
        self.known_pages.get()
    }

    fn grow_to(&self, pages: Block) {
        if pages <= self.known_pages.get() || pages <= self.page_count() {
            return;
        }
        self.extend(pages);
        self.known_pages.set(pages);
    }

    fn pin_page(&self, block: Block) -> u32 {
        if self.has_page(block) { self.buffer(block, ReadBufferMode::RBM_NORMAL) as u32 } else { PAST_END }
    }

    fn unpin_page(&self, handle: u32) {
        if handle != PAST_END && !panicking() {
            // SAFETY: the handle came from `pin_page`, and is given back once.
            unsafe { pg_sys::ReleaseBuffer(handle as Buffer) };
        }
    }

    fn prefetch_page(&self, handle: u32, body: Range<usize>) {
        if handle == PAST_END {
            return;
        }
        // SAFETY: the buffer is pinned.
        let page = unsafe { pg_sys::BufferGetPage(handle as Buffer) }.cast::<u8>();
        vector_ann_kernels::prefetch_span(page, BODY_START);
        vector_ann_kernels::prefetch_span(page.wrapping_add(BODY_START + body.start), body.len());
    }

    fn foresee(&self, block: Block, body: Range<usize>) {
        if let Some(page) = self.pins.foresee(block) {
            vector_ann_kernels::prefetch_span(page.wrapping_add(BODY_START + body.start), body.len());
        }
    }

    fn glance(&self, block: Block, start: usize, copy: &mut [[u8; 16]]) -> bool {
        self.fork == ForkNumber::MAIN_FORKNUM && self.pins.glance(block, BODY_START + start, copy)
    }

    fn read_page(&self, handle: u32, read: &mut dyn FnMut(&Page)) {
        if handle == PAST_END {
            return;
        }
        // SAFETY: the buffer is pinned, the lock keeps writers out, and any bytes make a `Page`.
        unsafe {
            pg_sys::LockBuffer(handle as Buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
            read(&*contents(pg_sys::BufferGetPage(handle as Buffer)));
            pg_sys::LockBuffer(handle as Buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
        }
    }

    fn update_pages(&self, blocks: &[Block], change: &mut dyn FnMut(&mut [&mut Page]) -> bool) {
        if let Some(block) = blocks.iter().find(|block| !self.has_page(**block)) {
            // SAFETY: the index is open.
            return Err(Error::Reused(*block)).or_raise(unsafe { IndexRelation::new(self.index) });
        }
        let buffers: Vec<Buffer> =
            blocks.iter().map(|block| self.buffer(*block, ReadBufferMode::RBM_NORMAL)).collect();
        // SAFETY: the buffers are pinned, and then locked.
        unsafe {
            buffers
                .iter()
                .for_each(|buffer| pg_sys::LockBuffer(*buffer, pg_sys::BUFFER_LOCK_EXCLUSIVE as i32));
            self.log(&buffers, 0, change);
        }
    }

    fn put(&self, block: Block, page: &Page) {
        self.grow_to(block.saturating_add(1));
        let buffer = self.buffer(block, ReadBufferMode::RBM_ZERO_AND_LOCK);
        let mut fill = |pages: &mut [&mut Page]| {
            pages[0].clone_from(page);
            true
        };
        // SAFETY: that mode returns the buffer locked.
        unsafe { self.log(&[buffer], pg_sys::GENERIC_XLOG_FULL_IMAGE, &mut fill) };
    }

    fn lock_writers(&self, mode: Writers) {
        // SAFETY: the index is open.
        unsafe { pg_sys::LockPage(self.index, 0, lock_mode(mode)) };
    }

    fn unlock_writers(&self, mode: Writers) {
        if !panicking() {
            // SAFETY: the index is open, and the lock is held.
            unsafe { pg_sys::UnlockPage(self.index, 0, lock_mode(mode)) };
        }
    }
}
