//! Records of one size that start with a row pointer, laid end to end across pages.

use super::{Block, Store};
use crate::{Result, Tid};

/// Joins up the records that a page boundary cut.
pub struct Joiner {
    stride: usize,
    cut: Vec<u8>,
}

impl Joiner {
    pub fn new(stride: usize) -> Joiner {
        Joiner { stride, cut: Vec::new() }
    }

    /// Takes the next piece, and shows `visit` the whole records that it holds or completes.
    pub fn feed(&mut self, mut piece: &[u8], visit: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        if !self.cut.is_empty() {
            let (end, rest) = piece.split_at(piece.len().min(self.stride - self.cut.len()));
            self.cut.extend_from_slice(end);
            piece = rest;
            if self.cut.len() == self.stride {
                visit(&self.cut)?;
                self.cut.clear();
            }
        }
        let (whole, cut) = piece.split_at(piece.len() - piece.len() % self.stride);
        self.cut.extend_from_slice(cut);
        if whole.is_empty() { Ok(()) } else { visit(whole) }
    }
}

/// What a pass of VACUUM found.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub live: usize,
    pub removed: usize,
}

/// Replaces the pointers of dead rows with [`Tid::DEAD`]. It asks about every pointer, once.
pub struct Reaper<'a> {
    pub is_dead: &'a mut dyn FnMut(Tid) -> bool,
    pub tally: Tally,
}

impl Reaper<'_> {
    /// Goes through the records on `blocks`, and returns how many are dead, from now or before.
    pub fn reap(
        &mut self,
        store: &dyn Store,
        blocks: impl IntoIterator<Item = Block>,
        tag: u32,
        stride: usize,
    ) -> Result<usize> {
        let (mut start, mut dead) = (0, 0);
        for block in blocks {
            let mut doomed = Vec::new();
            store.read(block, tag, |page| {
                let bytes = page.bytes();
                while let Some(pointer) = bytes.get(start..start + Tid::BYTES) {
                    match Tid::read(pointer) {
                        Tid::DEAD => dead += 1,
                        tid if (self.is_dead)(tid) => doomed.push(start),
                        _ => self.tally.live += 1,
                    }
                    start += stride;
                }
                start = start.saturating_sub(bytes.len());
                Ok(())
            })?;
            if !doomed.is_empty() {
                store.update(block, tag, |page| {
                    doomed.iter().for_each(|at| page.body[*at..at + Tid::BYTES].fill(0));
                    Some(())
                })?;
            }
            dead += doomed.len();
            self.tally.removed += doomed.len();
        }
        Ok(dead)
    }
}
