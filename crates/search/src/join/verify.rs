//! Reads candidates from the table, once each and in its order, for their exact distances.

use super::cost::Costs;
use super::{Answers, Key, Queries, Report, Settings, Table, direct, single};
use crate::index::Index;
use crate::job::Job;
use crate::{Result, Tid, TidSet};

/// Targets whose rows and keys are known.
pub struct Selection {
    pub rows: TidSet,
    /// In the order of the rows. A join may make several targets of one row: those past its first.
    keys: Vec<Key>,
    more_keys: Vec<[Tid; 2]>,
}

impl Selection {
    pub fn new(pairs: impl ExactSizeIterator<Item = [Tid; 2]>) -> Result<Selection> {
        let mut sorted = Vec::new();
        sorted.try_reserve_exact(pairs.len())?;
        sorted.extend(pairs);
        sorted.sort_unstable();
        let mut more_keys = Vec::new();
        sorted.dedup_by(|pair, first| (pair[0] == first[0]).then(|| more_keys.push(*pair)).is_some());
        let (rows, keys) = sorted.into_iter().map(|[tid, key]| (tid, key)).unzip();
        Ok(Selection { rows: TidSet::new(rows)?, keys, more_keys })
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    fn keys(&self, tid: Tid) -> impl Iterator<Item = Key> {
        let more = &self.more_keys[self.more_keys.partition_point(|pair| pair[0] < tid)..];
        let more = more.iter().take_while(move |pair| pair[0] == tid).map(|pair| pair[1]);
        self.rows.position(tid).map(|at| self.keys[at]).into_iter().chain(more)
    }
}

/// The target side as seen through an index. Without a selection, the table tests each candidate.
pub struct Side<'a> {
    pub index: &'a Index,
    pub table: &'a mut dyn Table,
    pub selection: Option<&'a Selection>,
}

impl Side<'_> {
    pub fn may_be_target(&self, tid: Tid) -> bool {
        self.selection.is_none_or(|selection| selection.rows.position(tid).is_some())
    }

    /// Shows `visit` each target among the rows `tids`, with its position in them.
    pub fn fetch(
        &mut self,
        tids: &[Tid],
        mut visit: impl FnMut(usize, Key, &[f32]) -> Result<()>,
    ) -> Result<()> {
        match self.selection {
            None => self.table.fetch(tids, true, &mut visit),
            Some(selection) => self.table.fetch(tids, false, &mut |at, _, vector| {
                selection.keys(tids[at]).try_for_each(|key| visit(at, key, vector))
            }),
        }
    }

    /// Shows `visit` each pair of `candidates` whose row is a target. It tells `foresee` a row ahead.
    pub fn verify<T: Copy>(
        &mut self,
        mut candidates: Vec<(Tid, T)>,
        foresee: impl Fn(T),
        mut visit: impl FnMut(T, Key, &[f32]) -> Result<()>,
    ) -> Result<()> {
        candidates.sort_unstable_by_key(|candidate| candidate.0);
        let mut rows = candidates.chunk_by(|a, b| a.0 == b.0).peekable();
        while rows.peek().is_some() {
            let some: Vec<_> = rows.by_ref().take(4096).collect();
            let tids: Vec<Tid> = some.iter().map(|pairs| pairs[0].0).collect();
            self.fetch(&tids, |at, key, vector| {
                some.get(at + 1).into_iter().flat_map(|next| *next).for_each(|pair| foresee(pair.1));
                some[at].iter().try_for_each(|pair| visit(pair.1, key, vector))
            })?;
        }
        Ok(())
    }

    /// Answers what is left of the queries for a selection: one by one while that is cheap, else all at once.
    #[expect(clippy::too_many_arguments, reason = "it passes them on")]
    pub fn finish(
        &mut self,
        queries: &Queries,
        mut todo: Vec<u32>,
        settings: &Settings,
        costs: &Costs,
        answers: &mut Answers,
        job: &Job,
        report: &mut Report,
    ) -> Result<()> {
        let rows = self.selection.map_or(&[][..], |selection| selection.rows.members());
        let costs = costs.for_queries(todo.len());
        let fetching = costs.fetching(rows.len() as f64);
        if costs.single(rows.len() as f64) < fetching {
            todo = single::join(self, queries, todo, settings, costs.tests_worth(fetching), answers, report)?;
        }
        if todo.is_empty() {
            return Ok(());
        }
        let read = |visit: super::Visit| {
            self.fetch(rows, |_, key, vector| queries.check(vector).and_then(|()| visit(key, vector)))
        };
        direct::join(read, queries, &todo, settings, answers, job, report)
    }
}
