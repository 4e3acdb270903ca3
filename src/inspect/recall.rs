//! `vector_ann_recall`: searches as the settings say and exactly, and compares.

use super::queries::for_each_query;
use super::{return_rows, with_index};
use crate::fmgr::Call;
use crate::index::{IndexRelation, OrRaise};
use crate::nodes::in_context;
use crate::storage::{Detoaster, Heap};
use crate::types::Kind;
use pgrx::IntoDatum;
use pgrx::pg_sys::{self, Datum, Oid};
use std::collections::BinaryHeap;
use std::time::Instant;
use vector_ann_kernels::rotation::mix;
use vector_ann_search::index::{Effort, Found, Halt, Index, Ranker, Request, Retries, Verifier};
use vector_ann_search::{Tid, Value};

const MAX_K: i32 = 10_000;
const MAX_QUERIES: i32 = 10_000;

sql_functions! {
    /// The queries are rows of the table, each searching for the others.
    fn recall_of_rows(index: Oid, k: i32, count: i32, call: Call) -> Datum {
        if !(1..=MAX_QUERIES).contains(&count) {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "queries cannot be {count}"; hint: "It must be from 1 to {MAX_QUERIES}, or a SELECT.");
        }
        measure(index, k, call, |trial| {
            for tid in trial.sample(count as usize) {
                if let Some(vector) = trial.vector_of(tid).cloned() {
                    trial.run(vector, Some(tid));
                }
            }
        })
    }

    /// The queries are the last column of a SELECT.
    fn recall_of_queries(index: Oid, k: i32, select: Datum, call: Call) -> Datum {
        // The SELECT runs first, while the caller's own rights are in force.
        let mut queries = Vec::new();
        let add = |query| {
            if queries.len() == MAX_QUERIES as usize {
                raise!(ERRCODE_INVALID_PARAMETER_VALUE, "queries must be a SELECT of up to {MAX_QUERIES} vectors";
                    hint: "For example, 'SELECT embedding FROM past_searches LIMIT 100'.");
            }
            queries.push(query);
        };
        // SAFETY: the argument is text.
        unsafe { for_each_query(select, &[Kind::Vector, Kind::Halfvec, Kind::Sparsevec, Kind::Bit], add) };
        measure(index, k, call, |trial| queries.into_iter().for_each(|vector| trial.run(vector, None)))
    }
}

fn measure(index: Oid, k: i32, call: Call, run: impl FnOnce(&mut Trial)) -> Datum {
    if !(1..=MAX_K).contains(&k) {
        raise!(ERRCODE_INVALID_PARAMETER_VALUE, "k cannot be {k}"; hint: "It must be from 1 to {MAX_K}.");
    }
    // SAFETY: the table is open throughout, and the executor state owns the slot until it is freed.
    let (hits, wanted, mut times) = with_index(index, |relation, table| unsafe {
        if !Heap::is_standard(table) {
            raise!(ERRCODE_FEATURE_NOT_SUPPORTED, "searches on this table are always exact"; detail: "Its table method is not heap.");
        }
        let (executor, index) = (pg_sys::CreateExecutorState(), relation.open());
        let slot = pg_sys::table_slot_create(table, &mut (*executor).es_tupleTable);
        (*pg_sys::MakePerTupleExprContext(executor)).ecxt_scantuple = slot;
        let (heap, info) =
            (Heap::new(table, pg_sys::GetActiveSnapshot(), slot), pg_sys::BuildIndexInfo(relation.relation));
        let (kind, detoaster) = (relation.distance().kind, Detoaster::new());
        let rows = Rows {
            index: &index,
            heap,
            info,
            executor,
            kind,
            detoaster,
            vector: Value::Dense(Vec::new().into()),
            query: Value::Dense(Vec::new().into()),
            own: None,
        };
        let mut trial = Trial { relation, rows, k: k as usize, hits: 0, wanted: 0, times: Vec::new() };
        relation.note_scan(pg_sys::GetActiveSnapshot());
        run(&mut trial);
        trial.rows.detoaster.close();
        pg_sys::ExecResetTupleTable((*executor).es_tupleTable, false);
        pg_sys::FreeExecutorState(executor);
        (trial.hits, trial.wanted, trial.times)
    });
    let mean = |which: usize| {
        (wanted > 0).then(|| times.iter().map(|both| both[which]).sum::<f64>() / times.len() as f64)
    };
    let (recall, mean, exact) = ((wanted > 0).then(|| hits as f64 / wanted as f64), mean(0), mean(1));
    times.sort_unstable_by(|a, b| a[0].total_cmp(&b[0]));
    let slow = times.get(times.len() * 95 / 100).map(|both| both[0]);
    let row = [
        (times.len() as i32).into_datum(),
        recall.into_datum(),
        mean.into_datum(),
        slow.into_datum(),
        exact.into_datum(),
    ];
    // SAFETY: the function returns an integer and four floats.
    unsafe { return_rows(call, [row]) }
}

