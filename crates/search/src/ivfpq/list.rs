//! One list: adjacent pages of its rows' product codes, records and pointers, and a tail for inserts.
//!
//! In a compact index only the first few packed rows have records, and the others have stubs.
//!
//! The first page holds the list's [`Summary`]. The last page of codes is the head of the tail's chain: it
//! is the emptiest, so the least is logged when an insert is the first to change it after a checkpoint.

use super::blocks::{CodeBlock, blocks_in};
use super::quantizer::{Encoder, Quantizer};
use super::stubs::{Coarse, Stub};
use crate::error::filled;
use crate::query::Blur;
use crate::rows::{Row, Rows};
use crate::spool::ranges;
use crate::store::chain::{Chain, Mark};
use crate::store::records::{Joiner, Reaper};
use crate::store::{BODY_BYTES, Block, Extent, Page, Store, allocator};
use crate::{Error, Result, Tid};
use std::ops::Range;
use vector_ann_kernels::fastscan::BLOCK_ROWS;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, transmute};

/// How many records are asked for before they are needed.
const ROWS_AHEAD: usize = 8;
/// Unlike the packed rows, a tail has no limit on its size.
const TAIL_PIECE_BYTES: usize = 1 << 19;

/// A list in the directory.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct ListEntry {
    first: Block,
    tag: u32,
    /// The rows that have product codes, dead ones too.
    pub packed: u32,
    /// How many of them have stubs, and not records.
    coarse: [u8; 3],
    /// Not zero if VACUUM has decided to cluster its rows anew, and has yet to.
    pub outdated: u8,
}

/// `Page::extra` of the first page.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Summary {
    _chain: u32,
    dead: u32,
    /// The mean squared distance of the packed rows from the centroid, and their worst [`Blur`].
    pub spread: f32,
    error: f32,
    norm_squared: f32,
    _unused: [u32; 2],
}

impl Summary {
    pub fn of(first: &Page) -> Summary {
        transmute!(first.extra)
    }

    pub fn blur(&self) -> Blur {
        Blur { error: self.error, norm_squared: self.norm_squared }
    }
}

/// A list that is ready to be written.
pub struct Image {
    pages: Vec<Page>,
    rows: Rows,
    stubs: Vec<Stub>,
}

impl Image {
    /// `rows` keep their records.
    pub fn new(encoder: &Encoder, centroid: Row, rows: Rows, coarse: Coarse, is_product: bool) -> Image {
        let (mut blocks, spread) = encoder.encode(rows.iter(), centroid, is_product);
        blocks.append(&coarse.blocks);
        let spread = (spread + coarse.spread) / blocks.rows.max(1) as f32;
        let page_bytes = encoder.quantizer.blocks_per_page() * encoder.quantizer.block_bytes();
        let mut pages: Vec<Page> =
            blocks.bytes().chunks(page_bytes).map(|blocks| Page::new(0, blocks)).collect();
        pages.resize_with(pages.len().max(1), || Page::new(0, &[]));
        let Blur { error, norm_squared } = rows.iter().map(Blur::of).fold(coarse.blur, Blur::max);
        pages[0].extra = transmute!(Summary { spread, error, norm_squared, ..Summary::default() });
        Image { pages, rows, stubs: coarse.stubs }
    }

    pub fn write(self, store: &dyn Store) -> Result<ListEntry> {
        let pointers: Vec<u8> = self.rows.iter().flat_map(|row| row.tid.to_bytes()).collect();
        let last = if self.stubs.is_empty() { &pointers } else { self.stubs.as_bytes() };
        let pieces: Vec<&[u8]> =
            self.rows.bytes().chunks(BODY_BYTES).chain(last.chunks(BODY_BYTES)).collect();
        let (first, tag) = allocator::allocate(store, (self.pages.len() + pieces.len()) as u32)?;
        let pages = self.pages.into_iter().chain(pieces.into_iter().map(|piece| Page::new(0, piece)));
        for (block, mut page) in (first..).zip(pages) {
            page.tag = tag;
            store.put(block, &page);
        }
        let [coarse @ .., _] = (self.stubs.len() as u32).to_le_bytes();
        Ok(ListEntry { first, tag, packed: (self.rows.len() + self.stubs.len()) as u32, coarse, outdated: 0 })
    }
}

pub struct Census {
    pub packed: usize,
    pub unpacked: usize,
    pub dead: usize,
    pub tail_pages: usize,
}

impl Census {
    pub fn live(&self) -> usize {
        (self.packed + self.unpacked).saturating_sub(self.dead)
    }
}

#[derive(Clone, Copy)]
pub struct List {
    pub entry: ListEntry,
    stride: usize,
    code_pages: u32,
    /// The packed rows that have records. They come first.
    pub fine: usize,
}

impl List {
    #[inline]
    pub fn new(entry: ListEntry, quantizer: &Quantizer, stride: usize) -> List {
        let code_pages = entry.packed.div_ceil((quantizer.blocks_per_page() * BLOCK_ROWS) as u32).max(1);
        let [low, middle, high] = entry.coarse;
        let fine = entry.packed.saturating_sub(u32::from_le_bytes([low, middle, high, 0])) as usize;
        List { entry, stride, code_pages, fine }
    }

