//! One search. A *pass* finds a number of the nearest rows, and a search that needs more makes a wider one.
//!
//! In each segment it reads the postings down to a *floor* of gain, and measures the rows that may then be
//! within the horizon, going by [`Examples`]. Where there are too many of those, it lowers the floor.

use super::directory::Directory;
use super::examples::Examples;
use super::scores::Scores;
use super::segment::{Part, Segment};
use crate::codec::Metric;
use crate::index::{Candidates, Effort, Want};
use crate::query::{Blur, Caution, Query, Scored};
use crate::rows::Row;
use crate::store::Store;
use crate::{Result, Tid, sparse};
use std::collections::BinaryHeap;

/// Each pass looks for this many times as many rows as the one before.
const GROWTH: usize = 8;
/// Under a radius, a search first looks for this many rows.
const FIRST_RANK: usize = 16;
/// Fewer rows would be too few examples.
const LEAST_RANK: usize = 12;
/// A pass for more than one row in this many is no quicker than the sweep.
const SWEEP_SHARE: usize = 8;
/// How many rows a pass measures, beyond its rank, that can only tie with its last.
const TIES: usize = 300;
/// Rows are fetched in groups of this many, so that their waits for memory overlap.
const FETCHED_TOGETHER: usize = 8;
/// The first floor is this share of the largest gain. It sinks and rises by these factors.
const FIRST_FLOOR: f32 = 1.0 / 6.0;
const SINK: f32 = 0.6;
const RISE: f32 = 1.2;
/// Whatever the examples say, a row may have this many unread postings.
const LEAST_UNREAD: f32 = 3.0;

struct Pass<'a> {
    store: &'a dyn Store,
    query: &'a Query,
    rank: usize,
    deviations: f32,
    scores: Scores,
    examples: Examples<'a>,
    /// The most that each of the `rank` nearest rows may score.
    nearest: BinaryHeap<Scored<()>>,
    /// Rows that were within the horizon, with the least that they may score.
    found: Vec<Scored<Tid>>,
    /// What rounding is worth at the horizon, and how many rows were measured that were no better than that.
    blur: f32,
    ties: usize,
    /// The least that a row may score that was passed over as one tie too many.
    cut: f32,
    rows_read: usize,
    record: Vec<u8>,
}

impl Pass<'_> {
    fn horizon(&self) -> f32 {
        self.nearest.peek().filter(|_| self.nearest.len() >= self.rank).map_or(f32::INFINITY, Scored::score)
    }

    fn measure(&mut self, record: &[u8]) -> Result<()> {
        let row = Row::parse(record);
        self.rows_read += 1;
        let score = self.query.score(row);
        let (least, most) = self.query.bounds(score, Blur::of(row), Caution::CERTAIN);
        if least <= self.horizon() && row.tid != Tid::DEAD {
            self.examples.add(record, score);
            crate::error::push(&mut self.found, Scored::new(least, row.tid))?;
            self.nearest.try_reserve(1)?;
            self.nearest.push(Scored::new(most, ()));
            (self.nearest.len() > self.rank).then(|| self.nearest.pop());
            self.blur = 2.0 * (most - least);
        }
        Ok(())
    }

    /// The highest score that a row may seem to have and still be worth measuring.
    fn limit(&self, remainder: f32, level: f32) -> f32 {
        let (horizon, least) = (self.horizon(), LEAST_UNREAD * level);
        if least >= remainder || horizon == f32::INFINITY {
            return horizon + remainder;
        }
        horizon + self.examples.gain_below(level, horizon, self.deviations).max(least).min(remainder)
    }

    /// Stops at the first row that is not worth measuring, and returns whether there was none.
    fn measure_all(&mut self, segment: &Segment, rows: &[Scored<u16>]) -> Result<bool> {
        let (store, remainder, level) = (self.store, self.scores.remainder(), self.scores.level());
        for rows in rows.chunks(FETCHED_TOGETHER) {
            if rows[0].score() > self.limit(remainder, level) {
                return Ok(false);
            }
            if rows[0].score() - remainder >= self.horizon() - self.blur {
                self.ties += rows.len();
                if self.ties > self.rank + TIES {
                    self.cut = self.cut.min(rows[0].score() - remainder - self.blur);
                    return Ok(false);
                }
            }
            rows.iter().for_each(|row| {
                segment.foresee(store, Part::Starts, 4 * row.1 as usize..4 * row.1 as usize + 8)
            });
            let places = rows.iter().map(|row| segment.locate(store, row.1 as usize));
            let places = places.collect::<Result<Vec<_>>>()?;
            places.iter().for_each(|bytes| segment.foresee(store, Part::Records, bytes.clone()));
            let mut record = std::mem::take(&mut self.record);
            for (row, bytes) in rows.iter().zip(places) {
                self.scores.take(row.1);
                segment.fetch(store, bytes, &mut record)?;
                self.measure(&record)?;
            }
            self.record = record;
        }
        Ok(true)
    }

    /// Takes the floor that the last segment called for, and returns this one's.
    fn search(&mut self, segment: &Segment, floor: Option<f32>) -> Result<f32> {
        self.scores.open(self.store, segment)?;
        let mut floor = floor.unwrap_or(FIRST_FLOOR * self.scores.level());
        let (rows, before) = (segment.rows as usize, self.scores.postings_read);
        // Costs are in postings.
        let row_cost = 150 + segment.part(Part::Records).len() / rows / 2;
        let round_cost = |lists: usize| 100 * lists + rows / 16;
        loop {
            let (lists, postings) = self.scores.left();
            let is_cheap = postings <= 2 * round_cost(lists);
            self.scores.read_to(self.store, segment, if is_cheap { 0.0 } else { floor })?;
            let (lists, postings) = self.scores.left();
            let next_cost = round_cost(lists) + postings.min(2 * (self.scores.postings_read - before));
            let affordable = self.rank + if lists == 0 { 0 } else { next_cost / row_cost };
            let (remainder, level) = (self.scores.remainder(), self.scores.level());
            let mut count = if self.horizon().is_finite() { affordable + 1 } else { self.rank };
            loop {
                let (had_horizon, limit) = (self.horizon().is_finite(), self.limit(remainder, level));
                let best = self.scores.best(limit, count);
                if had_horizon && lists > 0 && best.len() > affordable {
                    // The first few bring the horizon nearer.
                    self.measure_all(segment, &best[..self.rank.min(FETCHED_TOGETHER)])?;
                    floor = SINK * floor.min(level);
                    break;
                }
                let goes_on = !best.is_empty()
                    && self.measure_all(segment, &best)?
                    && (best.len() == count || self.limit(remainder, level) > limit);
                if !goes_on {
                    return Ok(if best.len() < affordable / 4 { RISE * floor } else { floor });
                }
                count = if lists > 0 { affordable + 1 } else { 4 * count };
            }
        }
    }
}

