//! Compares many queries with a few hundred rows, by a matrix product of their codes.

use crate::Result;
use crate::query::{Blur, Caution, Query};
use crate::rows::{Rows, SCORED_TOGETHER, score_each};
use crate::shortlist::{Entry, Shortlists};
use vector_ann_kernels::panel::Panel;
use vector_ann_kernels::select::{GROUP, ceiling, first_within};
use vector_ann_kernels::{LANES, prefetch_span, set_bits};

/// So many offers wait for memory side by side.
const OFFERS_TOGETHER: usize = 256;

pub struct Targets<'a> {
    rows: &'a Rows,
    panel: Panel,
    worst: Blur,
}

impl<'a> Targets<'a> {
    /// How many rows of this width keep a piece of work short and in the cache.
    pub fn capacity(width: usize) -> usize {
        ((1 << 18) / width).next_multiple_of(64).min(1024)
    }

    pub fn new(rows: &'a Rows, is_product: bool) -> Targets<'a> {
        let panel = rows.panel_for(is_product);
        Targets { rows, panel, worst: rows.iter().map(Blur::of).fold(Blur::default(), Blur::max) }
    }

    /// The most that the product can give for a row that may score within `limit`.
    #[inline]
    fn widen(&self, query: &Query, limit: f32, caution: Caution) -> f32 {
        match limit {
            f32::NEG_INFINITY => limit,
            _ => query.gauge.bounds(limit, self.worst, caution).1 - query.gauge.own_term(),
        }
    }

    #[inline]
    fn entry(&self, query: &Query, row: usize, product: f32, caution: Caution) -> Entry {
        let (row, score) = (self.rows.get(row), product + query.gauge.own_term());
        let (least, most) = query.gauge.bounds(score, Blur::of(row), caution);
        Entry { tid: row.tid, list: 0, least, score, most }
    }

    /// Calls `hit` for each of the `chosen` queries and each row that may score within that query's limit.
    /// It gets the query's number and the row's, and returns the query's new limit.
    pub fn compare(
        &self,
        queries: &[Query],
        chosen: &[u32],
        caution: Caution,
        limit: impl Fn(usize) -> f32,
        mut hit: impl FnMut(usize, usize, Entry) -> Result<f32>,
    ) -> Result<()> {
        let probe = |at: usize| queries[at].probe(self.widen(&queries[at], limit(at), caution));
        let mut probes: Vec<_> = chosen.iter().map(|at| probe(*at as usize)).collect();
        let mut outcome = Ok(());
        self.panel.scan(&mut probes, &mut |probe, row, product| {
            let at = chosen[probe] as usize;
            hit(at, row, self.entry(&queries[at], row, product, caution))
                .map(|limit| self.widen(&queries[at], limit, caution))
                .unwrap_or_else(|error| {
                    outcome = Err(error);
                    f32::NAN
                })
        });
        outcome
    }

    /// Shows `visit` the rows that may be among a query's nearest `depth`, given its `products` with them all.
    #[inline]
    fn nearest(
        &self,
        query: &Query,
        products: &[[f32; GROUP]],
        (depth, limit): (usize, f32),
        caution: Caution,
        mut visit: impl FnMut(Entry) -> Result<()>,
    ) -> Result<()> {
        let reach = self.widen(query, limit, caution);
        let Some(ceiling) = ceiling(products, depth, reach) else { return Ok(()) };
        let most = query.gauge.bounds(ceiling + query.gauge.own_term(), self.worst, caution).1;
        let (reach, mut group) = (reach.min(self.widen(query, most, caution)), 0);
        while let Some((skipped, within)) = first_within(&products[group..], reach) {
            group += skipped;
            for place in set_bits(within) {
                visit(self.entry(query, group * GROUP + place, products[group][place], caution))?;
            }
            group += 1;
        }
        Ok(())
    }
}

/// Offers `rows`, as those of `list`, to the shortlists of the `chosen` queries.
///
/// Taken one by one, many rows of a near list would each push out the last, so a query first gets a ceiling from
/// all its scores. The lists that came between have pushed the queries out of the cache, so they are asked for early.
pub fn offer(
    (list, rows): (u32, &Rows),
    queries: &[Query],
    chosen: &[u32],
    caution: Caution,
    shortlists: &Shortlists,
) -> Result<()> {
    let Some(is_product) = queries.first().map(|query| query.gauge.is_product()) else { return Ok(()) };
    let early = || chosen.iter().take(OFFERS_TOGETHER).map(|at| &queries[*at as usize]);
    early().for_each(|query| prefetch_span(std::ptr::from_ref(query).cast(), size_of::<Query>()));
    let targets = Targets::new(rows, is_product);
    if shortlists.depth() > LANES {
        let offer = |at, _, entry| shortlists.offer(at, Entry { list, ..entry });
        return targets.compare(queries, chosen, caution, |at| shortlists.limit(at), offer);
    }
    early().take(SCORED_TOGETHER).for_each(|query| query.prefetch_code());
    let limits: Vec<f32> = chosen.iter().map(|at| shortlists.limit(*at as usize)).collect();
    let (mut offers, mut outcome) = (Vec::with_capacity(OFFERS_TOGETHER), Ok(()));
    let probes = chosen.iter().map(|at| queries[*at as usize].probe(f32::NAN));
    score_each(&targets.panel, probes, &mut Vec::new(), |probe, products| {
        chosen.get(probe + SCORED_TOGETHER).into_iter().for_each(|at| queries[*at as usize].prefetch_code());
        let (at, cut) = (chosen[probe] as usize, (shortlists.depth(), limits[probe]));
        let add = |entry| {
            shortlists.foresee(at);
            offers.push((at, Entry { list, ..entry }));
            if offers.len() < OFFERS_TOGETHER { Ok(()) } else { shortlists.offer_all(&mut offers) }
        };
        if outcome.is_ok() {
            outcome = targets.nearest(&queries[at], products.as_chunks().0, cut, caution, add);
        }
    });
    outcome.and_then(|()| shortlists.offer_all(&mut offers))
}
