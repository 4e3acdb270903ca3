//! Bytes that are written once, on adjacent pages.

use super::{BODY_BYTES, Block, Page, Store, allocator};
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub first: Block,
    pub tag: u32,
    pub len: usize,
}

impl Extent {
    pub fn write(store: &dyn Store, bytes: &[u8]) -> Result<Extent> {
        let (first, tag) = allocator::allocate(store, bytes.len().div_ceil(BODY_BYTES) as u32)?;
        for (block, piece) in (first..).zip(bytes.chunks(BODY_BYTES)) {
            store.put(block, &Page::new(tag, piece));
        }
        Ok(Extent { first, tag, len: bytes.len() })
    }

    pub fn blocks(&self) -> Range<Block> {
        self.first..self.first.saturating_add(self.len.div_ceil(BODY_BYTES) as u32)
    }

    /// The page that holds the byte at `offset`, and that byte's place in it.
    #[inline]
    pub fn locate(&self, offset: usize) -> (Block, usize) {
        (self.first.saturating_add((offset / BODY_BYTES) as u32), offset % BODY_BYTES)
    }

    /// Shows `visit` each page's share of `range`, with the offset where that share starts.
    pub fn pieces(
        &self,
        store: &dyn Store,
        range: Range<usize>,
        mut visit: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut offset = range.start;
        while offset < range.end {
            let (block, start) = self.locate(offset);
            let len = (range.end - offset).min(BODY_BYTES - start);
            store.read(block, self.tag, |page| visit(offset, piece(block, page, start..start + len)?))?;
            offset += len;
        }
        Ok(())
    }

    pub fn read(&self, store: &dyn Store, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(range.len())?;
        self.pieces(store, range, |_, piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(bytes)
    }
}

fn piece(block: Block, page: &Page, range: Range<usize>) -> Result<&[u8]> {
    page.bytes().get(range).ok_or(Error::Damaged(block, "it is shorter than its owner says"))
}
