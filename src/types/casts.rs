//! Casts among the types, and to and from arrays.

use super::array::Array;
use super::element::{Element, Floats};
use super::output::Output;
use super::{Kind, Sparse, f16, sparse};
use pgrx::pg_sys;

dense_functions! {
    fn from_array(array: Array, typmod: i32) -> Output {
        let len = T::KIND.check_dimensions(array.checked_len() as i64, typmod);
        let mut room = Floats::new();
        let values = array.floats(len, &mut room);
        T::KIND.check_values(values);
        T::store(values)
    }

    fn to_array(elements: &[T]) -> Output {
        let mut array = Array::zeros(pg_sys::FLOAT4OID, size_of::<f32>(), elements.len());
        array.body().copy_from_slice(T::widen(elements, &mut Floats::new()));
        array
    }

    fn from_sparsevec(vector: Sparse, typmod: i32) -> Output {
        let len = T::KIND.check_dimensions(vector.dimensions as i64, typmod);
        if T::KIND == Kind::Halfvec {
            T::KIND.check_values(vector.values);
        }
        T::build(len, |dense| {
            for (index, value) in vector.indices.iter().zip(vector.values) {
                dense[*index as usize] = *value;
            }
        })
    }

    fn to_sparsevec(elements: &[T], typmod: i32) -> Output {
        Kind::Sparsevec.check_dimensions(elements.len() as i64, typmod);
        sparse::from_dense(T::widen(elements, &mut Floats::new()))
    }
}

sql_functions! {
    fn sparsevec_from_array(array: Array, typmod: i32) -> Output {
        let len = Kind::Sparsevec.check_dimensions(array.checked_len() as i64, typmod);
        let mut room = Floats::new();
        let values = array.floats(len, &mut room);
        Kind::Sparsevec.check_values(values);
        sparse::from_dense(values)
    }

    fn vector_to_halfvec(values: &[f32], typmod: i32) -> Output {
        Kind::Halfvec.check_dimensions(values.len() as i64, typmod);
        Kind::Halfvec.check_values(values);
        f16::store(values)
    }

    fn halfvec_to_vector(elements: &[f16], typmod: i32) -> Output {
        Kind::Vector.check_dimensions(elements.len() as i64, typmod);
        f32::store(f16::widen(elements, &mut Floats::new()))
    }
}
