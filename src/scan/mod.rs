//! The plan node that searches an index under a LIMIT. It owns the filter, so it can fill the LIMIT.

mod bitmap;
mod explain;
mod node;
mod rows;
mod search;
mod spec;

pub use bitmap::Bitmap;
pub use node::METHODS;
pub use spec::{Expressions, Spec};
