//! One search: chooses how to deal with the filter, and changes its mind when the estimates prove wrong.
//!
//! It starts by checking the index's candidates as they come, unless a bitmap from other indexes is clearly
//! cheaper. Rejected candidates are a cost that it watches. Once they near the price of the next strategy,
//! and the answer is not in sight, it moves on: to the bitmap, and in the end to an exact pass. It does the
//! same when it outgrows its memory.

use super::Spec;
use super::bitmap::Bitmap;
use super::checker::Checker;
use super::rows::Rows;
use super::sorter::Sorter;
use crate::custom_scan::Hit;
use crate::index::IndexRelation;
use crate::planner::Prices;
use crate::settings::{FILTER_STRATEGY, FilterStrategy};
use crate::storage::row_bytes;
use pgrx::pg_sys;
use std::cell::OnceCell;
use vector_ann_search::codec::Uncoded;
use vector_ann_search::index::{Bag, BagRows, Found, Halt, Index, Ranker, Request};
use vector_ann_search::{Result, Tid, Value};

/// A table that takes less than this to read is read on an estimate alone: a wrong one costs little.
const SMALL_NANOS: f64 = 150_000.0;
/// The most that is spent on making sure of a threshold, whose purpose is to end a search early.
const SURE_NANOS: f64 = 600_000.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Strategy {
    Index,
    IndexWithBitmap,
    ExactByBitmap,
    ExactByTable,
}

/// What a search reads.
pub struct Sources<'a> {
    pub spec: &'a Spec,
    pub relation: IndexRelation,
    pub opened: &'a OnceCell<Index>,
    pub rows: &'a mut Rows,
    /// The node that makes the bitmap, or null.
    pub bitmap: *mut pg_sys::PlanState,
}

impl<'a> Sources<'a> {
    /// A search that reads a few rows of the table never opens it.
    fn index(&self) -> &'a Index {
        self.opened.get_or_init(|| self.relation.open())
    }
}

pub struct Search {
    pub request: Request,
    vector: Option<Value<'static>>,
    forced: FilterStrategy,
    pub strategy: Strategy,
    bitmap: Option<Bitmap>,
    ranker: Option<Ranker>,
    /// Takes over from the ranker, whose work is then noted, for an exact pass.
    sorter: Option<Sorter>,
    earlier_work: Vec<(&'static str, usize)>,
    /// What is still to come, the next last. `None` stands for the ranker's rows.
    parts: Vec<Option<Bag>>,
    bag: Option<BagRows>,
    /// The next last.
    ready: Vec<Hit>,
    returned: Vec<Tid>,
    /// Since the strategy was chosen: the cost of the rejected candidates, and the number of the others.
    wasted: f64,
    accepted: usize,
}

impl Search {
    /// `vector` is `None` for a NULL query.
    pub fn start(sources: &mut Sources, vector: Option<Value<'static>>, request: Request) -> Result<Search> {
        let (prices, k) = (sources.spec.prices, request.k as f64);
        let mut search = Search {
            request,
            vector,
            // A compact index can rule no row out for certain.
            forced: if request.effort.is_none() && sources.index().is_compact() {
                FilterStrategy::Exact
            } else {
                FILTER_STRATEGY.get()
            },
            strategy: Strategy::Index,
            bitmap: None,
            ranker: None,
            sorter: None,
            earlier_work: Vec::new(),
            parts: Vec::new(),
            bag: None,
            ready: Vec::new(),
            returned: Vec::new(),
            wasted: 0.0,
            accepted: 0,
        };
        let by_index = prices.search(k, prices.passing_rows, false);
        // A LIMIT that takes much of the table is better served by reading it.
        let is_most = prices.search(k, prices.table_rows, false) > 2.0 * prices.exact_by_table() + 1e6;
        let at_worst = Prices { passing_rows: prices.table_rows, ..prices }.exact_by_table();
        let is_small = prices.exact_by_table() < by_index && at_worst < SMALL_NANOS;
        let has_bitmap = !sources.bitmap.is_null();
        let skips_checking = match search.forced {
            FilterStrategy::Auto => is_most || is_small || has_bitmap && prices.with_bitmap(k) < by_index,
            FilterStrategy::Index => false,
            FilterStrategy::Bitmap => has_bitmap,
            FilterStrategy::Exact => true,
        };
        if skips_checking {
            search.move_on(sources)?
        } else {
            search.search_index(sources)?
        }
        Ok(search)
    }

