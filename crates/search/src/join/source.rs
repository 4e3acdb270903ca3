//! How a join gets at its targets.

use super::Estimate;
use crate::{Result, Tid};

/// Stands for a target in the answers. Only the [`Source`] knows what it means.
pub type Key = Tid;
pub type Visit<'a> = &'a mut dyn FnMut(Key, &[f32]) -> Result<()>;
pub type VisitRow<'a> = &'a mut dyn FnMut(usize, Key, &[f32]) -> Result<()>;

/// The table under an index.
pub trait Table {
    /// Shows `visit` each row of `tids` that is visible, with its position in `tids`. With `test`, only
    /// targets count, and each comes with its key.
    fn fetch(&mut self, tids: &[Tid], test: bool, visit: VisitRow) -> Result<()>;
}

/// The target side. A join calls `read` or `select` only once, or for bits and sparse vectors once a batch.
pub trait Source: Table {
    fn estimate(&self) -> Estimate;
    /// Shows `visit` every target that has a vector.
    fn read(&mut self, visit: Visit) -> Result<()>;
    /// Shows `visit` each target's row, as the index points at it, and its key.
    fn select(&mut self, visit: &mut dyn FnMut(Tid, Key) -> Result<()>) -> Result<()>;
}
