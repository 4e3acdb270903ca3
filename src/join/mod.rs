//! `knn_join`, `knn_graph` and `knn_join_explain`.

pub mod arguments;
mod batches;
mod exclude;
pub mod explain;
mod indexed;
pub mod joiner;
pub mod keys;
pub mod partitions;
mod run;
pub mod running;
pub mod select;
mod stored;
pub mod table;
pub mod targets;

pub use exclude::with_spare_rows;

use crate::fmgr::{Call, RowSet};
use arguments::{Arguments, KeyTypes};
use pgrx::pg_sys::Datum;
use std::time::Instant;

/// # Safety
/// The function has the arguments that `read` takes, and returns a set of two keys, a distance and a rank.
unsafe fn return_pairs(call: Call, read: unsafe fn(Call, KeyTypes) -> Arguments, keys: KeyTypes) -> Datum {
    // SAFETY: the caller's promise.
    let (arguments, output) = unsafe { (read(call, keys), RowSet::new(call)) };
    run::run(&arguments, &mut |query, target, distance, rank| {
        output.add([query, target, Some(distance.to_bits().into()), Some(rank.into())])
    });
    Datum::null()
}

sql_functions! {
    fn knn_join(call: Call) -> Datum {
        // SAFETY: its SQL declaration is as promised.
        unsafe { return_pairs(call, Arguments::of_join, KeyTypes::Bigint) }
    }
    fn knn_join_typed(call: Call) -> Datum {
        // SAFETY: as above.
        unsafe { return_pairs(call, Arguments::of_join, KeyTypes::Named) }
    }
    fn knn_graph(call: Call) -> Datum {
        // SAFETY: as above.
        unsafe { return_pairs(call, Arguments::of_graph, KeyTypes::Bigint) }
    }
    fn knn_graph_typed(call: Call) -> Datum {
        // SAFETY: as above.
        unsafe { return_pairs(call, Arguments::of_graph, KeyTypes::Named) }
    }

    fn knn_join_explain(call: Call) -> Datum {
        // SAFETY: its SQL declaration has `knn_join`'s arguments and the columns of `explain::row_of`.
        let (arguments, output) = unsafe { (Arguments::of_join(call, KeyTypes::Any), RowSet::new(call)) };
        let (start, mut rows) = (Instant::now(), 0);
        let outcome = run::run(&arguments, &mut |_, _, _, _| rows += 1);
        output.add(explain::row_of(&outcome, rows, start.elapsed()));
        Datum::null()
    }
}
