//! One search: lists by their toll, rows by their product codes, and the likeliest by their int8 codes.
//!
//! Each stage gives an optimistic score, and a row goes on to the next only once that beats all that waits
//! there. Nothing is thrown away, so the search can go on for as long as it is asked. A row that has no int8
//! code keeps the score of its product code.

use super::blocks::blocks_in;
use super::calibration::LIST_MISS_SHARE;
use super::directory::Directory;
use super::list::{List, Summary};
use super::quantizer::{Tables, deviations_for};
use super::route::{Route, Stop};
use crate::index::{Candidates, Effort, Want};
use crate::query::{Caution, Query, Scored};
use crate::rows::{HEAD_BYTES, Row};
use crate::store::Store;
use crate::store::chain::Mark;
use crate::{Result, Tid};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use vector_ann_kernels::fastscan::{BLOCK_ROWS, score_block};
use vector_ann_kernels::select::Smallest;

/// Rows are refined this many at a time, so that their waits for memory overlap.
const REFINE_BATCH: usize = 8;
/// Takes the place of `LIST_MISS_SHARE` once a filter has turned down most candidates.
const FILTERED_MISS_SHARE: f32 = 0.45;
/// How much of the next page of codes is asked for while one is scanned.
const FORESEEN_BYTES: usize = 2048;

pub struct Search {
    directory: Directory,
    route: Route<'static>,
    next_stop: Option<Stop>,
    effort: Effort,
    k: usize,
    /// The toll that is allowed, and the rank that it was worked out for.
    budget: (f32, usize),
    tables: Tables,
    /// The nearest centroid's score.
    reach: f32,
    deviations: f32,
    caution: Caution,
    stride: usize,
    probed: Vec<List>,
    /// The optimistic scores from product codes, and for each block its list in `probed` and its first row.
    coded: Smallest,
    blocks: Vec<(u32, u32)>,
    refined: BinaryHeap<Reverse<Scored<Tid>>>,
    rows_scanned: usize,
    rows_refined: usize,
    dead_refined: usize,
    /// Those of `rows_refined` that had only a stub.
    stubs_read: usize,
}

impl Search {
    pub fn new(
        store: &dyn Store,
        directory: Directory,
        query: &Query,
        k: usize,
        effort: Effort,
    ) -> Result<Search> {
        let mut route = directory.route(store, query)?;
        let deviations = match effort {
            Effort::Recall(recall) => deviations_for(1.0 - recall),
            Effort::Manual(probes) => 1.8 + 2.5 * (probes as f32 / directory.len() as f32).min(1.0),
        };
        let next_stop = route.next(directory.sizes());
        Ok(Search {
            next_stop,
            reach: next_stop.map_or(0.0, |stop| stop.score),
            tables: directory.model.quantizer.tables(store, query)?,
            directory,
            route,
            effort,
            k,
            budget: (0.0, 0),
            deviations,
            caution: Caution::deviations(4.0, query.point.len()),
            stride: HEAD_BYTES + query.point.len(),
            probed: Vec::new(),
            coded: Smallest::with_capacity(256),
            blocks: Vec::with_capacity(256),
            refined: BinaryHeap::with_capacity(128),
            rows_scanned: 0,
            rows_refined: 0,
            dead_refined: 0,
            stubs_read: 0,
        })
    }

    fn affords(&mut self, stop: Stop, rank: usize) -> bool {
        let affordable = match (self.effort, &self.directory.model.calibration) {
            (Effort::Recall(recall), Some(calibration)) => {
                if rank > self.budget.1 + self.budget.1 / 4 {
                    // A filter may favour rows that lie to one side of the query, in lists that come later.
                    let share =
                        if rank > self.k.saturating_mul(3) { FILTERED_MISS_SHARE } else { LIST_MISS_SHARE };
                    self.budget = (calibration.budget(rank as f32, share * (1.0 - recall)), rank);
                }
                stop.toll <= self.budget.0
            }
            (Effort::Recall(_), None) => true,
            // A filter makes the answer reach farther, and the lists that hold it grow as the square root.
            (Effort::Manual(probes), _) => {
                let reach = (rank as f32 / (2 * self.k) as f32).max(1.0).sqrt();
                (self.probed.len() as f32) < probes as f32 * reach || stop.toll == 0.0
            }
        };
        affordable || self.rows_scanned < rank.saturating_mul(2)
    }