    pub fn tag(&self) -> u32 {
        self.entry.tag
    }

    pub fn code_blocks(&self) -> Range<Block> {
        self.entry.first..self.entry.first.saturating_add(self.code_pages)
    }

    pub fn records(&self) -> Extent {
        Extent { first: self.code_blocks().end, tag: self.tag(), len: self.fine * self.stride }
    }

    /// A copy of the packed rows' pointers, as they were when the list was written. A list with stubs has none.
    pub fn pointers(&self) -> Extent {
        let len = if self.fine == self.entry.packed as usize { self.fine * Tid::BYTES } else { 0 };
        Extent { first: self.records().blocks().end, tag: self.tag(), len }
    }

    pub fn stubs(&self) -> Extent {
        Extent { len: (self.entry.packed as usize - self.fine) * Stub::BYTES, ..self.pointers() }
    }

    /// Dead ones too.
    pub fn read_stubs(&self, store: &dyn Store) -> Result<Vec<Stub>> {
        let mut stubs = filled(Stub::new_zeroed(), self.stubs().len / Stub::BYTES)?;
        self.stubs().pieces(store, 0..self.stubs().len, |offset, piece| {
            stubs.as_mut_bytes()[offset..][..piece.len()].copy_from_slice(piece);
            Ok(())
        })?;
        Ok(stubs)
    }

    /// The packed rows' pointers, in order, dead ones too.
    pub fn read_tids(&self, store: &dyn Store) -> Result<Vec<Tid>> {
        let mut tids = Vec::new();
        tids.try_reserve_exact(self.entry.packed as usize)?;
        self.read_packed(store, &mut |records| {
            tids.extend(records.chunks_exact(self.stride).map(Tid::read));
            Ok(())
        })?;
        tids.extend(self.read_stubs(store)?.iter().map(Stub::tid));
        Ok(tids)
    }

    /// Shows `visit` each packed row's number, its block of codes and its place there.
    pub fn read_codes(
        &self,
        store: &dyn Store,
        quantizer: &Quantizer,
        mut visit: impl FnMut(usize, CodeBlock, usize),
    ) -> Result<()> {
        let mut rows = 0..self.entry.packed as usize;
        for block in self.code_blocks() {
            store.read(block, self.tag(), |page| {
                for block in blocks_in(page.bytes(), quantizer.block_bytes()) {
                    (0..BLOCK_ROWS).zip(&mut rows).for_each(|(place, row)| visit(row, block, place));
                }
                Ok(())
            })?;
        }
        if rows.is_empty() { Ok(()) } else { Err(self.miscount()) }
    }

    pub fn miscount(&self) -> Error {
        Error::Damaged(self.entry.first, "its list has the wrong number of codes")
    }

    pub fn summary(&self, store: &dyn Store) -> Result<Summary> {
        store.read(self.entry.first, self.tag(), |first| Ok(Summary::of(first)))
    }

    /// The live rows that have stubs and that `keep` accepts.
    pub fn coarse(
        &self,
        store: &dyn Store,
        quantizer: &Quantizer,
        keep: impl Fn(Tid) -> bool,
    ) -> Result<Coarse> {
        let (stubs, mut coarse) = (self.read_stubs(store)?, Coarse::new(quantizer));
        if !stubs.is_empty() {
            self.read_codes(store, quantizer, |row, block, place| {
                let stub = row.checked_sub(self.fine).map(|at| stubs[at]);
                if let Some(stub) = stub.filter(|stub| stub.tid() != Tid::DEAD && keep(stub.tid())) {
                    coarse.blocks.copy_row(block, place);
                    coarse.stubs.push(stub);
                }
            })?;
            let summary = self.summary(store)?;
            (coarse.spread, coarse.blur) = (summary.spread * coarse.stubs.len() as f32, summary.blur());
        }
        Ok(coarse)
    }

    pub fn tail(&self) -> Chain {
        Chain { head: self.code_blocks().end - 1, tag: self.tag(), stride: self.stride }
    }

    /// Shows `visit` the records of the packed rows, in order, dead ones too.
    pub fn read_packed(&self, store: &dyn Store, visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (records, mut joiner) = (self.records(), Joiner::new(self.stride));
        for (block, page) in records.blocks().zip(ranges(records.len, BODY_BYTES)) {
            store.foresee(block + 1, 0..BODY_BYTES);
            records.pieces(store, page, |_, piece| joiner.feed(piece, visit))?;
        }
        Ok(())
    }

