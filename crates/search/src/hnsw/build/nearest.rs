//! Finds each row's nearest among the rows of its nearest lists.

use super::Layer;
use super::gather::Task;
use crate::Result;
use crate::clusters::batch::{Batch, Seekers};
use crate::clusters::centres::Router;
use crate::clusters::lists::Lists;
use crate::clusters::sketch;
use crate::hnsw::node::Link;
use crate::kmeans::{group_range, sort_by_group};
use crate::rows::Row;
use crate::space::Space;
use crate::spool::ranges;
use std::ops::Range;

/// Some adjacent rows, which one thread looks after.
pub struct Party<'a> {
    first: usize,
    /// Lists, each with the rows that want it.
    wishes: Vec<(usize, Vec<u32>)>,
    seekers: Seekers<'a>,
}

impl Layer<'_> {
    fn probes(&self) -> usize {
        self.candidates * 7 / 16
    }

    /// How many rows [`Layer::nearest`] may take at a time.
    pub fn chunk_rows(&self) -> usize {
        let row_bytes =
            self.lists.rows.stride() + Seekers::bytes_per_row(self.candidates + 1) + 6 * self.probes();
        (self.memory / 6 / row_bytes).min(1 << 17)
    }

    /// The candidates of the rows in `chunk`, whose records are given.
    pub fn nearest<'a>(
        &self,
        chunk: Range<usize>,
        records: &'a [u8],
        router: &Router,
    ) -> Result<Vec<Party<'a>>> {
        let (job, lists, space) = (self.job, &self.lists, self.graph.layout.space);
        let (stride, probes, candidates, ruler) =
            (lists.rows.stride(), self.probes(), self.candidates, &self.ruler);
        // The more rows in a party, the more of them want each list while it is in the cache.
        let step = match self.graph.layout.is_coded() {
            true => (chunk.len() / (4 * job.threads())).clamp(256, 4096).min((1 << 22) / stride),
            false => ((1 << 19) / stride).clamp(24, 256),
        };
        let parts = ranges(chunk.len(), step).map(|rows| {
            let records = &records[rows.start * stride..rows.end * stride];
            let rows = chunk.start + rows.start..chunk.start + rows.end;
            (rows.start, records, homes(lists, rows))
        });
        let mut parties = job.map(parts, |(first, records, homes)| {
            // One more, since a row finds itself.
            let seekers = Seekers::new(records.chunks_exact(stride).map(Row::parse), candidates + 1);
            Ok(Party { first, wishes: wishes(&seekers.rows, &homes, router, probes)?, seekers })
        })?;

        let mut wanted: Vec<usize> =
            parties.iter().flat_map(|party| party.wishes.iter().map(|wish| wish.0)).collect();
        // The chunk's own lists first: the limits that they set keep most later rows out.
        let own = lists.list_of(chunk.start)..=lists.list_of(chunk.end - 1);
        wanted.sort_unstable_by_key(|list| (!own.contains(list), *list));
        wanted.dedup();
        let mut wanted = wanted.into_iter().peekable();
        while wanted.peek().is_some() {
            let (mut loaded, mut bytes) = (Vec::new(), 0);
            while let Some(list) = wanted.next_if(|_| bytes <= self.memory / 8) {
                let rows = lists.range(list);
                bytes += rows.len().next_multiple_of(16) * stride;
                loaded.push((list, rows.start, lists.rows.read(rows)?));
            }
            let mut batches = job.map(loaded, |(list, first, records)| {
                Ok((
                    list,
                    first,
                    Batch::new(space, stride, records.chunks_exact(stride), |row| ruler.favour(row)),
                ))
            })?;
            batches.sort_unstable_by_key(|batch| batch.0);
            job.map(&mut parties, |party| {
                for (list, chosen) in &party.wishes {
                    if let Ok(at) = batches.binary_search_by_key(list, |batch| batch.0) {
                        party.seekers.meet(&batches[at].2, batches[at].1, chosen);
                    }
                }
                Ok(())
            })?;
        }
        Ok(parties)
    }
}

/// The lists that some adjacent rows are in, each with the positions of its own among them.
fn homes(lists: &Lists, rows: Range<usize>) -> Vec<(usize, Range<usize>)> {
    let position = |row: usize| row.clamp(rows.start, rows.end) - rows.start;
    let home = |list| (list, position(lists.range(list).start)..position(lists.range(list).end));
    (lists.list_of(rows.start)..=lists.list_of(rows.end - 1)).map(home).collect()
}

/// The rows' own lists, and then those that they visit, the most wanted first.
fn wishes(
    rows: &[Row],
    homes: &[(usize, Range<usize>)],
    router: &Router,
    probes: usize,
) -> Result<Vec<(usize, Vec<u32>)>> {
    let (mut lists, mut visitors) = (Vec::new(), Vec::new());
    let guides = homes.iter().map(|home| router.centres.get(home.0));
    for ((home, own), near) in homes.iter().zip(router.near(guides)) {
        router.route(near.as_deref(), rows[own.clone()].iter().copied(), probes, |at, list| {
            if list as usize != *home {
                lists.push(list);
                visitors.push((own.start + at) as u32);
            }
        });
    }
    let (order, ends) = sort_by_group(&lists, router.centres.len())?;
    let visits = (0..ends.len())
        .map(|list| (list, &order[group_range(&ends, list)]))
        .filter(|visits| !visits.1.is_empty());
    let mut wishes: Vec<(usize, Vec<u32>)> =
        homes.iter().map(|(home, own)| (*home, (own.start as u32..own.end as u32).collect())).collect();
    wishes.extend(
        visits.map(|(list, visits)| (list, visits.iter().map(|at| visitors[*at as usize]).collect())),
    );
    wishes[homes.len()..].sort_by_key(|wish| std::cmp::Reverse(wish.1.len()));
    Ok(wishes)
}

impl Party<'_> {
    /// The rows' candidates, nearest first, in tasks of `step` rows.
    pub fn into_tasks(self, space: Space, step: usize) -> Vec<Task> {
        let Seekers { rows, mut nearest, .. } = self.seekers;
        let mut links = |at: usize| {
            let own = match space {
                Space::Rotated => sketch::of(rows[at], sketch::width(rows[at].code.len())).norm_squared,
                _ => 0.0,
            };
            let mut links: Vec<Link> = nearest
                .sorted(at)
                .map(|(target, score)| Link::of_length(target, (score + own).max(0.0)))
                .collect();
            links.retain(|link| link.target as usize != self.first + at);
            links
        };
        ranges(rows.len(), step)
            .map(|rows| Task { first: self.first + rows.start, links: rows.map(&mut links).collect() })
            .collect()
    }
}
