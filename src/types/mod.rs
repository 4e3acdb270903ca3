//! The SQL types: `vector`, `halfvec`, `sparsevec`, and distances on `bit`.
//!
//! Their names, formats and messages are pgvector's. All arithmetic is in `f32`: a `halfvec` is
//! widened when read and rounded when stored.

/// `sql_functions!` for both `vector` and `halfvec`, with `T` as the element type.
macro_rules! dense_functions {
    ($($functions:tt)*) => {
        const _: () = {
            type T = f32;
            sql_functions! { in vector: $($functions)* }
        };
        const _: () = {
            type T = ::half::f16;
            sql_functions! { in halfvec: $($functions)* }
        };
    };
}

pub(crate) mod array;
mod average;
mod binary;
mod casts;
mod check;
pub mod datum;
mod dense;
mod element;
mod kind;
mod operators;
pub(crate) mod output;
mod repeated;
mod sparse;
#[cfg(feature = "pg_test")]
mod tests;
mod text;

pub use datum::{Bits, Sparse, with_bits, with_dense, with_sparse};
pub use half::f16;
pub use kind::{Kind, MAX_EXPANDED};
