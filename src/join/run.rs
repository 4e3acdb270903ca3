//! Runs the two SELECTs, and hands their rows to the join a batch at a time.

use super::arguments::Arguments;
use super::batches::Batches;
use super::exclude::{Depth, exclude, with_spare_rows};
use super::joiner::{Access, Joiner};
use super::keys::{Equality, Keys};
use super::running::Running;
use super::select::Select;
use super::stored::Stored;
use super::targets::Targets;
use crate::error::keeping_errors_whole;
use crate::index::OrRaise;
use crate::nodes::Changed;
use crate::storage::{Work, with_job};
use pgrx::pg_sys::{self, Datum};
use std::ffi::CString;
use std::time::Instant;
use vector_ann_search::index::Found;
use vector_ann_search::job::Job;
use vector_ann_search::join::{Graph, Key, Layout, Queries, Report, Settings, Source};

/// Takes a query's key, a target's key, their distance and the target's rank.
pub type Emit<'a> = &'a mut dyn FnMut(Option<Datum>, Option<Datum>, f64, i32);

pub struct Outcome {
    pub report: Report,
    /// Those that the join could use.
    pub indexes: Vec<CString>,
    pub hides_rows: bool,
}

pub fn run(arguments: &Arguments, emit: Emit) -> Outcome {
    // SAFETY: a transaction may always become read-only, and this one is put back as it was.
    let _read_only = unsafe { Changed::new(&raw mut pg_sys::XactReadOnly, true) };
    keeping_errors_whole(|| {
        let mut queries = Select::parse(&arguments.queries);
        let mut other = arguments.targets.as_ref().map(Select::parse);
        queries.agree(other.as_mut(), arguments.settings.metric);
        let (targets, is_graph) = (other.as_ref().unwrap_or(&queries), other.is_none());
        let equality = arguments.exclude_self.then(|| Equality::new(&queries, targets));
        with_job(Work::Join, |job| {
            let (target_keys, other_keys) = (&Keys::new(targets, job), &Keys::new(&queries, job));
            let query_keys = if is_graph { target_keys } else { other_keys };
            let (queries, wanted) = (&queries, arguments.settings);
            Task { queries, targets, query_keys, target_keys, is_graph, equality, wanted, job }.run(emit)
        })
    })
}

struct Task<'a> {
    queries: &'a Select<'a>,
    targets: &'a Select<'a>,
    query_keys: &'a Keys<'a>,
    target_keys: &'a Keys<'a>,
    /// The two sides are one.
    is_graph: bool,
    /// Given if a query's own key is to be left out.
    equality: Option<Equality>,
    wanted: Settings,
    job: &'a Job<'a>,
}

impl<'a> Task<'a> {
    fn run(&self, emit: Emit) -> Outcome {
        let (Task { is_graph, wanted, job, .. }, layout) = (self, self.queries.format.layout);
        let settings = if self.equality.is_some() { with_spare_rows(*wanted, wanted.k + 1) } else { *wanted };
        let mut query_rows = Running::start(self.queries, self.queries.plan(false));
        let mut targets = Targets::new(self.targets, settings.metric, self.target_keys);
        let index = targets.index();
        let mut access = Access::find(self.targets, index.as_ref(), &settings);
        let stored = self.must_store(&targets, &access).then(|| self.store());
        access.index.take_if(|_| stored.is_some());
        let indexes = access.indexes().map(|index| index.name_as_stored()).collect();

        let (mut stored_targets, mut own_time) = (stored.as_ref(), Report::default());
        let source: &mut dyn Source =
            if let Some(stored) = &mut stored_targets { stored } else { &mut targets };
        let find_graph = || Graph::find(*wanted, source, job, &mut own_time).or_raise(None);
        let graph =
            (*is_graph && layout == Layout::Dense).then(|| self.targets.reading(find_graph)).flatten();
        let mut joiner =
            Joiner::new(settings, query_rows.expected_rows(), source, access, self.target_keys, job);

        let mut batch = Queries::new(layout);
        if let Some(mut graph) = graph {
            while let Some((keys, mut answers)) = graph.next_batch(&mut batch).or_raise(None) {
                self.leave_out_own_keys(&keys, &batch, &mut answers, Depth::Unknown, &mut joiner);
                own_time.timed("return rows", || self.emit(keys, answers, emit));
            }
        } else {
            let mut place = 0;
            let mut batches = Batches::new(layout, |batch| match stored.as_ref().filter(|_| *is_graph) {
                Some(stored) => stored.next(&mut place, batch),
                None => query_rows
                    .next_vector(self.query_keys)
                    .inspect(|_| batch.push(query_rows.vector()).or_raise(None)),
            });
            while !batches.is_exhausted() {
                let (start, is_full) =
                    (Instant::now(), |batch: &Queries| batch.is_full(&settings, job.memory));
                let Some(keys) = self.queries.reading(|| batches.next(&mut batch, is_full)) else { break };
                own_time.spent("read queries", start);
                let mut answers =
                    self.targets.reading(|| joiner.answer(&batch, settings, batches.is_exhausted()));
                self.leave_out_own_keys(&keys, &batch, &mut answers, Depth::Asked(settings.k), &mut joiner);
                own_time.timed("return rows", || self.emit(keys, answers, emit));
            }
        }
        let mut report = joiner.close();
        report.phases.extend(own_time.phases);
        targets.close();
        query_rows.close();
        Outcome { report, indexes, hides_rows: self.targets.hides_rows() }
    }

    /// Whether the targets may be read more than once, and could be other rows the next time.
    fn must_store(&self, targets: &Targets, access: &Access) -> bool {
        if self.is_graph {
            return !targets.is_repeatable() && access.partitions.is_none();
        }
        (self.equality.is_some() || self.queries.format.layout != Layout::Dense) && self.targets.is_volatile()
    }

    fn store(&self) -> Stored<'a> {
        let mut rows = Running::start(self.targets, self.targets.plan(false));
        let stored = self.targets.reading(|| Stored::new(&mut rows, self.target_keys, self.job));
        rows.close();
        stored
    }

    fn leave_out_own_keys(
        &self,
        keys: &[Key],
        batch: &Queries,
        answers: &mut [Vec<Found>],
        depth: Depth,
        joiner: &mut Joiner,
    ) {
        let Some(equality) = &self.equality else { return };
        let is_self =
            |at: usize, target| equality.holds((self.query_keys, keys[at]), (self.target_keys, target));
        let ask = |batch: &Queries, asked| self.targets.reading(|| joiner.answer(batch, asked, true));
        exclude(answers, depth, batch, self.wanted, self.job, is_self, ask);
    }

    fn emit(&self, keys: Vec<Key>, answers: Vec<Vec<Found>>, emit: Emit) {
        for (key, answer) in keys.into_iter().zip(answers) {
            self.job.host.poll();
            self.query_keys.with_value(key, |query| {
                for (rank, Found { distance, tid: target }) in (1..).zip(answer) {
                    self.target_keys.with_value(target, |target| emit(query, target, distance, rank));
                }
            });
        }
    }
}
