//! Which queries take which lists.

use crate::Result;
use crate::error::filled;
use crate::ivfpq::route::Router;
use crate::job::Job;
use crate::query::Query;
use crate::spool::ranges;
use std::ops::Range;
use vector_ann_kernels::set_bits;

/// Queries are handled in groups of one word of bits.
const GROUP: usize = 32;

/// How far queries go along their routes: up to a toll, and on until the lists hold enough rows.
#[derive(Clone, Copy)]
pub struct Reach {
    pub toll: f32,
    pub rows: f64,
}

impl Reach {
    pub const ALL: Reach = Reach { toll: f32::INFINITY, rows: 0.0 };
}

/// For each group of queries, nothing or a word for each list, with a bit for each query that takes it.
pub struct Choices(Vec<Vec<u32>>);

impl Choices {
    pub fn none(queries: usize) -> Choices {
        Choices(vec![Vec::new(); queries.div_ceil(GROUP)])
    }

    /// `choose` is given a group of the queries, and a function to call with each query and list that it takes.
    pub fn of(
        queries: usize,
        lists: usize,
        job: &Job,
        choose: impl Fn(Range<usize>, &mut dyn FnMut(usize, usize)) + Sync,
    ) -> Result<Choices> {
        let group = |members| {
            let mut takers = filled(0u32, lists)?;
            choose(members, &mut |query, list| takers[list] |= 1 << (query % GROUP));
            Ok(takers)
        };
        job.map(ranges(queries, GROUP), group).map(Choices)
    }

    /// Adds the lists within `reach` of the `chosen` queries, which are in order, and returns those that
    /// are new. `sizes` are the rows that count in each list.
    pub fn extend(
        &mut self,
        router: &Router,
        queries: &[Query],
        chosen: &[u32],
        sizes: &[u32],
        reach: Reach,
        job: &Job,
    ) -> Result<Choices> {
        let extend = |(group, taken): (usize, &mut Vec<u32>)| {
            let [start, end] = [group, group + 1]
                .map(|group| chosen.partition_point(|query| (*query as usize) < group * GROUP));
            if start == end {
                return Ok(Vec::new());
            }
            let members = &chosen[start..end];
            let everyone = members.iter().map(|query| 1 << (*query as usize % GROUP)).sum();
            let mut fresh = vec![if reach.toll == f32::INFINITY { everyone } else { 0u32 }; sizes.len()];
            if reach.toll < f32::INFINITY {
                router.for_each(queries, members, |query, mut route| {
                    let mut rows = 0.0;
                    while let Some(stop) = route
                        .next(|list| sizes[list])
                        .filter(|stop| stop.toll <= reach.toll || rows < reach.rows)
                    {
                        fresh[stop.list] |= 1 << (query % GROUP);
                        rows += sizes[stop.list] as f64;
                    }
                });
            }
            taken.resize(sizes.len(), 0);
            for (fresh, taken) in fresh.iter_mut().zip(taken) {
                (*fresh, *taken) = (*fresh & !*taken, *fresh | *taken);
            }
            Ok(fresh)
        };
        job.map(self.0.iter_mut().enumerate(), extend).map(Choices)
    }

    /// How many queries take each of `lists` lists.
    pub fn takers(&self, lists: usize) -> Vec<u32> {
        let mut takers = vec![0; lists];
        for group in &self.0 {
            takers.iter_mut().zip(group).for_each(|(takers, bits)| *takers += bits.count_ones());
        }
        takers
    }

    /// Appends to `queries` those that take `list`.
    pub fn queries_of(&self, list: usize, queries: &mut Vec<u32>) {
        for (group, lists) in self.0.iter().enumerate() {
            queries.extend(
                set_bits(lists.get(list).copied().unwrap_or(0)).map(|query| (group * GROUP + query) as u32),
            );
        }
    }

    /// The sum of `counts` over each query's lists.
    pub fn held(&self, counts: impl Fn(usize) -> u32) -> Vec<u32> {
        let mut held = vec![0u32; self.0.len() * GROUP];
        for (held, lists) in held.chunks_mut(GROUP).zip(&self.0) {
            for (list, takers) in lists.iter().enumerate().filter(|(_, takers)| **takers != 0) {
                set_bits(*takers).for_each(|query| held[query] = held[query].saturating_add(counts(list)));
            }
        }
        held
    }
}
