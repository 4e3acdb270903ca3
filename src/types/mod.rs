//! The SQL types: `vector`, `halfvec`, `sparsevec`, and distances on `bit`.

pub mod datum;
mod dense;
mod kind;

pub use datum::{Bits, Sparse, with_bits, with_dense, with_sparse};
pub use half::f16;
pub use kind::Kind;