pub struct Search {
    metric: Metric,
    deviations: f32,
    /// How many rows the last pass looked for, and the score up to which it left none out.
    rank: usize,
    reach: f32,
    /// The nearest last.
    waiting: Vec<Scored<Tid>>,
    returned: Vec<Tid>,
    gave_up: bool,
    postings_read: usize,
    rows_read: usize,
}

impl Search {
    pub fn new(metric: Metric, effort: Effort) -> Search {
        let miss = match effort {
            Effort::Recall(recall) => 1.0 - recall,
            // pgvector's default, 40, stands for ours.
            Effort::Manual(list) => (40.0 / list as f32).powi(2) * 0.05,
        };
        Search {
            metric,
            deviations: 0.7 * (0.2 / miss).ln().max(-1.0),
            rank: 0,
            reach: f32::NEG_INFINITY,
            waiting: Vec::new(),
            returned: Vec::new(),
            gave_up: false,
            postings_read: 0,
            rows_read: 0,
        }
    }

    fn pass(&mut self, store: &dyn Store, query: &Query, rank: usize) -> Result<()> {
        let Directory { tail, mut segments, .. } = Directory::read(store)?;
        self.gave_up = rank > segments.iter().map(Segment::live).sum::<usize>() / SWEEP_SHARE;
        if self.gave_up {
            return Ok(());
        }
        let mut pass = Pass {
            store,
            query,
            rank,
            deviations: self.deviations,
            scores: Scores::new(self.metric, query),
            examples: Examples::new(self.metric, sparse::entries(query.row())),
            nearest: BinaryHeap::new(),
            found: Vec::new(),
            blur: 0.0,
            ties: 0,
            cut: f32::INFINITY,
            rows_read: 0,
            record: Vec::new(),
        };
        tail.for_each_record(store, |record| pass.measure(record))?;
        // Inserts soon replace the small segments, so those are read first.
        segments.sort_by_key(|segment| segment.rows);
        let mut floor = None;
        for segment in &segments {
            floor = Some(pass.search(segment, floor)?)
                .filter(|_| 2 * segment.rows > segments[segments.len() - 1].rows);
        }
        let horizon = pass.horizon();
        self.returned.sort_unstable();
        pass.found.retain(|row| row.score() <= horizon && self.returned.binary_search(&row.1).is_err());
        pass.found.sort_unstable_by(|a, b| b.cmp(a));
        (self.rank, self.reach, self.waiting) = (rank, horizon.min(pass.cut), pass.found);
        self.gave_up = !horizon.is_finite();
        self.postings_read += pass.scores.postings_read;
        self.rows_read += pass.rows_read;
        Ok(())
    }
}

impl Candidates for Search {
    fn next(&mut self, store: &dyn Store, query: &Query, want: Want) -> Result<Option<Tid>> {
        while !self.gave_up {
            if let Some(best) = self.waiting.pop_if(|best| best.score() <= want.limit) {
                return crate::error::push(&mut self.returned, best.1).map(|()| Some(best.1));
            }
            if self.rank > 0 && want.limit <= self.reach {
                break;
            }
            // A few more, since some rows may be dead.
            let wanted = want.rank.saturating_add(2 + want.rank / 8);
            let wanted = if want.limit.is_finite() { wanted.min(FIRST_RANK) } else { wanted };
            self.pass(store, query, wanted.max(GROWTH * self.rank).max(LEAST_RANK))?;
        }
        Ok(None)
    }

    fn gave_up(&self) -> bool {
        self.gave_up
    }

    fn work(&self) -> Vec<(&'static str, usize)> {
        vec![("Postings Read", self.postings_read), ("Rows Measured", self.rows_read)]
    }
}
