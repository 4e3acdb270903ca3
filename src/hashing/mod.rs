//! Locality-sensitive hashing in SQL. The keys are arrays, so PostgreSQL's GIN indexes them.

mod lsh;
mod minhash;
mod text;

use crate::types::array::Array;
use crate::types::output::Output;
use pgrx::pg_sys::{self, Oid};
use std::collections::TryReserveError;
use std::ops::RangeInclusive;
use zerocopy::{Immutable, IntoBytes};

/// An integer argument, which has to be in `range`.
fn within(name: &str, value: i32, range: RangeInclusive<usize>, hint: &str) -> usize {
    usize::try_from(value).ok().filter(|value| range.contains(value)).unwrap_or_else(|| {
        raise!(
            ERRCODE_INVALID_PARAMETER_VALUE,
            "{name} must be between {} and {}, not {value}", range.start(), range.end();
            hint: "{hint}"
        )
    })
}

#[inline]
fn reserved(outcome: Result<(), TryReserveError>) {
    if outcome.is_err() {
        raise!(ERRCODE_OUT_OF_MEMORY, "out of memory"; detail: "Failed while collecting a set of texts.");
    }
}

fn list<T: IntoBytes + Immutable>(element_type: Oid, values: &[T]) -> Output {
    let mut output = Array::zeros(element_type, size_of::<T>(), values.len());
    output.body().copy_from_slice(values.as_bytes());
    output
}

fn bigints(keys: &[u64]) -> Output {
    list(pg_sys::INT8OID, keys)
}
