//! Records that inserts append, on a stack of pages that hangs from a head page.
//!
//! A page is logged before the head points at it. A record wider than a page takes two of its own.

use super::records::Joiner;
use super::{BODY_BYTES, Block, NO_BLOCK, Page, Store, allocator};
use crate::index::Audit;
use crate::{Error, Result, Tid};

/// The word of the head's `Page::extra` that points below the top, where [`Chain::compact`] made room.
const ROOM: usize = 0;

#[derive(Clone, Copy)]
pub struct Chain {
    pub head: Block,
    pub tag: u32,
    pub stride: usize,
}

/// How far a chain had grown. It holds while the chain is not compacted.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    top: Block,
    used: usize,
}

/// A place on the way down a chain.
pub struct Cursor {
    block: Block,
    steps: u32,
}

impl Cursor {
    pub fn at(block: Block) -> Cursor {
        Cursor { block, steps: 0 }
    }

    /// Copies the next page into `bytes`, and returns its number.
    pub fn next(&mut self, store: &dyn Store, tag: u32, bytes: &mut Vec<u8>) -> Result<Option<Block>> {
        let block = self.block;
        if block == NO_BLOCK {
            return Ok(None);
        }
        self.steps += 1;
        if self.steps.is_multiple_of(1024) && self.steps > store.page_count() {
            return Err(Error::Damaged(block, "its chain of pages has a loop"));
        }
        self.block = store.read(block, tag, |page| {
            page.bytes().clone_into(bytes);
            Ok(page.next)
        })?;
        store.foresee(self.block, 0..0);
        Ok(Some(block))
    }
}

impl Chain {
    /// Appends as many records as fit in a page, or one wider record.
    pub fn append(&self, store: &dyn Store, records: &[u8]) -> Result<()> {
        loop {
            let (top, room) = store.read(self.head, self.tag, |head| Ok((head.next, head.extra[ROOM])))?;
            if self.stride <= BODY_BYTES
                && (top != NO_BLOCK && self.fit(store, top, records)? || self.refill(store, room, records)?)
            {
                return Ok(());
            }
            let count = records.len().div_ceil(BODY_BYTES) as u32;
            let (first, _) = allocator::allocate(store, count)?;
            for (block, piece) in (first..).zip(records.chunks(BODY_BYTES)) {
                let next = if block + 1 < first + count { block + 1 } else { top };
                store.put(block, &Page { next, ..Page::new(self.tag, piece) });
            }
            if store
                .update(self.head, self.tag, |head| (head.next == top).then(|| head.next = first))?
                .is_some()
            {
                return Ok(());
            }
            // Another insert put a page on top first.
            allocator::free(store, std::iter::once(first..first + count))?;
        }
    }

    fn fit(&self, store: &dyn Store, block: Block, records: &[u8]) -> Result<bool> {
        let append = |page: &mut Page| (page.room() >= records.len()).then(|| page.append(records));
        Ok(store.update(block, self.tag, append)?.is_some())
    }

    fn refill(&self, store: &dyn Store, room: Block, records: &[u8]) -> Result<bool> {
        let mut found = NO_BLOCK;
        self.walk(store, room, |block, bytes| {
            found = if bytes.len() + records.len() <= BODY_BYTES { block } else { NO_BLOCK };
            Ok(found == NO_BLOCK)
        })?;
        if found != room {
            self.set_room(store, found)?;
        }
        Ok(found != NO_BLOCK && self.fit(store, found, records)?)
    }

    fn set_room(&self, store: &dyn Store, room: Block) -> Result<()> {
        store.update(self.head, self.tag, |head| {
            (head.extra[ROOM] != room).then(|| head.extra[ROOM] = room)
        })?;
        Ok(())
    }

    /// Visits the pages from `block` down, for as long as `visit` returns true. No page is locked meanwhile.
    fn walk(
        &self,
        store: &dyn Store,
        block: Block,
        mut visit: impl FnMut(Block, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let (mut cursor, mut bytes) = (Cursor::at(block), Vec::new());
        while let Some(block) = cursor.next(store, self.tag, &mut bytes)?
            && visit(block, &bytes)?
        {}
        Ok(())
    }

    pub fn top(&self, store: &dyn Store) -> Result<Block> {
        store.read(self.head, self.tag, |head| Ok(head.next))
    }

    /// Shows `visit` the records that came after `since`, dead ones too, given the chain's [`Chain::top`].
    pub fn read_from(
        &self,
        store: &dyn Store,
        top: Block,
        since: Mark,
        visit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<Mark> {
        let (mut joiner, mut mark) = (Joiner::new(self.stride), Mark { top, used: 0 });
        self.walk(store, top, |block, bytes| {
            if block == top {
                mark.used = bytes.len();
            }
            let seen = if block == since.top { since.used } else { 0 };
            joiner.feed(bytes.get(seen..).unwrap_or_default(), visit)?;
            Ok(block != since.top)
        })?;
        Ok(mark)
    }

    pub fn read(
        &self,
        store: &dyn Store,
        since: Mark,
        visit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<Mark> {
        self.read_from(store, self.top(store)?, since, visit)
    }

    /// The pages below the head, and how many records they hold.
    pub fn pages(&self, store: &dyn Store) -> Result<(Vec<Block>, usize)> {
        let (mut blocks, mut bytes) = (Vec::new(), 0);
        self.walk(store, self.top(store)?, |block, page| {
            bytes += page.len();
            crate::error::push(&mut blocks, block).map(|()| true)
        })?;
        Ok((blocks, bytes / self.stride))
    }

    /// Claims the pages below the head.
    pub fn check(&self, store: &dyn Store, audit: &mut Audit) -> Result<()> {
        let (top, room) = store.read(self.head, self.tag, |head| Ok((head.next, head.extra[ROOM])))?;
        let (mut blocks, mut bytes) = (Vec::new(), 0);
        self.walk(store, top, |block, page| {
            bytes += page.len();
            let is_whole =
                bytes.is_multiple_of(self.stride) || self.stride > BODY_BYTES && page.len() == BODY_BYTES;
            audit.require(is_whole, block, "it holds part of a record");
            crate::error::push(&mut blocks, block).map(|()| is_whole)
        })?;
        audit.require(room == NO_BLOCK || blocks.contains(&room), self.head, "it points outside its chain");
        blocks.into_iter().try_for_each(|block| audit.claim(block..block + 1))
    }

    /// Closes the gaps that dead records left, for later appends to fill. Records must fit in a page.
    pub fn compact(&self, store: &dyn Store) -> Result<()> {
        let (blocks, _) = self.pages(store)?;
        for block in &blocks {
            store.update(*block, self.tag, |page| {
                let live =
                    page.bytes().chunks_exact(self.stride).filter(|record| Tid::read(record) != Tid::DEAD);
                let live: Vec<u8> = live.flatten().copied().collect();
                (live.len() < page.bytes().len()).then(|| {
                    page.used = 0;
                    page.append(&live);
                })
            })?;
        }
        self.set_room(store, blocks.get(1).copied().unwrap_or(NO_BLOCK))
    }
}