    fn probe(&mut self, store: &dyn Store, query: &Query, stop: Stop) -> Result<()> {
        let list = self.directory.list(stop.list);
        let block_bytes = self.directory.model.quantizer.block_bytes();
        let scale = self.tables.scale(self.deviations * self.tables.deviation(stop.score));
        let blocks = (list.entry.packed as usize).div_ceil(BLOCK_ROWS);
        self.blocks.try_reserve(blocks)?;
        self.coded.try_reserve(blocks)?;
        let (mut tail, mut offset, mut first_row) = (None, 0.0, 0);
        self.next_stop = self.route.next(self.directory.sizes());
        let after = self.next_stop.map(|next| self.directory.list(next.list).code_blocks().start);
        for block in list.code_blocks() {
            let next = Some(block + 1).filter(|next| list.code_blocks().contains(next)).or(after);
            next.into_iter().for_each(|next| store.foresee(next, 0..FORESEEN_BYTES));
            store.read(block, list.tag(), |page| {
                if tail.replace(page.next).is_none() {
                    // The codes describe the int8 rows, which have errors of their own.
                    let summary = Summary::of(page);
                    let typical = stop.score + if query.gauge.is_product() { 0.0 } else { summary.spread };
                    offset =
                        stop.score - (query.gauge.bounds(typical, summary.blur(), self.caution).1 - typical);
                }
                let mut scores = [0.0; BLOCK_ROWS];
                for (terms, codes) in blocks_in(page.bytes(), block_bytes) {
                    score_block(terms, codes, &self.tables.entries, scale, 0.0, &mut scores);
                    self.coded.push(&scores, offset);
                    self.blocks.push((self.probed.len() as u32, first_row));
                    first_row += BLOCK_ROWS as u32;
                }
                Ok(())
            })?;
        }
        if first_row as usize != blocks * BLOCK_ROWS {
            return Err(list.miscount());
        }
        self.probed.push(list);
        self.rows_scanned += list.entry.packed as usize;
        list.tail().read_from(store, tail.unwrap_or_default(), Mark::default(), &mut |records| {
            self.rows_scanned += records.len() / self.stride;
            records.chunks_exact(self.stride).try_for_each(|record| self.accept(query, record))
        })?;
        Ok(())
    }

    #[inline]
    fn accept(&mut self, query: &Query, record: &[u8]) -> Result<()> {
        let row = Row::parse(record);
        if row.tid != Tid::DEAD {
            self.refined.try_reserve(1)?;
            self.refined.push(Reverse(Scored::new(query.least_score(row, self.caution), row.tid)));
        }
        Ok(())
    }

    /// The score of the best of the rows that wait in `coded`.
    #[inline]
    fn peek_coded(&self) -> Option<f32> {
        self.coded.peek().map(|score| self.tables.remainder.least(score, self.reach))
    }

    /// That row, as its list and its number there.
    #[inline]
    fn pop_coded(&mut self) -> Option<(List, usize)> {
        let at = self.coded.pop()?;
        let (list, first_row) = self.blocks[at / BLOCK_ROWS];
        Some((self.probed[list as usize], first_row as usize + at % BLOCK_ROWS))
    }

    /// The first `count` packed rows of the lists that the search affords, by their product codes alone.
    pub fn by_codes(
        mut self,
        store: &dyn Store,
        query: &Query,
        count: usize,
    ) -> Result<impl Iterator<Item = (List, usize)> + use<>> {
        while let Some(stop) = self.next_stop
            && (self.affords(stop, self.k) || self.rows_scanned < 2 * count)
        {
            self.probe(store, query, stop)?;
        }
        Ok(std::iter::from_fn(move || self.pop_coded()).take(count))
    }

    fn refine(&mut self, store: &dyn Store, query: &Query, limit: f32) -> Result<()> {
        let batch = [(); REFINE_BATCH].map(|()| {
            let score = self.peek_coded().filter(|score| *score <= limit)?;
            let (list, row) = self.pop_coded()?;
            list.foresee_record(store, row);
            Some((list, row, score))
        });
        let (count, waiting) = (batch.iter().flatten().count(), self.refined.len());
        for (list, row, score) in batch.into_iter().flatten() {
            if row < list.fine {
                list.read_record(store, row, |record| self.accept(query, record))?;
            } else {
                let tid = Some(list.read_stub(store, row)?).filter(|tid| *tid != Tid::DEAD);
                self.refined.try_reserve(1)?;
                self.refined.extend(tid.map(|tid| Reverse(Scored::new(score, tid))));
                self.stubs_read += 1;
            }
        }
        self.rows_refined += count;
        self.dead_refined += count - (self.refined.len() - waiting);
        Ok(())
    }
}

impl Candidates for Search {
    fn next(&mut self, store: &dyn Store, query: &Query, want: Want) -> Result<Option<Tid>> {
        loop {
            // Calibration counted the rows that have died since.
            let live_share =
                (self.rows_refined - self.dead_refined + 8) as f32 / (self.rows_refined + 8) as f32;
            let rank = (want.rank as f32 / live_share) as usize;
            while let Some(stop) = self.next_stop
                && self.affords(stop, rank)
            {
                self.probe(store, query, stop)?;
            }
            let best = self.refined.peek().map(|best| best.0.score());
            if self.peek_coded().is_some_and(|score| score <= best.unwrap_or(f32::INFINITY).min(want.limit)) {
                self.refine(store, query, want.limit)?;
            } else if best.is_some_and(|best| best <= want.limit) {
                return Ok(self.refined.pop().map(|best| best.0.1));
            } else if let Some(stop) = self.next_stop.filter(|_| want.limit == f32::INFINITY) {
                self.probe(store, query, stop)?;
            } else {
                return Ok(None);
            }
        }
    }

    fn work(&self) -> Vec<(&'static str, usize)> {
        vec![
            ("Lists Probed", self.probed.len()),
            ("Codes Read", self.rows_scanned),
            ("Rows Refined", self.rows_refined - self.stubs_read),
        ]
    }
}
