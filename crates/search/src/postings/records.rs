//! Rows laid end to end, each as long as its entries need.

use crate::rows::HEAD_BYTES;
use crate::store::Block;
use crate::{Error, Result, sparse};

/// A record's length is a multiple of this, and so is a page's, so no page ends inside a row pointer.
pub const UNIT: usize = HEAD_BYTES;
/// Far more than a `sparsevec` has.
const MOST_ENTRIES: usize = 1 << 16;
pub const BROKEN: &str = "it holds part of a record";

/// The length of the record that `bytes` start with, if there are enough of them to tell.
#[inline]
pub fn length(bytes: &[u8]) -> Option<usize> {
    let count = u32::from_le_bytes(*bytes.get(HEAD_BYTES..)?.first_chunk()?);
    Some(HEAD_BYTES + sparse::width(count as usize))
}

pub fn is_sound(length: usize) -> bool {
    length <= HEAD_BYTES + sparse::width(MOST_ENTRIES)
}

/// Cuts a stream of bytes into records.
#[derive(Default)]
pub struct Splitter {
    cut: Vec<u8>,
}

impl Splitter {
    /// Takes the next piece, from `block`, and shows `visit` the records that it holds or completes.
    pub fn feed(
        &mut self,
        piece: &[u8],
        block: Block,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.cut.extend_from_slice(piece);
        let mut start = 0;
        while let Some(length) = length(&self.cut[start..]) {
            if !is_sound(length) {
                return Err(Error::Damaged(block, BROKEN));
            }
            let Some(record) = self.cut.get(start..start + length) else { break };
            visit(record)?;
            start += length;
        }
        self.cut.drain(..start);
        Ok(())
    }

    pub fn finish(self, block: Block) -> Result<()> {
        if self.cut.is_empty() { Ok(()) } else { Err(Error::Damaged(block, BROKEN)) }
    }
}
