//! Answers batches of queries from the targets, whether they lie in one table or in several.

use super::keys::Keys;
use super::partitions::{Partitions, with_share_of_time};
use super::select::Select;
use crate::index::{IndexRelation, run_on};
use vector_ann_search::index::{Found, Index};
use vector_ann_search::job::Job;
use vector_ann_search::join::{Join, Queries, Report, Settings, Source};

/// How the targets can be got at, other than by reading them all.
pub struct Access<'a> {
    pub index: Option<&'a (IndexRelation, Index)>,
    pub partitions: Option<Partitions<'a>>,
}

impl<'a> Access<'a> {
    /// `index` is that of the side's one table.
    pub fn find(
        side: &'a Select,
        index: Option<&'a (IndexRelation, Index)>,
        settings: &Settings,
    ) -> Access<'a> {
        Access {
            index,
            partitions: index.is_none().then(|| Partitions::find(side, settings.metric)).flatten(),
        }
    }

    pub fn indexes(&self) -> impl Iterator<Item = IndexRelation> {
        let own = self.index.map(|(relation, _)| *relation);
        own.into_iter().chain(self.partitions.iter().flat_map(Partitions::indexes))
    }
}

pub struct Joiner<'a, 'k> {
    join: Join<'a>,
    access: Access<'a>,
    /// The `k` that `join` was made for.
    k: usize,
    keys: &'a Keys<'k>,
    job: &'a Job<'a>,
}

impl<'a, 'k> Joiner<'a, 'k> {
    /// `keys` are the targets'.
    pub fn new(
        settings: Settings,
        expected_queries: f64,
        source: &'a mut dyn Source,
        access: Access<'a>,
        keys: &'a Keys<'k>,
        job: &'a Job<'a>,
    ) -> Joiner<'a, 'k> {
        let mut join = Join::new(settings, source, access.index.map(|(_, index)| index), job);
        join.expected_queries = expected_queries;
        Joiner { join, access, k: settings.k, keys, job }
    }

    /// `asked` are the settings that it was made with, or those with more rows.
    pub fn answer(&mut self, batch: &Queries, asked: Settings, is_last: bool) -> Vec<Vec<Found>> {
        let Joiner { join, access, k, keys, job } = self;
        let (relation, index) = access.index.map(|(relation, index)| (*relation, index)).unzip();
        match &mut access.partitions {
            Some(partitions) => {
                let batches = (join.expected_queries - join.report.queries as f64) / batch.len() as f64;
                let asked = with_share_of_time(asked, if is_last { 1.0 } else { batches.max(2.0).recip() });
                partitions.join(batch, asked, keys, job, &mut join.report)
            }
            None if asked.k == *k => run_on(relation, || join.run(batch, is_last)),
            None => run_on(relation, || Join::new(asked, join.source(), index, job).run(batch, true)),
        }
    }

    pub fn close(self) -> Report {
        self.access.partitions.into_iter().for_each(Partitions::close);
        self.join.report
    }
}
