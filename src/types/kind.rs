//! The types as the indexes and the join see them.

use super::{Bits, Sparse, f16, with_bits, with_dense, with_sparse};
use crate::fmgr::exported_name;
use half::slice::HalfFloatSliceExt;
use pgrx::pg_sys::{self, Datum, Oid};
use serde::{Deserialize, Serialize};
use vector_ann_search::Value;

/// Keeps a small `sparsevec` from being expanded to gigabytes.
pub const MAX_EXPANDED: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Vector,
    Halfvec,
    Sparsevec,
    Bit,
}

impl Kind {
    /// The kind of a type, or of a domain's base type. It reads the catalogs, so ask once a statement.
    pub fn of(type_oid: Oid) -> Option<Kind> {
        let (mut input, mut parameter) = (Oid::INVALID, Oid::INVALID);
        // SAFETY: catalog look-ups, which raise an error for an unknown type.
        unsafe {
            let base = pg_sys::getBaseType(type_oid);
            if base == pg_sys::BITOID || base == pg_sys::VARBITOID {
                return Some(Kind::Bit);
            }
            pg_sys::getTypeInputInfo(base, &mut input, &mut parameter);
        }
        match exported_name(input)?.as_str() {
            "vector_input" => Some(Kind::Vector),
            "halfvec_input" => Some(Kind::Halfvec),
            "sparsevec_input" => Some(Kind::Sparsevec),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        ["vector", "halfvec", "sparsevec", "bit"][self as usize]
    }

    /// `datum` as an index takes it.
    ///
    /// # Safety
    /// `datum` is a value of this kind, toasted or not.
    pub unsafe fn value(self, datum: Datum) -> Value<'static> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Kind::Vector | Kind::Halfvec => {
                    let mut values = Vec::new();
                    self.read(datum, &mut values);
                    Value::Dense(values.into())
                }
                Kind::Sparsevec => with_sparse(datum, |Sparse { dimensions, indices, values }| {
                    Value::Sparse { dimensions, indices: indices.to_vec(), values: values.to_vec() }
                }),
                Kind::Bit => {
                    with_bits(datum, |Bits { len, bytes }| Value::Bits { len, bytes: bytes.to_vec() })
                }
            }
        }
    }

    /// Replaces `values` with every coordinate of `datum`; bits become 0 and 1.
    ///
    /// # Safety
    /// `datum` is a value of this kind, toasted or not.
    pub unsafe fn read(self, datum: Datum, values: &mut Vec<f32>) {
        values.clear();
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Kind::Vector => with_dense(datum, |elements| values.extend_from_slice(elements)),
                Kind::Halfvec => with_dense(datum, |elements: &[f16]| {
                    elements.convert_to_f32_slice(self.zeros(values, elements.len()));
                }),
                Kind::Sparsevec => with_sparse(datum, |sparse| {
                    let values = self.zeros(values, sparse.dimensions);
                    for (&index, &value) in sparse.indices.iter().zip(sparse.values) {
                        values[index as usize] = value;
                    }
                }),
                Kind::Bit => with_bits(datum, |bits| {
                    for (values, byte) in self.zeros(values, bits.len).chunks_mut(8).zip(bits.bytes) {
                        for (at, value) in values.iter_mut().enumerate() {
                            *value = f32::from(byte >> (7 - at) & 1);
                        }
                    }
                }),
            }
        }
    }

    fn zeros(self, values: &mut Vec<f32>, len: usize) -> &mut [f32] {
        if len > MAX_EXPANDED {
            raise!(
                ERRCODE_PROGRAM_LIMIT_EXCEEDED,
                "{} cannot have more than {MAX_EXPANDED} dimensions for this operation",
                self.name()
            );
        }
        values.resize(len, 0.0);
        values
    }
}