    fn search_index(&mut self, sources: &mut Sources) -> Result<()> {
        let coded = sources.index().codec().zip(self.vector.as_ref());
        if coded.is_some_and(|(codec, vector)| codec.check(vector).is_err()) {
            // The operator refuses other dimensions, but only if a row passes the filter.
            return self.search_exactly(sources);
        }
        self.ranker = Some(Ranker::new(sources.index(), self.vector.as_ref(), self.request)?);
        let (null, zero) = (Some(Bag::Null), Some(Bag::Uncoded(Uncoded::Zero)));
        self.parts = if sources.spec.nan_first { vec![None, zero] } else { vec![zero, None] };
        if !sources.spec.skips_nulls {
            self.parts.insert(if sources.spec.nulls_first { 2 } else { 0 }, null);
        }
        Ok(())
    }

    /// The price of what `move_on` would do.
    fn fallback(&self, sources: &Sources) -> f64 {
        let (prices, k) = (sources.spec.prices, self.request.k as f64);
        match &self.bitmap {
            _ if self.forced == FilterStrategy::Exact => 0.0,
            _ if self.forced != FilterStrategy::Auto => f64::INFINITY,
            None if !sources.bitmap.is_null() => prices.with_bitmap(k).min(prices.exact_by_table()),
            Some(bitmap) if bitmap.whole_pages.is_empty() => {
                prices.exact_by_bitmap(bitmap.rows.members().len() as f64)
            }
            _ => prices.exact_by_table(),
        }
    }

    fn move_on(&mut self, sources: &mut Sources) -> Result<()> {
        let (prices, k) = (sources.spec.prices, self.request.k as f64);
        (self.wasted, self.accepted) = (0.0, 0);
        if self.bitmap.is_none() && !sources.bitmap.is_null() {
            // SAFETY: the node has been made ready, and runs once a search.
            let bitmap = self.bitmap.insert(unsafe { Bitmap::make(sources.bitmap) }?);
            let rows = bitmap.rows.members().len() as f64
                + bitmap.whole_pages.len() as f64 * prices.table_rows / prices.table_pages.max(1.0);
            if prices.search(k, rows, true) < self.fallback(sources) {
                self.strategy = Strategy::IndexWithBitmap;
                // Searching again would find the rows that have been returned.
                return if self.returned.is_empty() && self.parts.last().is_none_or(Option::is_none) {
                    self.search_index(sources)
                } else {
                    self.search_exactly(sources)
                };
            }
        }
        self.search_exactly(sources)
    }

    /// Measures every row that passes and has not been returned.
    fn search_exactly(&mut self, sources: &mut Sources) -> Result<()> {
        if sources.opened.get().is_none() {
            // An index that needs a REINDEX should not go unnoticed until the table has grown.
            Index::check_format(&sources.relation.buffers())?;
        }
        let Rows { heap, measurer } = &mut *sources.rows;
        self.earlier_work = self.ranker.take().map(|ranker| ranker.work()).unwrap_or_default();
        (self.ready, self.parts, self.bag) = (Vec::new(), Vec::new(), None);
        self.returned.sort_unstable();
        // SAFETY: the executor's own context is current.
        let sorter = self.sorter.insert(unsafe { Sorter::new(sources.spec, self.request.k) });
        let (filter, context) = (measurer.filter, measurer.row.context());
        let row_bytes = row_bytes(sources.spec.prices.passing_rows, sources.spec.prices.table_rows);
        let mut visit = |hit: Option<Hit>| {
            let is_new = |hit: &Hit| self.returned.binary_search(&hit.tid).is_err();
            hit.filter(is_new).map_or(Ok(()), |hit| sorter.push(hit))
        };
        self.strategy = match self.bitmap.as_ref().filter(|bitmap| bitmap.whole_pages.is_empty()) {
            Some(bitmap) => heap
                .fetch_each(bitmap.rows.members(), |_| visit(measurer.test_and_measure(heap)))
                .map(|()| Strategy::ExactByBitmap)?,
            // SAFETY: the node is the search's own.
            None => unsafe { heap.scan(filter, context, row_bytes, || visit(Some(measurer.measure(heap)))) }
                .map(|()| Strategy::ExactByTable)?,
        };
        sorter.sort();
        Ok(())
    }

