//! `vector_ann_refine`.

use super::queries::for_each_query;
use super::{Access, Opened};
use crate::index::OrRaise;
use crate::storage::{IndexedValues, Work, with_job};
use crate::types::Kind;
use pgrx::pg_sys::{self, Datum, Oid};
use vector_ann_search::Value;
use vector_ann_search::ivfpq::Traffic;

sql_functions! {
    fn refine(index: Oid, select: Datum, share: f64) -> i64 {
        if !(0.0..=1.0).contains(&share) {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "share cannot be {share}";
                hint: "It must be from 0 to 1: 0.1 is a tenth of the rows.");
        }
        // SAFETY: they only raise errors.
        unsafe {
            pg_sys::PreventCommandDuringRecovery(c"vector_ann_refine()".as_ptr());
            pg_sys::PreventCommandIfReadOnly(c"vector_ann_refine()".as_ptr());
        }
        let opened = Opened::new(index, Access::Maintain);
        let (relation, index) = (opened.index, opened.index.open());
        if !index.is_compact() {
            raise!(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "index \"{}\" has finer codes for all its rows", relation.name();
                hint: "This is for an ivfpq index that was built WITH (refine = off).");
        }
        let refined = with_job(Work::Vacuum, |job| {
            // The SELECT runs with the caller's own rights.
            let (mut traffic, mut count) = (Traffic::new(index.codec(), job), 0usize);
            // SAFETY: the argument is text.
            unsafe {
                for_each_query(select, &[Kind::Vector, Kind::Halfvec], |query| {
                    let Value::Dense(query) = query else { unreachable!("those kinds are dense") };
                    traffic.add(&query).or_raise(relation);
                    count += 1;
                });
            }
            if count == 0 && share > 0.0 {
                raise!(ERRCODE_INVALID_PARAMETER_VALUE, "queries yields no vector";
                    hint: "The index is as it was. To take the finer codes from all its rows, give a share of 0.");
            }
            // SAFETY: the index is open and its table locked. Only a transaction with a number waits for its WAL.
            let table = unsafe {
                pg_sys::GetTopTransactionId();
                IndexedValues::new(relation.relation, relation.distance().kind)
            };
            opened.as_owner(|| index.favour(&traffic, share, &table, job)).or_raise(relation)
        });
        drop(index);
        opened.close();
        refined as i64
    }
}
