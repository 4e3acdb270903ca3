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

    /// Shows `visit` the rows that may be among the nearest `depth` of each of the `chosen` queries, and within its limit.
    ///
    /// Taken one by one, many near rows would each push out the last, so a query first gets a ceiling from all its scores.
    #[inline]
    pub fn nearest(
        &self,
        queries: &[Query],
        chosen: &[u32],
        (depth, caution): (usize, Caution),
        limit: impl Fn(usize) -> f32,
        mut visit: impl FnMut(usize, Entry) -> Result<()>,
    ) -> Result<()> {
        let query = |at: &u32| &queries[*at as usize];
        chosen.iter().take(SCORED_TOGETHER).for_each(|at| query(at).prefetch_code());
        let limits: Vec<f32> = chosen.iter().map(|at| limit(*at as usize)).collect();
        let (mut near, mut outcome) = (Vec::new(), Ok(()));
        let probes = chosen.iter().map(|at| query(at).probe(f32::NAN));
        score_each(&self.panel, probes, &mut Vec::new(), |probe, products| {
            chosen.get(probe + SCORED_TOGETHER).into_iter().for_each(|at| query(at).prefetch_code());
            let (at, query) = (chosen[probe] as usize, query(&chosen[probe]));
            let (groups, reach) = (products.as_chunks().0, self.widen(query, limits[probe], caution));
            let ceiling = if depth <= LANES {
                ceiling(groups, depth, reach)
            } else {
                near.clear();
                near.extend(within(groups, reach).map(|row| products[row]));
                Some(if near.len() > depth {
                    *near.select_nth_unstable_by(depth - 1, f32::total_cmp).1
                } else {
                    f32::INFINITY
                })
            };
            if let (Some(ceiling), Ok(())) = (ceiling, &outcome) {
                let most = query.gauge.bounds(ceiling + query.gauge.own_term(), self.worst, caution).1;
                outcome = within(groups, reach.min(self.widen(query, most, caution)))
                    .try_for_each(|row| visit(at, self.entry(query, row, products[row], caution)));
            }
        });
        outcome
    }
}

/// The places of the scores that are no more than `reach`.
#[inline]
fn within(groups: &[[f32; GROUP]], reach: f32) -> impl Iterator<Item = usize> {
    let mut next = 0;
    let found = std::iter::from_fn(move || {
        let (skipped, places) = first_within(&groups[next..], reach)?;
        let group = next + skipped;
        next = group + 1;
        Some(set_bits(places).map(move |place| group * GROUP + place))
    });
    found.flatten()
}

/// Offers `rows`, as those of `list`, to the shortlists of the `chosen` queries.
pub fn offer(
    (list, rows): (u32, &Rows),
    queries: &[Query],
    chosen: &[u32],
    caution: Caution,
    shortlists: &Shortlists,
) -> Result<()> {
    let Some(is_product) = queries.first().map(|query| query.gauge.is_product()) else { return Ok(()) };
    // The lists that came between have pushed the queries out of the cache.
    let early = chosen.iter().take(OFFERS_TOGETHER).map(|at| &queries[*at as usize]);
    early.for_each(|query| prefetch_span(std::ptr::from_ref(query).cast(), size_of::<Query>()));
    let mut offers = Vec::with_capacity(OFFERS_TOGETHER);
    let add = |at, entry| {
        shortlists.foresee(at);
        offers.push((at, Entry { list, ..entry }));
        if offers.len() < OFFERS_TOGETHER { Ok(()) } else { shortlists.offer_all(&mut offers) }
    };
    let cut = (shortlists.depth(), caution);
    Targets::new(rows, is_product).nearest(queries, chosen, cut, |at| shortlists.limit(at), add)?;
    shortlists.offer_all(&mut offers)
}
