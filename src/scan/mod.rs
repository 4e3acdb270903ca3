//! The plan node that searches an index under a LIMIT. It owns the filter, so it can fill the LIMIT.

mod bitmap;
mod checker;
mod explain;
mod node;
mod rerank;
mod rows;
mod search;
mod sorter;
mod spec;

pub use bitmap::Bitmap;
pub use node::METHODS;
pub use spec::{Expressions, Spec};

/// The bytes that one search may use.
fn memory() -> usize {
    (crate::settings::SEARCH_MEMORY.get() as usize) << 10
}
