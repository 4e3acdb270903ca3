use crate::store::Block;
use std::collections::TryReserveError;

#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    /// A page no longer belongs to what pointed at it. A reader starts again from the current version.
    Reused(Block),
    Damaged(Block, &'static str),
    /// The first page is not one of ours.
    Foreign,
    Version(u32),
    Dimensions {
        expected: usize,
        found: usize,
    },
    /// The index has as many pages as it can address.
    Full,
    /// A visitor wants no more rows. Whoever gave it the rows passes this back, and it goes no further.
    Enough,
    OutOfMemory,
    /// The job cannot be done in the memory allowed; it needs this many bytes.
    NeedsMemory(usize),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Error {
        Error::OutOfMemory
    }
}

/// `vec![value; len]` that fails without aborting the process.
pub(crate) fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len)?;
    values.resize(len, value);
    Ok(values)
}

/// `Vec::push` that fails without aborting the process.
#[inline]
pub(crate) fn push<T>(values: &mut Vec<T>, value: T) -> Result<()> {
    values.try_reserve(1)?;
    values.push(value);
    Ok(())
}

/// Whether every row was visited, or else the visitor had [`Error::Enough`].
pub(crate) fn ran_to_end(outcome: Result<()>) -> Result<bool> {
    if outcome == Err(Error::Enough) { Ok(false) } else { outcome.map(|()| true) }
}
