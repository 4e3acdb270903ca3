//! Casts among the types, and to and from arrays.

use super::array::Array;
use super::check::{check_dimensions, check_values};
use super::element::{Element, Floats};
use super::output::Output;
use super::{Sparse, f16, sparse};
use pgrx::pg_sys;
use vector_ann_formats::Type;

dense_functions! {
    fn from_array(array: Array, typmod: i32) -> Output {
        let len = check_dimensions(T::TYPE, array.checked_len(), typmod);
        let mut room = Floats::new();
        let values = array.floats(len, &mut room);
        check_values(T::TYPE, values);
        T::store(values)
    }

    fn to_array(elements: &[T]) -> Output {
        let mut array = Array::zeros(pg_sys::FLOAT4OID, size_of::<f32>(), elements.len());
        array.body().copy_from_slice(T::widen(elements, &mut Floats::new()));
        array
    }

    fn from_sparsevec(vector: Sparse, typmod: i32) -> Output {
        let len = check_dimensions(T::TYPE, vector.dimensions, typmod);
        if T::TYPE == Type::Halfvec {
            check_values(T::TYPE, vector.values);
        }
        T::build(len, |dense| {
            for (index, value) in vector.indices.iter().zip(vector.values) {
                dense[*index as usize] = *value;
            }
        })
    }

    fn to_sparsevec(elements: &[T], typmod: i32) -> Output {
        check_dimensions(Type::Sparsevec, elements.len(), typmod);
        sparse::from_dense(T::widen(elements, &mut Floats::new()))
    }
}

sql_functions! {
    fn sparsevec_from_array(array: Array, typmod: i32) -> Output {
        let len = check_dimensions(Type::Sparsevec, array.checked_len(), typmod);
        let mut room = Floats::new();
        let values = array.floats(len, &mut room);
        check_values(Type::Sparsevec, values);
        sparse::from_dense(values)
    }

    fn vector_to_halfvec(values: &[f32], typmod: i32) -> Output {
        check_dimensions(Type::Halfvec, values.len(), typmod);
        check_values(Type::Halfvec, values);
        f16::store(values)
    }

    fn halfvec_to_vector(elements: &[f16], typmod: i32) -> Output {
        check_dimensions(Type::Vector, elements.len(), typmod);
        f32::store(f16::widen(elements, &mut Floats::new()))
    }
}
