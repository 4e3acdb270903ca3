//! The algorithms' errors as PostgreSQL's.

use super::IndexRelation;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use vector_ann_search::index::FORMAT_VERSION;
use vector_ann_search::{Error, Result};

pub trait OrRaise<T> {
    fn or_raise(self, index: impl Into<Option<IndexRelation>>) -> T;
}

impl<T> OrRaise<T> for Result<T> {
    #[inline]
    fn or_raise(self, index: impl Into<Option<IndexRelation>>) -> T {
        self.unwrap_or_else(|error| report(error, index.into()))
    }
}

impl IndexRelation {
    /// Runs `work`, which reads the index's pages. If it trips over what they hold, the index is damaged.
    #[inline]
    pub fn guard<T>(self, work: impl FnOnce() -> T) -> T {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            // PostgreSQL's errors unwind too, but not as text.
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let Some(cause) = text.or(panic.downcast_ref::<&str>().copied()) else { resume_unwind(panic) };
            raise!(ERRCODE_INDEX_CORRUPTED, "index \"{}\" is damaged", self.name();
                detail: "Reading it failed: {cause}."; hint: "REINDEX it. The table's rows are not affected.")
        })
    }
}

/// Both [`IndexRelation::guard`] and [`OrRaise`], for work that may have no index.
pub fn run_on<T>(index: Option<IndexRelation>, work: impl FnOnce() -> Result<T>) -> T {
    if let Some(index) = index { index.guard(work) } else { work() }.or_raise(index)
}

#[cold]
fn report(error: Error, index: Option<IndexRelation>) -> ! {
    let name = index.map(IndexRelation::name).unwrap_or_default();
    match error {
        Error::Reused(block) => {
            report(Error::Damaged(block, "it does not belong to what points at it"), index)
        }
        Error::Damaged(block, cause) => raise!(ERRCODE_INDEX_CORRUPTED, "index \"{name}\" is damaged";
            detail: "Page {block} cannot be used: {cause}."; hint: "REINDEX it. The table's rows are not affected."),
        Error::Foreign => raise!(ERRCODE_INDEX_CORRUPTED, "index \"{name}\" was not made by vector_ann";
            detail: "Its first page is damaged, or is one of pgvector's that pg_upgrade has kept.";
            hint: "REINDEX it. The table's rows are not affected."),
        Error::Version(version) => {
            raise!(ERRCODE_INDEX_CORRUPTED, "index \"{name}\" has format version {version}";
            detail: "This release of vector_ann reads version {FORMAT_VERSION}.";
            hint: "Install the release that made the index, or REINDEX it.")
        }
        Error::Dimensions { expected, found } => {
            raise!(ERRCODE_DATA_EXCEPTION, "different vector dimensions {expected} and {found}";
                hint: "The vectors of an index or a join, and its queries, must all have the same number of dimensions.")
        }
        Error::Full => {
            raise!(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "index \"{name}\" has as many pages as it can address";
            hint: "Partition the table.")
        }
        Error::Enough => unreachable!("a visitor's stop goes no further than its caller"),
        Error::OutOfMemory => raise!(ERRCODE_OUT_OF_MEMORY, "out of memory";
            hint: "Lower maintenance_work_mem, vector_ann.join_memory or vector_ann.search_memory to what the machine has."),
        Error::NeedsMemory(bytes) => {
            raise!(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "maintenance_work_mem is too small";
            hint: "Set it to {} MB or more.", bytes.div_ceil(1 << 20))
        }
    }
}
