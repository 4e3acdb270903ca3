//! Pages, and the few things that the algorithms do with them.
//!
//! Every page carries the *tag* of the structure that owns it, and every pointer to it the same tag.
//! Tags are not used twice, so a reader that follows an outdated pointer finds out ([`Error::Reused`]).
//! That is why a freed page can be used again at once, even while a standby is reading.

pub mod allocator;
pub mod chain;
mod extent;
pub mod memory;
pub mod records;
pub mod scratch;

pub use extent::Extent;

use crate::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::ops::Range;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

pub type Block = u32;

/// No page points at the first one, so its number stands for "none".
pub const NO_BLOCK: Block = 0;
/// A multiple of 64, and after PostgreSQL's header and ours it starts on a cache line.
pub const BODY_BYTES: usize = 8128;

/// The pages that every index has. Each one's tag is [`fixed::tag`] of its number.
pub mod fixed {
    use super::Block;

    pub const META: Block = 0;
    pub const ALLOCATOR: Block = 1;
    /// The index method's own.
    pub const ROOT: Block = 2;
    /// The heads of the chains of rows that have no code.
    pub const NULL_ROWS: Block = 3;
    pub const ZERO_ROWS: Block = 4;
    pub const REMOTE_ROWS: Block = 5;
    pub const COUNT: Block = 6;

    pub const fn tag(block: Block) -> u32 {
        0xa22a_0000 + block
    }

    pub const fn is_tag(value: u32) -> bool {
        value.wrapping_sub(tag(0)) < COUNT
    }
}

/// What follows PostgreSQL's page header.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Page {
    pub tag: u32,
    /// How much of `body` is kept. The rest reads as zeros after any write.
    pub used: u32,
    pub next: Block,
    /// For the page's owner.
    pub extra: [u32; 7],
    pub body: [u8; BODY_BYTES],
}

impl Page {
    pub fn new(tag: u32, bytes: &[u8]) -> Page {
        let mut page = Page { tag, ..Page::new_zeroed() };
        page.append(bytes);
        page
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.body[..BODY_BYTES.min(self.used as usize)]
    }

    pub fn room(&self) -> usize {
        BODY_BYTES - self.bytes().len()
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let start = self.bytes().len();
        self.body[start..start + bytes.len()].copy_from_slice(bytes);
        self.used = (start + bytes.len()) as u32;
    }
}

/// The one lock that outlasts a page access. Inserts share it; whatever must exclude them takes it briefly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writers {
    Shared,
    Exclusive,
}

/// Use it through the methods of `dyn Store`. No callback may call the store again.
pub trait Store {
    /// The number of pages. It may cost a system call.
    fn page_count(&self) -> Block;
    /// Adds blank pages until there are this many. That is not logged.
    fn grow_to(&self, pages: Block);
    /// Keeps a page in memory, unlocked, and returns a handle. This is also where a cancel unwinds.
    fn pin_page(&self, block: Block) -> u32;
    fn unpin_page(&self, handle: u32);
    /// Starts loading the page's head and part of its body into the CPU's cache.
    fn prefetch_page(&self, handle: u32, body: Range<usize>);
    /// As `prefetch_page`, for a page that is not pinned yet, as far as that can be done without waiting.
    fn foresee(&self, _block: Block, _body: Range<usize>) {}
    /// Copies part of a page's body, from a multiple of 16, if that can be done without a pin or a lock. Bytes
    /// that are being changed may be old or new.
    fn glance(&self, _block: Block, _start: usize, _copy: &mut [[u8; 16]]) -> bool {
        false
    }
    /// Calls `read` under a share lock. A page past the end belongs to nothing, and need not be shown.
    fn read_page(&self, handle: u32, read: &mut dyn FnMut(&Page));
    /// Locks up to four pages, in the order given. If `change` returns true its changes are logged as one
    /// record; otherwise they are dropped.
    fn update_pages(&self, blocks: &[Block], change: &mut dyn FnMut(&mut [&mut Page]) -> bool);
    /// Replaces a page and logs all of it, first growing the file up to it.
    fn put(&self, block: Block, page: &Page);
    fn lock_writers(&self, mode: Writers);
    fn unlock_writers(&self, mode: Writers);
}

