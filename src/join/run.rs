//! Runs the two SELECTs, and hands their rows to the join a batch at a time.

use super::arguments::Arguments;
use super::exclude::{exclude, with_spare_rows};
use super::keys::{Equality, Keys};
use super::partitions::{Partitions, with_share_of_time};
use super::running::Running;
use super::select::Select;
use super::stored::Stored;
use super::targets::Targets;
use crate::index::{IndexRelation, OrRaise, run_on};
use crate::nodes::Changed;
use crate::storage::{Work, with_job};
use pgrx::pg_sys::{self, Datum};
use std::time::Instant;
use vector_ann_search::index::Found;
use vector_ann_search::join::{Graph, Join, Key, Layout, Queries, Report, Settings, Source};

/// Takes a query's key, a target's key, their distance and the target's rank.
pub type Emit<'a> = &'a mut dyn FnMut(Option<Datum>, Option<Datum>, f64, i32);

pub struct Outcome {
    pub report: Report,
    /// Those that the join could use.
    pub indexes: Vec<String>,
    pub hides_rows: bool,
}

pub fn run(arguments: &Arguments, emit: Emit) -> Outcome {
    // SAFETY: a transaction may always become read-only, and this one is put back as it was.
    let _read_only = unsafe { Changed::new(&raw mut pg_sys::XactReadOnly, true) };
    let mut query_side = Select::parse(&arguments.queries);
    let mut other_side = arguments.targets.as_ref().map(Select::parse);
    query_side.agree(other_side.as_mut(), arguments.settings.metric);
    let (target_side, is_graph) = (other_side.as_ref().unwrap_or(&query_side), other_side.is_none());
    let layout = query_side.format.layout;
    let equality = arguments.exclude_self.then(|| Equality::new(&query_side, target_side));
    let wanted = arguments.settings;
    let settings = if arguments.exclude_self { with_spare_rows(wanted, wanted.k + 1) } else { wanted };
    with_job(Work::Join, |job| {
        let mut query_rows = Running::start(&query_side, query_side.plan(false));
        let (target_keys, other_keys) = (Keys::new(target_side, job), Keys::new(&query_side, job));
        let query_keys = if is_graph { &target_keys } else { &other_keys };
        let mut targets = Targets::new(target_side, settings.metric, &target_keys);
        let (relation, index) = targets.index().unzip();
        let mut partitions =
            index.is_none().then(|| Partitions::find(target_side, settings.metric)).flatten();
        // A graph reads its rows as both sides. Some other joins may pass over the targets again.
        let must_store = if is_graph {
            !targets.is_repeatable() && partitions.is_none()
        } else {
            (arguments.exclude_self || layout != Layout::Dense) && target_side.is_volatile()
        };
        let stored = must_store.then(|| {
            let mut rows = Running::start(target_side, target_side.plan(false));
            (Stored::new(&mut rows, &target_keys, job), rows.close()).0
        });
        let (relation, index) = relation.zip(index).filter(|_| !must_store).unzip();
        let indexes = relation.into_iter().chain(partitions.iter().flat_map(Partitions::indexes));
        let indexes = indexes.map(IndexRelation::name).collect();

        let mut stored_targets = stored.as_ref();
        let source: &mut dyn Source =
            if let Some(stored) = &mut stored_targets { stored } else { &mut targets };
        let mut own_time = Report::default();
        let graph =
            (is_graph && layout == Layout::Dense).then(|| Graph::find(wanted, source, job, &mut own_time));
        let mut graph = graph.and_then(|graph| graph.or_raise(None));
        let mut join = Join::new(settings, source, index.as_ref(), job);
        // SAFETY: the plan has been started.
        join.expected_queries = unsafe { (*(*(*query_rows.description).plannedstmt).planTree).plan_rows };
        let mut answer = |batch: &Queries, asked: Settings, is_last: bool| match &mut partitions {
            Some(partitions) => {
                let batches = (join.expected_queries - join.report.queries as f64) / batch.len() as f64;
                let asked = with_share_of_time(asked, if is_last { 1.0 } else { batches.max(2.0).recip() });
                partitions.join(batch, asked, &target_keys, job, &mut join.report)
            }
            None if asked.k == settings.k => run_on(relation, || join.run(batch, is_last)),
            None => {
                run_on(relation, || Join::new(asked, join.source(), index.as_ref(), job).run(batch, true))
            }
        };
        let mut place = 0;
        let mut next_query = |batch: &mut Queries| match stored.as_ref().filter(|_| is_graph) {
            Some(stored) => stored.next(&mut place, batch),
            None => {
                query_rows.next_vector(query_keys).inspect(|_| batch.push(query_rows.vector()).or_raise(None))
            }
        };
        let is_self = |query, target| {
            equality.as_ref().is_some_and(|equal| equal.holds((query_keys, query), (&target_keys, target)))
        };

        let (mut batch, mut ahead) = (Queries::new(layout), Queries::new(layout));
        let mut pending = graph.is_none().then(|| next_query(&mut ahead)).flatten();
        loop {
            let (keys, mut answers, asked) = if let Some(graph) = &mut graph {
                let Some((keys, answers)) = graph.next_batch(&mut batch).or_raise(None) else { break };
                (keys, answers, 0)
            } else {
                let Some(first) = pending else { break };
                let (start, mut keys) = (Instant::now(), vec![first]);
                batch.clear();
                batch.push(ahead.get(0)).or_raise(None);
                while !batch.is_full(&settings, job.memory)
                    && let Some(key) = next_query(&mut batch)
                {
                    keys.push(key);
                }
                ahead.clear();
                pending = batch.is_full(&settings, job.memory).then(|| next_query(&mut ahead)).flatten();
                own_time.spent("read queries", start);
                (keys, answer(&batch, settings, pending.is_none()), settings.k)
            };
            if arguments.exclude_self {
                let is_self = |at: usize, target: Key| is_self(keys[at], target);
                exclude(&mut answers, asked, &batch, wanted, job, is_self, |batch, asked| {
                    answer(batch, asked, true)
                });
            }
            let start = Instant::now();
            for (key, answer) in keys.into_iter().zip(answers) {
                job.host.poll();
                query_keys.with_value(key, |query| {
                    for (rank, Found { distance, tid: target }) in (1..).zip(answer) {
                        target_keys.with_value(target, |target| emit(query, target, distance, rank));
                    }
                });
            }
            own_time.spent("return rows", start);
        }
        let mut report = std::mem::take(&mut join.report);
        report.phases.extend(own_time.phases);
        drop(join);
        partitions.into_iter().for_each(Partitions::close);
        targets.close();
        query_rows.close();
        Outcome { report, indexes, hides_rows: target_side.hides_rows() }
    })
}
