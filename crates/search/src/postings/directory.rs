//! The current version of the index: its segments, and the tail of rows that are in none yet.

use super::records::{Splitter, UNIT};
use super::segment::Segment;
use crate::store::chain::{Chain, Mark};
use crate::store::{self, Block, Extent, Page, Store, allocator, fixed};
use crate::{Error, Result};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Enough for 50 billion rows.
const MOST_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tail {
    head: Block,
    tag: u32,
}

impl Tail {
    pub fn create(store: &dyn Store) -> Result<Tail> {
        let (head, tag) = allocator::allocate(store, 1)?;
        store.put(head, &Page::new(tag, &[]));
        Ok(Tail { head, tag })
    }

    pub fn current(store: &dyn Store) -> Result<Tail> {
        Ok(store.value::<Root>(fixed::ROOT)?.tail)
    }

    pub fn chain(self) -> Chain {
        Chain { head: self.head, tag: self.tag, stride: UNIT }
    }

    pub fn for_each_record(
        self,
        store: &dyn Store,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut splitter = Splitter::default();
        self.chain()
            .read(store, Mark::default(), &mut |piece| splitter.feed(piece, self.head, &mut visit))?;
        splitter.finish(self.head)
    }

    /// The head too.
    pub fn pages(self, store: &dyn Store) -> Result<Vec<Range<Block>>> {
        Ok(self
            .chain()
            .pages(store)?
            .0
            .into_iter()
            .chain([self.head])
            .map(|block| block..block + 1)
            .collect())
    }
}

#[derive(Serialize, Deserialize)]
struct Root {
    tail: Tail,
    frozen: u32,
    segments: Extent,
}

pub struct Directory {
    pub tail: Tail,
    /// The oldest first.
    pub segments: Vec<Segment>,
    /// How many of the first segments are VACUUM's to replace. The others are the inserts'.
    pub frozen: usize,
    /// Where the list of segments was read from.
    pub place: Extent,
}

impl Directory {
    pub fn new(tail: Tail, segments: Vec<Segment>) -> Directory {
        Directory { tail, frozen: segments.len(), segments, place: Extent::default() }
    }

    pub fn read(store: &dyn Store) -> Result<Directory> {
        let Root { tail, frozen, segments: place } = store.value(fixed::ROOT)?;
        let is_sound = place.len <= MOST_BYTES && place.len.is_multiple_of(Segment::BYTES);
        if !is_sound || frozen as usize > place.len / Segment::BYTES {
            return Err(Error::Damaged(fixed::ROOT, "it does not describe posting lists"));
        }
        let parse = |bytes| {
            let segment = Some(store::decode(place.first, bytes)?).filter(Segment::is_sound);
            segment.ok_or(Error::Damaged(place.first, "it does not describe a segment"))
        };
        let bytes = place.read(store, 0..place.len)?;
        let segments = bytes.chunks_exact(Segment::BYTES).map(parse).collect::<Result<_>>()?;
        Ok(Directory { tail, segments, frozen: frozen as usize, place })
    }

    /// Makes this the current version, and frees `obsolete`. No insert may be under way.
    pub fn publish(&mut self, store: &dyn Store, mut obsolete: Vec<Range<Block>>) -> Result<()> {
        let bytes: Vec<u8> = self.segments.iter().flat_map(store::encode).collect();
        obsolete.push(std::mem::replace(&mut self.place, Extent::write(store, &bytes)?).blocks());
        store.put_value(
            fixed::ROOT,
            &Root { tail: self.tail, frozen: self.frozen as u32, segments: self.place },
        );
        allocator::free(store, obsolete)
    }

    /// The order for a long reader, since inserts replace a segment the sooner the newer it is.
    pub fn newest_first(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().rev()
    }

    pub fn pages(&self, store: &dyn Store) -> Result<Vec<Range<Block>>> {
        let mut pages = self.tail.pages(store)?;
        pages
            .extend(self.segments.iter().map(|segment| segment.extent.blocks()).chain([self.place.blocks()]));
        Ok(pages)
    }
}
