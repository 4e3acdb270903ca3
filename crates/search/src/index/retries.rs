//! Tells a page that VACUUM reused under a reader from one that is damaged.

use crate::store::Store;
use crate::store::allocator::Usage;
use crate::{Error, Result};

#[derive(Default)]
pub struct Retries {
    frees: Option<u32>,
}

impl Retries {
    /// Returns `Ok` if reading again from the current version can get past `error`.
    pub fn allow(&mut self, store: &dyn Store, error: Error) -> Result<()> {
        let Error::Reused(block) = error else { return Err(error) };
        let frees = Some(Usage::read(store)?.frees);
        if std::mem::replace(&mut self.frees, frees) == frees {
            return Err(Error::Damaged(block, "it does not belong to what points at it"));
        }
        Ok(())
    }

    pub fn run<T>(&mut self, store: &dyn Store, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(error) => self.allow(store, error)?,
            }
        }
    }
}