pub struct Pin<'a> {
    store: &'a dyn Store,
    block: Block,
    handle: u32,
}

impl Pin<'_> {
    #[inline]
    pub fn prefetch(&self, body: Range<usize>) {
        self.store.prefetch_page(self.handle, body);
    }

    #[inline]
    pub fn read<T>(&self, tag: u32, read: impl FnOnce(&Page) -> Result<T>) -> Result<T> {
        let (mut read, mut outcome) = (Some(read), Err(Error::Reused(self.block)));
        self.store.read_page(self.handle, &mut |page| {
            if let Some(read) = read.take().filter(|_| page.tag == tag) {
                outcome = read(page);
            }
        });
        outcome
    }
}

impl Drop for Pin<'_> {
    #[inline]
    fn drop(&mut self) {
        self.store.unpin_page(self.handle);
    }
}

pub struct WritersGuard<'a>(&'a dyn Store, Writers);

impl Drop for WritersGuard<'_> {
    fn drop(&mut self) {
        self.0.unlock_writers(self.1);
    }
}

impl dyn Store + '_ {
    #[inline]
    pub fn pin(&self, block: Block) -> Pin<'_> {
        Pin { store: self, block, handle: self.pin_page(block) }
    }

    #[inline]
    pub fn read<T>(&self, block: Block, tag: u32, read: impl FnOnce(&Page) -> Result<T>) -> Result<T> {
        self.pin(block).read(tag, read)
    }

    pub fn tag_of(&self, block: Block) -> u32 {
        let mut tag = 0;
        self.read_page(self.pin(block).handle, &mut |page| tag = page.tag);
        tag
    }

    /// Changes one page. Nothing is written if `change` returns `None`.
    pub fn update<T>(
        &self,
        block: Block,
        tag: u32,
        change: impl FnOnce(&mut Page) -> Option<T>,
    ) -> Result<Option<T>> {
        let (mut change, mut outcome) = (Some(change), Err(Error::Reused(block)));
        self.update_pages(&[block], &mut |pages| {
            if let Some(change) = change.take().filter(|_| pages[0].tag == tag) {
                outcome = Ok(change(pages[0]));
            }
            matches!(outcome, Ok(Some(_)))
        });
        outcome
    }

    pub fn writers(&self, mode: Writers) -> WritersGuard<'_> {
        self.lock_writers(mode);
        WritersGuard(self, mode)
    }

    /// Reads what [`put_value`](Self::put_value) wrote.
    pub fn value<T: DeserializeOwned>(&self, block: Block) -> Result<T> {
        self.read(block, fixed::tag(block), |page| decode(block, page.bytes()))
    }

    /// Replaces one of the [`fixed`] pages with a value that fits in it.
    pub fn put_value(&self, block: Block, value: &impl Serialize) {
        self.put(block, &Page::new(fixed::tag(block), &encode(value)));
    }
}

/// The limit keeps a damaged length from being allocated.
pub const MAX_VALUE_BYTES: usize = 1 << 20;
const BINCODE: bincode::config::Configuration<
    bincode::config::LittleEndian,
    bincode::config::Fixint,
    bincode::config::Limit<MAX_VALUE_BYTES>,
> = bincode::config::legacy().with_limit();

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, BINCODE).expect("metadata is plain data")
}

pub fn decode<T: DeserializeOwned>(block: Block, bytes: &[u8]) -> Result<T> {
    let decoded = bincode::serde::decode_from_slice(bytes, BINCODE);
    decoded.map(|(value, _)| value).map_err(|_| Error::Damaged(block, "its metadata cannot be read"))
}
