//! Keys for vectors under cosine similarity.

use super::{bigints, within};
use crate::fmgr::{Call, Returned};
use crate::types::output::Output;
use pgrx::pg_sys::{self, Datum};
use std::ptr::null_mut;
use vector_ann_hashing::lsh::{MAX_BITS, MAX_TABLES, Shape};

const MAX_PROBES: usize = 65_536;

fn shape(bits: i32, tables: i32) -> Shape {
    const HINT: &str = "lsh_parameters(similarity, probability) chooses bits and tables.";
    Shape {
        bits: within("bits", bits, 1..=MAX_BITS, HINT),
        tables: within("tables", tables, 1..=MAX_TABLES, HINT),
    }
}

fn check_similarity(similarity: f64) {
    if !(-1.0..=1.0).contains(&similarity) {
        raise!(
            ERRCODE_INVALID_PARAMETER_VALUE, "similarity must be between -1 and 1, not {similarity}";
            hint: "It is the cosine similarity, 1 - (a <=> b)."
        );
    }
}

/// # Safety
/// The function's two OUT parameters have the types of `values`.
unsafe fn row(call: Call, mut values: [Datum; 2]) -> Datum {
    let mut columns = null_mut();
    // SAFETY: the caller's promise.
    unsafe {
        pg_sys::get_call_result_type(call.0, null_mut(), &mut columns);
        let columns = pg_sys::BlessTupleDesc(columns);
        let row = pg_sys::heap_form_tuple(columns, values.as_mut_ptr(), [false; 2].as_mut_ptr());
        pg_sys::HeapTupleHeaderGetDatum((*row).t_data)
    }
}

sql_functions! {
    in lsh:

    fn keys(vector: &[f32], bits: i32, tables: i32) -> Output {
        bigints(&shape(bits, tables).keys(vector))
    }

    fn probes_row(vector: &[f32], bits: i32, tables: i32, probes: i32, call: Call) -> Datum {
        let shape = shape(bits, tables);
        let hint = "It counts the buckets of all tables together, at least one for each.";
        let keys = shape.probes(vector, within("probes", probes, shape.tables..=MAX_PROBES, hint));
        // SAFETY: the function's OUT parameters are a bigint[] and an integer.
        unsafe { row(call, [bigints(&keys).into_datum(call), keys.len().into()]) }
    }

    fn probability(similarity: f64, bits: i32, tables: i32) -> f64 {
        check_similarity(similarity);
        shape(bits, tables).probability(similarity)
    }

    fn parameters(similarity: f64, probability: f64, rows: i64, call: Call) -> Datum {
        check_similarity(similarity);
        if !(probability > 0.0 && probability < 1.0) {
            raise!(
                ERRCODE_INVALID_PARAMETER_VALUE, "probability must be above 0 and below 1, not {probability}";
                hint: "Write 95% as 0.95. Only an exact search is certain."
            );
        }
        if rows < 1 {
            raise!(
                ERRCODE_INVALID_PARAMETER_VALUE, "row_count must be at least 1, not {rows}";
                hint: "Give the number of rows that the table will have."
            );
        }
        let Some(shape) = Shape::choose(similarity, probability, rows as f64) else {
            raise!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                "{MAX_TABLES} tables cannot reach probability {probability} at similarity {similarity}";
                hint: "Ask for a higher similarity or a lower probability."
            );
        };
        // SAFETY: the function is declared with two integer OUT parameters.
        unsafe { row(call, [shape.bits.into(), shape.tables.into()]) }
    }
}
