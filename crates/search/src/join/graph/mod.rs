//! The join of a set with itself, which is its kNN graph.
//!
//! The rows are sorted into lists, and each is compared with the lists near it. Every comparison serves both
//! of its rows, so a pair is found if either row takes the other's list, and far fewer lists reach a recall.
//! A sample's true neighbours say how many, and whether neighbours of neighbours are the cheaper way on.

mod block;
mod descent;
mod link;
mod neighbours;
mod sample;
mod sweep;
mod verify;

use super::scratch::{Kept, Piece};
use super::{Key, Queries, Report, Settings, Source};
use crate::clusters::lists::Lists;
use crate::codec::{Codec, Metric, Uncoded};
use crate::error::{push, ran_to_end};
use crate::index::{Found, MAX_DIMENSIONS};
use crate::job::Job;
use crate::rows::Rows;
use crate::spool::Spool;
use crate::{Error, Result, Tid};
use descent::Descent;
use neighbours::Neighbours;
use sample::Sample;
use sweep::Sweeper;

/// Fewer rows are as quickly compared all with all.
const FEWEST_ROWS: usize = 8000;
/// So many pairs are sorted between two looks for a cancel.
const MOST_BATCH_PAIRS: usize = 1 << 23;
/// Stands among a row's candidates if it has no code.
const NOBODY: u32 = u32::MAX;

/// Each row's candidates, waiting for their exact distances.
pub struct Graph<'a> {
    metric: Metric,
    job: &'a Job<'a>,
    kept: Kept<'a>,
    /// `depth` for each row. Rows are numbered as they were read.
    candidates: Vec<u32>,
    depth: usize,
    answered: usize,
}

/// Some rows' keys, and for each its nearest others, in order.
type Answered = (Vec<Key>, Vec<Vec<Found>>);

impl<'a> Graph<'a> {
    /// Finds each row's nearest `settings.k` others. Returns `None` where an ordinary join must do it: for few
    /// rows or more than fit in memory, and where codes cannot tell the rows apart. The vectors must be dense.
    pub fn find(
        settings: Settings,
        source: &mut dyn Source,
        job: &'a Job,
        report: &mut Report,
    ) -> Result<Option<Graph<'a>>> {
        // For a moment each row has its neighbours, its candidates and its number.
        let fitting = |memory: usize, depth| memory / (Neighbours::bytes_per_row(depth) + 4 * depth + 4);
        let most_rows = fitting(job.memory, settings.k).min(NOBODY as usize);
        // Under inner product a row is seldom near to its own neighbours.
        let is_mutual = matches!(settings.metric, Metric::L2 | Metric::Cosine);
        let fewest_rows = FEWEST_ROWS.max(100 * settings.k);
        let may_suit = (fewest_rows as f64 / 4.0..2.0 * most_rows as f64).contains(&source.estimate().rows);
        if !is_mutual || !may_suit || settings.recall > 0.999 {
            return Ok(None);
        }
        let kept = report.timed("read rows", || keep(source, most_rows, job))?;
        let Some(kept) = kept.filter(|kept| kept.len() >= fewest_rows) else { return Ok(None) };
        let Some((codec, rows)) = report.timed("encode", || encode(&kept, settings.metric, job))? else {
            return Ok(None);
        };
        if rows.len() < fewest_rows {
            return Ok(None);
        }
        let (lists, _) = report.timed("make lists", || Lists::sort(&codec, rows, false, job))?;
        let free = job.memory - kept.bytes_in_memory() - lists.rows.bytes_in_memory();
        let sweeper = Sweeper::new(&lists, job);
        let sample = report.timed("calibrate", || Sample::new(&sweeper, &kept, &settings, job))?;
        let Some(depth) = sample.depth().filter(|depth| lists.rows.len() <= fitting(free, *depth)) else {
            return Ok(None);
        };
        let descent = Descent::new(depth, codec.width());
        let neighbours = link::link(&sweeper, &sample, depth, &descent, free, job, report)?;
        let candidates = neighbours.into_candidates(depth, &numbers_of(&lists.rows)?, kept.len(), job)?;
        Ok(Some(Graph { metric: settings.metric, job, kept, candidates, depth, answered: 0 }))
    }

    /// Fills `rows` with the next rows. Each gets `k` others or more, but under cosine a row of zeros gets none.
    pub fn next_batch(&mut self, rows: &mut Queries) -> Result<Option<Answered>> {
        let held = 4 * self.candidates.len() + self.kept.bytes_in_memory();
        let row_bytes = 4 * self.kept.dimensions() + 64 + 40 * self.depth;
        let count = (self.job.memory.saturating_sub(held) * 7 / 8 / row_bytes)
            .clamp(1, MOST_BATCH_PAIRS / self.depth);
        let numbers = self.answered..self.kept.len().min(self.answered + count);
        if numbers.is_empty() {
            return Ok(None);
        }
        self.answered = numbers.end;
        let keys = self.kept.batch(numbers.clone(), rows)?;
        let candidates = &self.candidates[numbers.start * self.depth..numbers.end * self.depth];
        Ok(Some((keys, verify::rank(&self.kept, rows, candidates, self.metric, self.job)?)))
    }
}

