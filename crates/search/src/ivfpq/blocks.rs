//! Product codes as the fast scan reads them.

use super::quantizer::Quantizer;
use vector_ann_kernels::fastscan::{self, BLOCK_ROWS, Terms};
use zerocopy::{FromBytes, IntoBytes};

pub type CodeBlock<'a> = (&'a Terms, &'a [u8]);

/// Product codes, 32 rows to a block.
pub struct Blocks {
    words: Vec<f32>,
    block_bytes: usize,
    pub rows: usize,
}

impl Blocks {
    pub fn new(quantizer: &Quantizer) -> Blocks {
        Blocks { words: Vec::new(), block_bytes: quantizer.block_bytes(), rows: 0 }
    }

    /// Adds all the rows of `other`.
    pub fn append(&mut self, other: &Blocks) {
        other.each_row().for_each(|(block, row)| self.copy_row(block, row));
    }

    /// Adds a row of another block.
    pub fn copy_row(&mut self, (terms, codes): CodeBlock, row: usize) {
        self.push(fastscan::fused_codes(codes, row), terms.bias[row], terms.factor[row]);
    }

    pub(super) fn push(&mut self, fused: impl Iterator<Item = u8>, bias: f32, factor: f32) {
        let (start, row) = (self.rows / BLOCK_ROWS * self.block_bytes / 4, self.rows % BLOCK_ROWS);
        if row == 0 {
            self.words.extend([f32::NAN; BLOCK_ROWS]);
            self.words.resize(start + self.block_bytes / 4, 0.0);
        }
        let (terms, block) =
            Terms::mut_from_prefix(self.words[start..].as_mut_bytes()).expect("words are aligned");
        (terms.bias[row], terms.factor[row]) = (bias, factor);
        fastscan::put_row(block, row, fused);
        self.rows += 1;
    }

    pub fn bytes(&self) -> &[u8] {
        self.words.as_bytes()
    }

    pub fn iter(&self) -> impl Iterator<Item = CodeBlock<'_>> {
        blocks_in(self.bytes(), self.block_bytes)
    }

    /// Each row's block, and its place there.
    pub fn each_row(&self) -> impl Iterator<Item = (CodeBlock<'_>, usize)> {
        self.iter().flat_map(|block| (0..BLOCK_ROWS).map(move |row| (block, row))).take(self.rows)
    }
}

pub fn blocks_in(bytes: &[u8], block_bytes: usize) -> impl Iterator<Item = CodeBlock<'_>> {
    bytes.chunks_exact(block_bytes).map(|block| Terms::ref_from_prefix(block).expect("blocks are aligned"))
}