    pub fn next(&mut self, sources: &mut Sources) -> Result<Option<Hit>> {
        loop {
            if let Some(sorter) = &mut self.sorter {
                return Ok(sorter.next());
            }
            if let Some(hit) = self.ready.pop() {
                self.returned.try_reserve(1)?;
                self.returned.push(hit.tid);
                return Ok(Some(hit));
            }
            if let Some(bag) = &mut self.bag {
                match bag.next(sources.index().store())? {
                    Some(_) if size_of_val(&self.returned[..]) > super::memory() / 4 => {
                        self.search_exactly(sources)?
                    }
                    Some(tid) => self.ready.extend(sources.rows.check(tid)),
                    None => self.bag = None,
                }
                continue;
            }
            let is_done = sources.spec.is_bounded && self.returned.len() >= self.request.k && !self.all_tie();
            match self.parts.last().filter(|_| !is_done) {
                None => return Ok(None),
                Some(Some(bag)) => {
                    self.bag = Some(BagRows::new(*bag));
                    self.parts.pop();
                }
                Some(None) => self.next_batch(sources)?,
            }
        }
    }

    /// Whether rows of different parts have the same distance, as under a NULL query, and that matters.
    fn all_tie(&self) -> bool {
        self.request.ties && self.ranker.as_ref().is_some_and(Ranker::all_tie)
    }

    fn next_batch(&mut self, sources: &mut Sources) -> Result<()> {
        // A radius can cut a batch short, and the next may find nearer rows. Only a stream is sorted later.
        let least = if sources.spec.is_bounded { self.request.k } else { 1 };
        let mut found = Vec::new();
        while found.len() < least {
            let Ok(batch) = self.rank(sources)? else { return self.move_on(sources) };
            found.try_reserve(batch.len())?;
            found.extend(&batch);
            if !batch.is_empty() {
                continue;
            }
            // Only an exact search can tell that no more rows lie within a radius.
            let (prices, fallback) = (sources.spec.prices, self.fallback(sources));
            let makes_sure = self.request.radius.is_finite() && prices.sweep().min(fallback) < SURE_NANOS;
            match self.ranker.as_mut().filter(|ranker| makes_sure && !ranker.is_exact()) {
                Some(_) if fallback < prices.sweep() => return self.move_on(sources),
                Some(ranker) => ranker.turn_exact()?,
                None => {
                    self.parts.pop();
                    break;
                }
            }
        }
        found.sort_unstable();
        let hit = |row: Found| Hit { tid: row.tid, distance: self.vector.as_ref().map(|_| row.distance) };
        self.ready.try_reserve(found.len())?;
        self.ready.extend(found.into_iter().rev().map(hit));
        Ok(())
    }

    fn rank(&mut self, sources: &mut Sources) -> Result<Result<Vec<Found>, Halt>> {
        let (prices, fallback) = (sources.spec.prices, self.fallback(sources));
        let wanted = (self.request.k + 2 * self.returned.len()) as f64;
        let is_favoured =
            self.bitmap.is_none() && fallback < prices.search(wanted, prices.passing_rows, false);
        let index = sources.index();
        let mut checker = Checker {
            rows: sources.rows,
            spec: sources.spec,
            bitmap: self.bitmap.as_ref(),
            wasted: &mut self.wasted,
            accepted: &mut self.accepted,
            wanted,
            // A few dead rows in a small table are no reason to read all of it.
            fallback: (fallback + 100_000.0, is_favoured),
        };
        let ranker = self.ranker.as_mut().expect("the ranker's part comes with a ranker");
        ranker.next_batch(index, &mut checker)
    }

    /// Whether it has gone by the index's true bounds.
    pub fn has_swept(&self) -> bool {
        self.ranker.as_ref().is_some_and(Ranker::is_exact)
    }

    /// What it has done in the index.
    pub fn work(&self) -> Vec<(&'static str, usize)> {
        self.ranker.as_ref().map_or_else(|| self.earlier_work.clone(), Ranker::work)
    }

    pub fn close(self) {
        self.sorter.into_iter().for_each(Sorter::close);
    }
}