/// `None` if there are no rows, or too many.
fn keep<'a>(source: &mut dyn Source, most_rows: usize, job: &'a Job) -> Result<Option<Kept<'a>>> {
    let mut kept = None;
    let outcome = source.read(&mut |key, vector| {
        let kept = kept.get_or_insert_with(|| Kept::new(job, vector.len()));
        let is_full = kept.len() == most_rows || vector.len() > MAX_DIMENSIONS;
        if is_full { Err(Error::Enough) } else { kept.push(key, vector) }
    });
    Ok(if ran_to_end(outcome)? { kept } else { None })
}

/// Each row's pointer is its number, plus one. Rows of zeros are left out. `None` if any is too far out for a code.
fn encode<'a>(kept: &Kept, metric: Metric, job: &'a Job) -> Result<Option<(Codec, Spool<'a>)>> {
    let mut sample = Vec::new();
    for number in (0..kept.len()).step_by(kept.len().div_ceil(Codec::SAMPLE)) {
        sample.extend_from_slice(kept.piece(number..number + 1)?.vector(number));
    }
    let codec = Codec::fit(metric, kept.dimensions(), &sample);
    let mut rows = Spool::new(job.host, codec.stride(), job.memory / 4);
    let encode = |piece: Result<Piece>| {
        let (piece, mut rows, mut point) = (piece?, Rows::new(codec.width()), Vec::new());
        rows.reserve(piece.numbers().len())?;
        for number in piece.numbers() {
            match codec.place(piece.vector(number), &mut point) {
                Ok(()) => rows.push(Tid(number as u64 + 1), &point)?,
                Err(Uncoded::Zero) => {}
                Err(Uncoded::Remote) => return Ok(None),
            }
        }
        Ok(Some(rows))
    };
    for some in kept.ranges().collect::<Vec<_>>().chunks((job.memory >> 22).max(1)) {
        for coded in job.map(some.iter().map(|numbers| kept.piece(numbers.clone())), encode)? {
            let Some(coded) = coded else { return Ok(None) };
            rows.extend(coded.bytes())?;
        }
    }
    Ok(Some((codec, rows)))
}

/// The number that each of the sorted rows had when it was read.
fn numbers_of(rows: &Spool) -> Result<Vec<u32>> {
    let mut numbers = Vec::new();
    for range in rows.ranges(1 << 18) {
        rows.poll();
        for record in rows.read(range)?.chunks_exact(rows.stride()) {
            push(&mut numbers, Tid::read(record).0 as u32 - 1)?;
        }
    }
    Ok(numbers)
}
