//! Turns a method's candidates into rows in the order of their exact distances.
//!
//! Rows come in batches, the first of `k` rows and each later one twice as large. A batch is full unless
//! the index has no more rows, and is sorted. No row is ever dropped, so a row that the search found late
//! starts a later batch, ahead of rows that are nearer than some of the batch before.

use super::{Bag, BagRows, Candidates, Effort, Found, Index, MethodId, Nearest, Retries, Sweep, Want};
use crate::codec::Uncoded;
use crate::query::Query;
use crate::{Error, Result, Tid, Value};
use std::collections::{HashSet, VecDeque};

/// The most candidates that are taken from the index before they are verified.
const LOOK_AHEAD: usize = 4;

/// What a search needs for each row that it has in sight. Most of a graph's is its frontier.
fn row_bytes(method: MethodId) -> usize {
    match method {
        MethodId::Ivfpq | MethodId::Postings => 512,
        MethodId::Hnsw => 1024,
    }
}

#[derive(Clone, Copy)]
pub struct Request {
    pub k: usize,
    /// `None` is exact.
    pub effort: Option<Effort>,
    /// Rows that are farther are of no use.
    pub radius: f64,
    /// Whether a batch must hold every row that ties with its last.
    pub ties: bool,
}

/// Why a [`Verifier`] ends the search.
pub struct Halt;

pub trait Verifier {
    /// Tells of two rows that are going to be verified, so that their waits for memory can overlap.
    fn foresee(&mut self, _later: Tid, _sooner: Tid) {}
    /// The search halts before it needs much more than this many bytes.
    fn memory(&self) -> usize {
        usize::MAX
    }
    /// The row's exact distance and the pointer to report, or `None` if it is invisible or filtered out.
    fn verify(&mut self, tid: Tid) -> Result<Option<Found>, Halt>;
    /// The same for a row whose distance the index knows, which spares computing an indexed expression.
    fn verify_known(&mut self, tid: Tid, _distance: f64) -> Result<Option<Found>, Halt> {
        self.verify(tid)
    }
}

enum Source {
    Approximate(Box<dyn Candidates>),
    Exact(Sweep),
}

/// Ranks the rows whose distance is a number. The NULL and zero bags are the caller's to add.
pub struct Ranker {
    request: Request,
    /// `None` where codes say nothing about this query.
    query: Option<Query>,
    /// Every row is equally far, so any will do.
    all_tie: bool,
    source: Source,
    remote: BagRows,
    /// Every candidate so far, and the same as a set once the search has had to start again.
    taken: Vec<Tid>,
    repeats: HashSet<Tid>,
    retries: Retries,
    /// The work of an approximate search that gave up.
    earlier_work: Vec<(&'static str, usize)>,
    /// How many candidates failed before the first one passed.
    failed_first: Option<usize>,
    /// How many have passed in all.
    passed: usize,
    /// Verified rows that were too far for their batch.
    spare: Vec<Found>,
    batch_size: usize,
    returned: usize,
}

impl Ranker {
    /// `vector` is `None` for a NULL query.
    pub fn new(index: &Index, vector: Option<&Value>, request: Request) -> Result<Ranker> {
        let query = match index.codec().zip(vector) {
            Some((codec, vector)) => codec.check(vector).map(|()| Query::of_value(codec, vector))?,
            None => Err(Uncoded::Zero),
        };
        let all_tie = query.as_ref().is_err_and(|reason| *reason == Uncoded::Zero);
        let mut ranker = Ranker {
            request,
            query: query.ok(),
            all_tie,
            source: Source::Exact(Sweep::new(request.k)),
            remote: BagRows::new(Bag::Uncoded(Uncoded::Remote)),
            taken: Vec::new(),
            repeats: HashSet::new(),
            retries: Retries::default(),
            earlier_work: Vec::new(),
            failed_first: None,
            passed: 0,
            spare: Vec::new(),
            batch_size: request.k.max(1),
            returned: 0,
        };
        ranker.start(index)?;
        Ok(ranker)
    }

    fn start(&mut self, index: &Index) -> Result<()> {
        let (Some(codec), Some(query), Some(effort)) = (index.codec(), &self.query, self.request.effort)
        else {
            return Ok(());
        };
        let search = || index.method().search(index.store(), codec, query, self.request.k, effort);
        let search = self.retries.run(index.store(), search)?;
        self.source = search.map_or_else(|| Source::Exact(Sweep::new(self.request.k)), Source::Approximate);
        Ok(())
    }

    /// Whether every row is equally far, as from a NULL query.
    pub fn all_tie(&self) -> bool {
        self.all_tie
    }

    pub fn is_exact(&self) -> bool {
        matches!(self.source, Source::Exact(_))
    }

    pub fn work(&self) -> Vec<(&'static str, usize)> {
        match &self.source {
            Source::Approximate(search) => search.work(),
            Source::Exact(sweep) => [&self.earlier_work[..], &[("Codes Read", sweep.rows_read)]].concat(),
        }
    }

