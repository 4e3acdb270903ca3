//! `knn_join`: runs the two SELECTs, and hands their rows to the join.

mod arguments;
mod indexed;
mod keys;
mod select;
mod targets;

use crate::fmgr::Call;
use crate::index::OrRaise;
use crate::nodes::Changed;
use crate::storage::{Work, with_job};
use arguments::Arguments;
use keys::Keys;
use pgrx::pg_sys::{self, Datum};
use select::{Running, Select};
use targets::Targets;
use vector_ann_search::index::Found;
use vector_ann_search::join::{Join, Key, Queries, Report};

sql_functions! {
    fn knn_join(call: Call) -> Datum {
        // SAFETY: the function's SQL declaration has these arguments, and returns a set of four columns.
        unsafe {
            let arguments = Arguments::read(call);
            pg_sys::InitMaterializedSRF(call.0, 0);
            let out = &*(*call.0).resultinfo.cast::<pg_sys::ReturnSetInfo>();
            let report = run(&arguments, &mut |query, target, distance, rank| {
                let mut nulls = [query.is_none(), target.is_none(), false, false];
                let [query, target] = [query, target].map(|key| key.unwrap_or(Datum::null()));
                let mut values = [query, target, distance.to_bits().into(), rank.into()];
                pg_sys::tuplestore_putvalues(out.setResult, out.setDesc, values.as_mut_ptr(), nulls.as_mut_ptr());
            });
            pgrx::debug1!("{report:?}");
        }
        Datum::null()
    }
}

/// Takes a query's key, a target's key, their distance and the target's rank.
type Emit<'a> = &'a mut dyn FnMut(Option<Datum>, Option<Datum>, f64, i32);

fn run(arguments: &Arguments, emit: Emit) -> Report {
    // SAFETY: a transaction may always become read-only, and this one is put back as it was.
    let _read_only = unsafe { Changed::new(&raw mut pg_sys::XactReadOnly, true) };
    let query_side = Select::parse("queries", &arguments.queries, arguments.key_types[0]);
    let target_side = Select::parse("targets", &arguments.targets, arguments.key_types[1]);
    query_side.check_comparable(&target_side);
    let settings = arguments.settings;
    with_job(Work::Join, |job| {
        let mut query_rows = Running::start(&query_side, query_side.plan(false));
        let (query_keys, target_keys) = (Keys::new(&query_side, job), Keys::new(&target_side, job));
        let mut targets = Targets::new(&target_side, settings.metric, &target_keys);
        let (relation, index) = targets.index().unzip();
        let mut join = Join::new(settings, &mut targets, index.as_ref(), job);
        let (mut batch, mut keys) = (Queries::default(), Vec::<Key>::new());
        let mut pending = query_rows.next_vector(&query_keys);
        while let Some(key) = pending {
            batch.push(query_rows.vector()).or_raise(None);
            keys.push(key);
            pending = query_rows.next_vector(&query_keys);
            if pending.is_some() && !batch.is_full(&settings, job.memory) {
                continue;
            }
            let answers = join.run(&batch, pending.is_none()).or_raise(relation);
            for (key, answer) in keys.drain(..).zip(answers) {
                job.host.poll();
                query_keys.with_value(key, |query| {
                    for (rank, Found { distance, tid: target }) in (1..).zip(answer) {
                        target_keys.with_value(target, |target| emit(query, target, distance, rank));
                    }
                });
            }
            batch.clear();
        }
        let report = std::mem::take(&mut join.report);
        drop(join);
        targets.close();
        query_rows.close();
        report
    })
}
