//! Pins pages by where this backend last found them.
//!
//! Looking a page up in the shared hash table, pinning it and reading it are three trips to memory, each
//! waiting for the one before. A remembered buffer lets the first be skipped, and the others be started
//! ahead of time and together. It is only a guess: PostgreSQL checks it when the page is pinned.

use pgrx::pg_sys::{self, Buffer, BufferAccessStrategy, ForkNumber, ReadBufferMode, Relation};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, fence};
use vector_ann_kernels::prefetch_address;

/// A megabyte, of which the system provides only the parts that are used. It covers 2 GB of pages.
const SLOTS: usize = 1 << 18;
static LAST_BUFFERS: [AtomicI32; SLOTS] = [const { AtomicI32::new(0) }; SLOTS];
/// The number after it asks for a new page, which a damaged pointer must not be able to do.
const LAST_BLOCK: u32 = pg_sys::InvalidBlockNumber - 1;

/// Using a remembered buffer does not count as a use, so a page that is cooling goes the usual way.
#[inline]
fn is_warm(state: u32) -> bool {
    state & pg_sys::BUF_USAGECOUNT_MASK >= 2 * pg_sys::BUF_USAGECOUNT_ONE
}

#[inline]
fn page_of(buffer: Buffer) -> *const u8 {
    // SAFETY: the variable is fixed once the server has started.
    unsafe { pg_sys::BufferBlocks }.wrapping_add((buffer as usize - 1) * pg_sys::BLCKSZ as usize).cast()
}

#[derive(Clone, Copy)]
pub struct Pins {
    relation: Relation,
    /// Where the relation's pages start among the slots.
    first_slot: usize,
}

impl Pins {
    /// # Safety
    /// `relation` stays open and locked for as long as the result is used.
    pub unsafe fn new(relation: Relation) -> Pins {
        // SAFETY: the caller's promise.
        let oid = unsafe { (*relation).rd_id }.to_u32();
        Pins { relation, first_slot: oid.wrapping_mul(0x9e37_79b9) as usize >> 8 }
    }

    #[inline]
    fn slot(self, block: u32) -> &'static AtomicI32 {
        &LAST_BUFFERS[(self.first_slot + block as usize) % SLOTS]
    }

    /// A shared buffer, with its descriptor. Pages that were read in turn often lie in turn.
    #[inline]
    fn guess(self, block: u32) -> Option<(Buffer, *const pg_sys::BufferDesc)> {
        let after_previous = || {
            Some(self.slot(block.wrapping_sub(1)).load(Relaxed))
                .filter(|buffer| *buffer > 0)
                .map(|buffer| buffer + 1)
        };
        let buffer =
            Some(self.slot(block).load(Relaxed)).filter(|buffer| *buffer > 0).or_else(after_previous)?;
        // SAFETY: both variables are fixed once the server has started.
        unsafe {
            (buffer <= pg_sys::NBuffers).then(|| {
                (buffer, pg_sys::BufferDescriptors.wrapping_add(buffer as usize - 1).cast_const().cast())
            })
        }
    }

    /// Starts loading what pinning `block` will touch, and returns where its page probably is. That is
    /// always inside shared buffers, but may hold anything.
    #[inline]
    pub fn foresee(self, block: u32) -> Option<*const u8> {
        let (buffer, descriptor) = self.guess(block)?;
        let page = page_of(buffer);
        prefetch_address(descriptor.cast());
        prefetch_address(page);
        Some(page)
    }

    /// Copies bytes of a page from `start`, a multiple of 16, with neither a pin nor a lock. It succeeds if the
    /// remembered buffer holds the page both before and after. Bytes that are being changed may be old or new.
    #[inline]
    pub fn glance(self, block: u32, start: usize, copy: &mut [[u8; 16]]) -> bool {
        assert!(start.is_multiple_of(16) && start + size_of_val(copy) <= pg_sys::BLCKSZ as usize);
        let Some((buffer, descriptor)) = self.guess(block) else { return false };
        // SAFETY: the relation is open. The descriptor and the aligned bytes are in shared memory, which stays
        // mapped, and they are read as volatile integers, since other processes write them.
        unsafe {
            if !self.holds(descriptor, block) {
                return false;
            }
            fence(Acquire);
            let source = page_of(buffer).add(start).cast::<u128>();
            (0..).zip(copy).for_each(|(at, bytes)| *bytes = source.add(at).read_volatile().to_ne_bytes());
            fence(Acquire);
            self.holds(descriptor, block)
        }
    }

    /// Whether a buffer holds the page just now, and is not cooling.
    #[inline]
    unsafe fn holds(self, descriptor: *const pg_sys::BufferDesc, block: u32) -> bool {
        // SAFETY: the relation is open, and the descriptor is one of the shared buffers'.
        let (relation, tag, state) = unsafe {
            let tag = (&raw const (*descriptor).tag).read_volatile();
            fence(Acquire);
            (&*self.relation, tag, (&raw const (*descriptor).state.value).read_volatile())
        };
        #[cfg(feature = "pg15")]
        let (held, own) =
            [tag.rnode, relation.rd_node].map(|file| (file.spcNode, file.dbNode, file.relNode)).into();
        #[cfg(not(feature = "pg15"))]
        let (held, own) = {
            let file = relation.rd_locator;
            ((tag.spcOid, tag.dbOid, tag.relNumber), (file.spcOid, file.dbOid, file.relNumber))
        };
        (held, tag.forkNum, tag.blockNum) == (own, ForkNumber::MAIN_FORKNUM, block)
            && state & pg_sys::BM_VALID != 0
            && is_warm(state)
            && !relation.rd_islocaltemp
    }

    #[inline]
    pub fn pin(self, block: u32, strategy: BufferAccessStrategy) -> Buffer {
        let main = ForkNumber::MAIN_FORKNUM;
        // SAFETY: the relation is open, and a guess is one of the shared buffers.
        unsafe {
            if let Some((buffer, descriptor)) = self.guess(block) {
                let state = (&raw const (*descriptor).state.value).read_volatile();
                #[cfg(feature = "pg15")]
                let file = (*self.relation).rd_node;
                #[cfg(not(feature = "pg15"))]
                let file = (*self.relation).rd_locator;
                if is_warm(state)
                    && !(*self.relation).rd_islocaltemp
                    && pg_sys::ReadRecentBuffer(file, main, block, buffer)
                {
                    super::statistics::count_hit(self.relation);
                    self.slot(block).store(buffer, Relaxed);
                    return buffer;
                }
            }
            let buffer = self.read(main, block, ReadBufferMode::RBM_NORMAL, strategy);
            self.slot(block).store(buffer, Relaxed);
            buffer
        }
    }

    /// Pins a page the usual way.
    pub fn read(
        self,
        fork: ForkNumber::Type,
        block: u32,
        mode: ReadBufferMode::Type,
        strategy: BufferAccessStrategy,
    ) -> Buffer {
        // SAFETY: the relation is open.
        unsafe { pg_sys::ReadBufferExtended(self.relation, fork, block.min(LAST_BLOCK), mode, strategy) }
    }
}
