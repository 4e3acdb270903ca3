//! Targets that lie in several tables, such as partitions: each is joined through its own index.

use super::indexed::index_on;
use super::keys::Keys;
use super::running::Running;
use super::select::Select;
use super::table::{Choice, NANOS_PER_COST, Rows, TableTargets, table_rows};
use crate::index::{IndexRelation, run_on};
use crate::nodes::{downcast, in_context, items, uncast};
use crate::shards::join::Shards;
use crate::storage::{Heap, Row};
use pgrx::pg_sys::{self, ScanState};
use std::time::Instant;
use vector_ann_search::Tid;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::Found;
use vector_ann_search::job::Job;
use vector_ann_search::join::{Estimate, Join, Key, Queries, Report, Settings};

struct Partition {
    rows: Rows,
    key: *mut pg_sys::ExprState,
    index: Option<IndexRelation>,
    estimate: Estimate,
}

pub struct Partitions<'a> {
    /// The SELECT as sequential scans, which carry each table's filter and row security.
    plan: Running,
    tables: Vec<Partition>,
    /// Those on other servers.
    shards: Option<Shards<'a>>,
}

struct Keyed<'a, 'b>(&'a Keys<'b>, *mut pg_sys::ExprState);

impl Choice for Keyed<'_, '_> {
    fn key(&self, row: Row, _: Tid) -> Option<Key> {
        // SAFETY: the expression is the side's key.
        Some(row.with(self.1, |key| unsafe { self.0.number(key) }))
    }
}

/// The plan's scans, if it does nothing but return their rows.
unsafe fn scans<'a>(node: *mut pg_sys::PlanState) -> Option<Vec<&'a mut ScanState>> {
    // SAFETY: the plan has been started.
    unsafe {
        if let Some(append) = downcast::<pg_sys::AppendState>(node) {
            let children = (0..append.as_nplans as usize).map(|at| scans(*append.appendplans.add(at)));
            return Some(children.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect());
        }
        if let Some(foreign) = downcast::<pg_sys::ForeignScanState>(node) {
            return (!foreign.ss.ss_currentRelation.is_null()).then(|| vec![&mut foreign.ss]);
        }
        let scan = &mut downcast::<pg_sys::SeqScanState>(node)?.ss;
        Heap::is_standard(scan.ss_currentRelation).then(|| vec![scan])
    }
}

/// Brings a deadline forward, to leave time for the joins that follow.
pub fn with_share_of_time(settings: Settings, share: f64) -> Settings {
    let now = Instant::now();
    let sooner = |deadline: Instant| now + deadline.saturating_duration_since(now).mul_f64(share.min(1.0));
    Settings { deadline: settings.deadline.map(sooner), ..settings }
}

impl<'a> Partitions<'a> {
    /// `None` unless the SELECT only filters its tables, and one of them has an index to use or is a shard.
    pub fn find(side: &'a Select<'a>, metric: Metric) -> Option<Partitions<'a>> {
        if side.is_volatile() || !side.suits_index() {
            return None;
        }
        let plan = Running::start(side, side.plan(true));
        // SAFETY: the plan has been started, and each scan's first two columns are the key and the vector.
        let (tables, shards) = unsafe {
            let executor = (*plan.description).estate;
            let _context = in_context((*executor).es_query_cxt);
            let partition = |scan: &mut ScanState| {
                let (node, table) = (&*scan.ps.plan.cast::<pg_sys::Scan>(), scan.ss_currentRelation);
                let columns: Vec<_> = items::<pg_sys::TargetEntry>(node.plan.targetlist).collect();
                let column = uncast((*columns[1]).expr.cast());
                let index = index_on(table, node.scanrelid as i32, column, node.plan.qual, metric);
                let estimate = Estimate {
                    rows: node.plan.plan_rows,
                    table_rows: table_rows(table),
                    scan_nanos: node.plan.total_cost * NANOS_PER_COST,
                    is_toasted: crate::planner::is_toasted(side.format.kind, column),
                    can_test: true,
                    is_whole_table: node.plan.qual.is_null(),
                };
                index.inspect(|index| index.note_scan((*executor).es_snapshot));
                let key = pg_sys::ExecInitExpr((*columns[0]).expr, &mut scan.ps);
                Partition { rows: Rows::new(scan, column, side.format), key, index, estimate }
            };
            let all = scans((*plan.description).planstate).into_iter().flatten();
            let (local, foreign): (Vec<_>, Vec<_>) =
                all.partition(|scan| scan.ps.type_ == pg_sys::NodeTag::T_SeqScanState);
            let shards = Shards::find(side, &foreign);
            let is_whole = foreign.is_empty() || shards.is_some();
            (local.into_iter().filter(|_| is_whole).map(partition).collect(), shards)
        };
        let found = Partitions { plan, tables, shards };
        if found.indexes().next().is_none() && found.shards.is_none() {
            found.close();
            return None;
        }
        Some(found)
    }

    pub fn indexes(&self) -> impl Iterator<Item = IndexRelation> {
        self.tables.iter().filter_map(|table| table.index)
    }

    pub fn join(
        &mut self,
        queries: &Queries,
        settings: Settings,
        keys: &Keys,
        job: &Job,
        report: &mut Report,
    ) -> Vec<Vec<Found>> {
        let mut local =
            |report: &mut Report| Self::join_local(&mut self.tables, queries, settings, keys, job, report);
        match &self.shards {
            Some(shards) => shards.join(queries, settings, keys, report, local),
            None => local(report),
        }
    }

    /// Keeps nothing for the next batch, so that memory does not grow with the number of tables.
    fn join_local(
        tables: &mut [Partition],
        queries: &Queries,
        settings: Settings,
        keys: &Keys,
        job: &Job,
        report: &mut Report,
    ) -> Vec<Vec<Found>> {
        let mut answers = vec![Vec::new(); queries.len()];
        let (queries_before, mut targets) = (report.queries, Some(0));
        let mut rows_left: f64 = tables.iter().map(|table| table.estimate.rows).sum();
        for Partition { rows, key, index, estimate } in tables {
            let settings = with_share_of_time(settings, estimate.rows / rows_left.max(1.0));
            rows_left -= estimate.rows;
            let mut source = TableTargets { rows, choice: Keyed(keys, *key), estimate: *estimate };
            let opened = index.map(IndexRelation::open);
            let mut join = Join::new(settings, &mut source, opened.as_ref(), job);
            join.report = Report { targets: 0, ..std::mem::take(report) };
            for (answer, more) in answers.iter_mut().zip(run_on(*index, || join.run(queries, true))) {
                answer.extend(more);
                answer.sort();
                answer.truncate(settings.k);
            }
            *report = join.report;
            targets = targets.filter(|_| report.targets > 0).map(|sum| sum + report.targets);
        }
        (report.queries, report.targets) = (queries_before + queries.len(), targets.unwrap_or(0));
        answers
    }

    pub fn close(self) {
        for Partition { mut rows, index, .. } in self.tables {
            // SAFETY: they are not used again. The locks last until the transaction ends.
            unsafe {
                rows.close();
                index.inspect(|index| pg_sys::index_close(index.relation, pg_sys::NoLock as i32));
            }
        }
        self.plan.close();
    }
}
