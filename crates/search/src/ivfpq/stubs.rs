//! The rows of a compact index that have no record: their stubs, and their codes on the way to a new list.

use super::blocks::{Blocks, CodeBlock};
use super::quantizer::Quantizer;
use crate::query::Blur;
use crate::rows::{Row, Rows};
use crate::{Result, Tid};
use vector_ann_kernels::fastscan::fused_codes;
use vector_ann_kernels::rotation::mix;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// What a list keeps of a row in place of its record. The check needs all but the pointer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Stub {
    tid: [u8; Tid::BYTES],
    _unused: u16,
    /// A hash of the row's product code and its terms.
    seal: u32,
    /// That of the record.
    norm_squared: f32,
}

impl Stub {
    /// It divides a page's body, so that no pointer is cut in two.
    pub const BYTES: usize = size_of::<Stub>();

    pub fn tid(&self) -> Tid {
        Tid::read(&self.tid)
    }

    pub fn seals(&self, block: CodeBlock, row: usize) -> bool {
        self.seal == seal_of(block, row)
    }

    /// A row with no code.
    pub fn row(&self) -> Row<'static> {
        Row { tid: self.tid(), error: f32::INFINITY, scale: 0.0, norm_squared: self.norm_squared, code: &[] }
    }
}

fn seal_of((terms, codes): CodeBlock, row: usize) -> u32 {
    let start = (terms.bias[row].to_bits() as u64) << 32 | terms.factor[row].to_bits() as u64;
    mix(0, fused_codes(codes, row).fold(start, |hash, pair| hash.wrapping_mul(0x100_0000_01b3) ^ pair as u64))
        as u32
}

/// Rows of one list that have product codes alone.
pub struct Coarse {
    pub blocks: Blocks,
    pub stubs: Vec<Stub>,
    /// The sum of their squared distances from the centroid, and the worst of their records.
    pub spread: f32,
    pub blur: Blur,
}

impl Coarse {
    pub fn new(quantizer: &Quantizer) -> Coarse {
        Coarse { blocks: Blocks::new(quantizer), stubs: Vec::new(), spread: 0.0, blur: Blur::default() }
    }

    /// Adds `rows`, given what encoding them returned.
    pub fn add(&mut self, rows: &Rows, (blocks, spread): (Blocks, f32)) -> Result<()> {
        self.stubs.try_reserve(rows.len())?;
        for (row, (block, at)) in rows.iter().zip(blocks.each_row()) {
            let (tid, seal) = (row.tid.to_bytes(), seal_of(block, at));
            self.stubs.push(Stub { tid, _unused: 0, seal, norm_squared: row.norm_squared });
            self.blur = self.blur.max(Blur::of(row));
        }
        self.blocks.append(&blocks);
        self.spread += spread;
        Ok(())
    }
}
