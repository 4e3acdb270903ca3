//! `avg`. Its state is a `float8[]`: the count of rows, then the sum of each coordinate.

use super::array::Array;
use super::check::{check_dimensions, check_typmod, check_values};
use super::datum::{Scratch, View};
use super::element::{Element, Floats};
use super::output::Output;
use crate::fmgr::{Call, Returned};
use pgrx::pg_sys::{self, Datum, NodeTag};
use vector_ann_formats::{ANY_DIMENSIONS, Type};
use vector_ann_kernels::elementwise;

#[inline]
fn count_and_sums<'a>(state: &Array<'a>, of: Type, function: &str) -> (f64, &'a [f64]) {
    let Some([count, sums @ ..]) = state.as_list() else {
        raise!(ERRCODE_INVALID_PARAMETER_VALUE, "{}_{function}: expected state array", of.name())
    };
    (*count, sums)
}

/// A state with room for `dimensions` sums, which begins with `sums`.
fn new_state(count: f64, sums: &[f64], dimensions: usize) -> Output {
    let mut state = Array::zeros(pg_sys::FLOAT8OID, size_of::<f64>(), 1 + dimensions);
    state.body()[0] = count;
    state.body()[1..][..sums.len()].copy_from_slice(sums);
    state
}

/// An aggregate owns its state, so its transition function may change that in place.
#[inline]
fn in_aggregate(call: Call) -> bool {
    // SAFETY: a call's context is null or a node.
    let context = unsafe { (*call.0).context.as_ref() };
    context.is_some_and(|node| matches!(node.type_, NodeTag::T_AggState | NodeTag::T_WindowAggState))
}

dense_functions! {
    fn accum(state: Datum, elements: &[T], call: Call) -> Datum {
        let mut scratch = Scratch::default();
        // SAFETY: the argument is an array.
        let payload = unsafe { scratch.payload(state) };
        let (count, sums) = count_and_sums(&Array::of(payload), T::TYPE, "accum");
        if !sums.is_empty() {
            check_typmod(elements.len(), sums.len() as i32);
        }
        let mut room = Floats::new();
        let values = T::widen(elements, &mut room);
        let start = state.cast_mut_ptr::<u8>();
        if !sums.is_empty() && in_aggregate(call) && payload.as_ptr() == start.wrapping_add(4) {
            // SAFETY: the sums and the count before them lie in the state, whose views are no longer used.
            unsafe {
                let first = start.with_addr(sums.as_ptr().addr()).cast::<f64>();
                *first.sub(1) += 1.0;
                elementwise::accumulate(values, std::slice::from_raw_parts_mut(first, values.len()));
            }
            return state;
        }
        let mut next = new_state(count + 1.0, sums, values.len());
        elementwise::accumulate(values, &mut next.body()[1..]);
        next.into_datum(call)
    }

    fn avg(state: Array) -> Option<Output> {
        let (count, sums) = count_and_sums(&state, T::TYPE, "avg");
        (count != 0.0).then(|| {
            T::build(check_dimensions(T::TYPE, sums.len(), ANY_DIMENSIONS), |means| {
                means.iter_mut().zip(sums).for_each(|(mean, sum)| *mean = (sum / count) as f32);
                check_values(T::TYPE, means);
            })
        })
    }
}

sql_functions! {
    fn vector_combine(a: Array, b: Array) -> Output {
        let (a_count, a_sums) = count_and_sums(&a, Type::Vector, "combine");
        let (b_count, b_sums) = count_and_sums(&b, Type::Vector, "combine");
        let mut dimensions = ANY_DIMENSIONS;
        for sums in [a_sums, b_sums].into_iter().filter(|sums| !sums.is_empty()) {
            dimensions = check_dimensions(Type::Vector, sums.len(), dimensions) as i32;
        }
        let mut state = new_state(a_count + b_count, a_sums, a_sums.len().max(b_sums.len()));
        state.body::<f64>()[1..].iter_mut().zip(b_sums).for_each(|(sum, more)| *sum += more);
        state
    }
}