    fn want(&self, index: &Index, radius: f64) -> Want {
        let limit = self.query.as_ref().map_or(f32::INFINITY, |query| query.gauge.score(radius));
        // When the nearest rows all fail, the answer lies at the very edge of the search, where recall is worst.
        let (mut taken, failed) = (self.taken.len(), self.failed_first.unwrap_or(self.taken.len()));
        let wanted = self.returned.saturating_add(self.batch_size);
        if index.is_compact() && self.passed > wanted {
            // Most of its candidates turn out too far, and so do most of those that fail.
            taken = (taken as f64 * wanted as f64 / self.passed as f64) as usize;
        }
        // If far more failed at first than later, the filter goes with the vectors, and the edge is one-sided.
        let beyond_chance = failed.saturating_sub(2 * taken / self.request.k.max(4));
        let reach = taken + 2 * failed + if radius.is_finite() { 12 * beyond_chance } else { 0 };
        Want { limit, rank: reach.max(wanted) }
    }

    /// The next row to verify, and its distance if that is known.
    fn candidate(&mut self, index: &Index, want: Want) -> Result<Option<(Tid, Option<f64>)>> {
        if let Some(tid) = self.remote.next(index.store())? {
            return Ok(Some((tid, None)));
        }
        loop {
            let next = match (&mut self.source, &self.query) {
                (Source::Approximate(search), Some(query)) => search.next(index.store(), query, want),
                (Source::Exact(sweep), query) => {
                    Ok(sweep.next(index, query.as_ref(), want.limit)?.map(|(tid, _)| tid))
                }
                (Source::Approximate(_), None) => unreachable!("an approximate search has a query"),
            };
            match next {
                Ok(Some(tid)) if !self.repeats.is_empty() && self.repeats.contains(&tid) => {}
                Ok(None) if matches!(&self.source, Source::Approximate(search) if search.gave_up()) => {
                    self.sweep_from_here(want.rank)?
                }
                Ok(next) => {
                    let known = match &self.source {
                        Source::Approximate(search) => search.known_distance(),
                        Source::Exact(_) => None,
                    };
                    return next
                        .map(|tid| crate::error::push(&mut self.taken, tid).map(|()| (tid, known)))
                        .transpose();
                }
                Err(error) => self.start_again(index, error)?,
            }
        }
    }

    /// Makes the batches to come exact: they hold every row within the radius that has not been returned.
    pub fn turn_exact(&mut self) -> Result<()> {
        self.request.effort = None;
        self.sweep_from_here(self.request.k)
    }

    fn sweep_from_here(&mut self, rows: usize) -> Result<()> {
        self.note_repeats()?;
        self.earlier_work = self.work();
        self.source = Source::Exact(Sweep::new(rows));
        Ok(())
    }

    fn start_again(&mut self, index: &Index, error: Error) -> Result<()> {
        self.retries.allow(index.store(), error)?;
        self.note_repeats()?;
        self.start(index)
    }

    fn note_repeats(&mut self) -> Result<()> {
        self.repeats.try_reserve(self.taken.len())?;
        self.repeats.extend(&self.taken);
        Ok(())
    }

    /// The next rows, nearest first; none once all have been returned.
    pub fn next_batch(
        &mut self,
        index: &Index,
        verifier: &mut dyn Verifier,
    ) -> Result<Result<Vec<Found>, Halt>> {
        let mut nearest = Nearest::new(self.batch_size);
        let mut spare = Vec::new();
        for row in std::mem::take(&mut self.spare) {
            nearest.offer(row)?.map_or(Ok(()), |row| crate::error::push(&mut spare, row))?;
        }
        // Codes cannot tell thousands of equal rows from rows that are a little nearer.
        let patience = match (self.request.ties, self.all_tie) {
            (false, true) => 0,
            // Product codes alone may put a nearer row after them all.
            (false, false) if self.request.effort.is_some() && !index.is_compact() => {
                self.batch_size.saturating_mul(4).max(256)
            }
            _ => usize::MAX,
        };
        let most_rows = verifier.memory() / row_bytes(index.method_id());
        let (mut tied, mut coming) = (0, VecDeque::new());
        while tied < patience || !nearest.is_full() {
            let radius = nearest.radius().min(self.request.radius);
            // As many more candidates as the batch lacks rows are needed in any case.
            while coming.len() < nearest.room().clamp(1, LOOK_AHEAD) {
                let want = self.want(index, radius);
                if want.rank.max(spare.len()) > most_rows {
                    return Ok(Err(Halt));
                }
                let Some((tid, known)) = self.candidate(index, want)? else { break };
                coming.push_back((tid, known));
                verifier.foresee(tid, coming[coming.len() / 3].0);
            }
            let Some((tid, known)) = coming.pop_front() else { break };
            let verified = match known {
                Some(distance) => verifier.verify_known(tid, distance),
                None => verifier.verify(tid),
            };
            let row = match verified {
                Ok(Some(row)) => row,
                Ok(None) => continue,
                Err(halt) => return Ok(Err(halt)),
            };
            self.failed_first.get_or_insert(self.taken.len().saturating_sub(1 + coming.len()));
            self.passed += 1;
            tied = if row.distance == radius { tied + 1 } else { 0 };
            nearest.offer(row)?.map_or(Ok(()), |row| crate::error::push(&mut spare, row))?;
        }
        let mut batch = nearest.into_sorted();
        if let Some(last) = batch.last().copied().filter(|_| self.request.ties) {
            batch.try_reserve(spare.len())?;
            batch.extend(spare.extract_if(.., |row| Found { tid: last.tid, ..*row } == last));
        }
        self.spare = spare;
        self.returned += batch.len();
        self.batch_size = self.batch_size.saturating_mul(2);
        Ok(Ok(batch))
    }
}
