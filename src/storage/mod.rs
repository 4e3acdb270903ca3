//! What the algorithms need from PostgreSQL: index pages, table rows, threads and temporary files.

mod buffers;
mod heap;
mod job;
mod toast;

pub use buffers::Buffers;
pub use heap::{Heap, item_pointer, tid_of};
pub use job::{Work, with_job};
pub use toast::Detoaster;

/// The number after it asks for a new page, which a damaged pointer must not be able to do.
const LAST_BLOCK: u32 = pgrx::pg_sys::InvalidBlockNumber - 1;