    /// Shows `visit` all the records, dead ones too, and returns how far the tail had grown.
    pub fn read(&self, store: &dyn Store, visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<Mark> {
        self.read_packed(store, visit)?;
        self.tail().read(store, Mark::default(), visit)
    }

    /// Shows `visit` each live record, and returns how far the tail had grown.
    pub fn read_live(&self, store: &dyn Store, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<Mark> {
        self.read(store, &mut |records| {
            records
                .chunks_exact(self.stride)
                .filter(|record| Tid::read(record) != Tid::DEAD)
                .try_for_each(&mut visit)
        })
    }

    /// Hands `submit` the live rows that `keep` accepts, a few megabytes at most at a time. If it accepts few,
    /// `is_sparse` spares reading the others. It is not for a compact index.
    pub fn rows(
        &self,
        store: &dyn Store,
        is_sparse: bool,
        keep: impl Fn(Tid) -> bool,
        submit: &mut dyn FnMut(Rows),
    ) -> Result<()> {
        let mut rows = Rows::from_records(self.stride, Vec::new());
        let add = |rows: &mut Rows, records: &[u8]| {
            let mut start = 0;
            for (at, record) in records.chunks_exact(self.stride).enumerate() {
                if Tid::read(record) == Tid::DEAD || !keep(Tid::read(record)) {
                    rows.extend(&records[start..at * self.stride])?;
                    start = (at + 1) * self.stride;
                }
            }
            rows.extend(&records[start..])
        };
        if is_sparse {
            let pointers = self.pointers().read(store, 0..self.pointers().len)?;
            let kept =
                pointers.chunks_exact(Tid::BYTES).enumerate().filter(|(_, pointer)| keep(Tid::read(pointer)));
            let kept: Vec<usize> = kept.map(|(row, _)| row).collect();
            rows.reserve(kept.len())?;
            kept.iter().take(ROWS_AHEAD).for_each(|row| self.foresee_record(store, *row));
            for (at, row) in kept.iter().enumerate() {
                kept.get(at + ROWS_AHEAD).into_iter().for_each(|row| self.foresee_record(store, *row));
                self.read_record(store, *row, |record| {
                    if Tid::read(record) == Tid::DEAD { Ok(()) } else { rows.extend(record) }
                })?;
            }
        } else {
            rows.reserve(self.entry.packed as usize)?;
            self.read_packed(store, &mut |records| add(&mut rows, records))?;
        }
        self.tail().read(store, Mark::default(), &mut |records| {
            if rows.bytes().len() > TAIL_PIECE_BYTES {
                submit(std::mem::replace(&mut rows, Rows::from_records(self.stride, Vec::new())));
            }
            add(&mut rows, records)
        })?;
        submit(rows);
        Ok(())
    }

    /// Starts loading the record or the stub of a packed row.
    #[inline]
    pub fn foresee_record(&self, store: &dyn Store, row: usize) {
        let ((block, start), len) = match row.checked_sub(self.fine) {
            None => (self.records().locate(row * self.stride), self.stride),
            Some(at) => (self.stubs().locate(at * Stub::BYTES), Stub::BYTES),
        };
        store.foresee(block, start..BODY_BYTES.min(start + len));
    }

    /// The pointer of a packed row that has a stub.
    #[inline]
    pub fn read_stub(&self, store: &dyn Store, row: usize) -> Result<Tid> {
        let (block, start) = self.stubs().locate((row - self.fine) * Stub::BYTES);
        store.read(block, self.tag(), |page| Ok(Tid::read(&page.body[start..])))
    }

    #[inline]
    pub fn read_record(
        &self,
        store: &dyn Store,
        row: usize,
        visit: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (records, offset) = (self.records(), row * self.stride);
        match records.locate(offset) {
            (block, start) if start + self.stride <= BODY_BYTES => {
                store.read(block, self.tag(), |page| visit(&page.body[start..start + self.stride]))
            }
            _ => visit(&records.read(store, offset..offset + self.stride)?),
        }
    }

    pub fn reap(&self, store: &dyn Store, reaper: &mut Reaper) -> Result<()> {
        let blocks = self.records().blocks().chain(self.tail().pages(store)?.0);
        let dead = reaper.reap(store, blocks, self.tag(), self.stride)?;
        let dead = (dead + reaper.reap(store, self.stubs().blocks(), self.tag(), Stub::BYTES)?) as u32;
        store.update(self.entry.first, self.tag(), |first| {
            let summary = Summary::of(first);
            (summary.dead != dead).then(|| first.extra = transmute!(Summary { dead, ..summary }))
        })?;
        Ok(())
    }

    pub fn census(&self, store: &dyn Store) -> Result<Census> {
        let dead = self.summary(store)?.dead as usize;
        let (tail, unpacked) = self.tail().pages(store)?;
        Ok(Census { packed: self.entry.packed as usize, unpacked, dead, tail_pages: tail.len() })
    }

    /// All of its pages.
    pub fn blocks(&self, store: &dyn Store) -> Result<Vec<Range<Block>>> {
        let tail = self.tail().pages(store)?.0.into_iter().map(|block| block..block + 1);
        Ok(tail.chain([self.packed_blocks()]).collect())
    }

    pub fn packed_blocks(&self) -> Range<Block> {
        self.entry.first..self.pointers().blocks().end.max(self.stubs().blocks().end)
    }
}
