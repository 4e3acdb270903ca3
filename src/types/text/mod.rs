//! The text formats: `[1,2,3]` and `{1:1,3:2}/5`.

mod read;
mod write;

pub use read::{abridged, has_non_zero_digit};
pub use write::float_text;