struct Rows<'a> {
    index: &'a Index,
    heap: Heap,
    info: *mut pg_sys::IndexInfo,
    executor: *mut pg_sys::EState,
    kind: Kind,
    detoaster: Detoaster,
    vector: Value<'static>,
    query: Value<'static>,
    /// The row that the query came from.
    own: Option<Tid>,
}

impl Rows<'_> {
    /// Reads a row's indexed value into `vector`, if the row is visible and has one.
    fn load(&mut self, tid: Tid) -> bool {
        pg_sys::check_for_interrupts!();
        // SAFETY: the slot holds a row of the index's table, and the index has one column, of that kind.
        self.heap.fetch(tid)
            && unsafe {
                let context = (*(*self.executor).es_per_tuple_exprcontext).ecxt_per_tuple_memory;
                pg_sys::MemoryContextReset(context);
                let (_context, mut value, mut is_null) = (in_context(context), Datum::null(), false);
                pg_sys::FormIndexDatum(self.info, self.heap.slot, self.executor, &mut value, &mut is_null);
                (!is_null).then(|| self.vector = self.kind.value(self.detoaster.fetch(value))).is_some()
            }
    }
}

impl Verifier for Rows<'_> {
    fn verify(&mut self, tid: Tid) -> Result<Option<Found>, Halt> {
        let is_there = self.own != Some(tid) && self.load(tid);
        Ok(is_there
            .then(|| self.vector.distance(&self.query, self.index.metric()))
            .flatten()
            .map(|distance| Found { distance, tid }))
    }
}

struct Trial<'a> {
    relation: IndexRelation,
    rows: Rows<'a>,
    k: usize,
    hits: usize,
    wanted: usize,
    /// The milliseconds of each query's search, and of its exact search.
    times: Vec<[f64; 2]>,
}

impl Trial<'_> {
    fn sample(&self, count: usize) -> Vec<Tid> {
        let draw = || {
            let mut lowest = BinaryHeap::new();
            self.rows.index.for_each_row(&mut |row| {
                lowest.push((mix(2, row.tid.0), row.tid));
                (lowest.len() > count).then(|| lowest.pop());
                Ok(())
            })?;
            Ok(lowest.into_iter().map(|(_, tid)| tid).collect())
        };
        Retries::default().run(self.rows.index.store(), draw).or_raise(self.relation)
    }

    fn vector_of(&mut self, tid: Tid) -> Option<&Value<'static>> {
        self.rows.load(tid).then_some(&self.rows.vector)
    }

    fn search(&mut self, effort: Option<Effort>) -> (Vec<Found>, f64) {
        let (start, index) = (Instant::now(), self.rows.index);
        let request = Request { k: self.k, effort, radius: f64::INFINITY, ties: false };
        let mut ranker = Ranker::new(index, Some(&self.rows.query), request).or_raise(self.relation);
        let found = ranker.next_batch(index, &mut self.rows).or_raise(self.relation).unwrap_or_default();
        (found, 1e3 * start.elapsed().as_secs_f64())
    }

    fn run(&mut self, query: Value<'static>, own: Option<Tid>) {
        (self.rows.query, self.rows.own) = (query, own);
        let ((found, time), (truth, exact_time)) = (self.search(self.relation.effort()), self.search(None));
        // A row that ties with the last true one is as good as it.
        self.hits += found
            .iter()
            .filter(|row| truth.last().is_some_and(|last| Found { tid: last.tid, ..**row } <= *last))
            .count();
        self.wanted += truth.len();
        self.times.push([time, exact_time]);
    }
}
