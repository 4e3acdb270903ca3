//! Compares every query with every target, a chunk of targets at a time, while the next are being read.
//!
//! The int8 matrix product rules out most pairs. The others get their exact distance at once, from the
//! chunk's own vectors, so nothing is read twice and a chunk can be dropped when it is done.

use super::queries::Coded;
use super::{Answers, Key, Queries, Report, Settings, Visit};
use crate::codec::{Codec, Metric, Uncoded};
use crate::error::ran_to_end;
use crate::index::{Found, MAX_DIMENSIONS, Nearest};
use crate::job::{Job, lock};
use crate::query::Caution;
use crate::rows::Rows;
use crate::shortlist::Entry;
use crate::targets::Targets;
use crate::{Result, Tid};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

/// With fewer queries or targets, coding the other side costs more than it saves.
pub const FEWEST_TO_CODE: usize = 48;

#[derive(Default)]
struct Chunk {
    number: usize,
    keys: Vec<Key>,
    values: Vec<f32>,
}

struct Comparison<'a> {
    queries: &'a Queries,
    todo: &'a [u32],
    settings: &'a Settings,
    /// For each query of the batch: its answer, and that answer's radius, which needs no lock.
    nearest: Vec<Mutex<&'a mut Nearest>>,
    radii: Vec<AtomicU64>,
    coded: OnceLock<(Codec, Coded)>,
}

pub fn join(
    read: impl FnOnce(Visit) -> Result<()>,
    queries: &Queries,
    todo: &[u32],
    settings: &Settings,
    answers: &mut Answers,
    job: &Job,
    report: &mut Report,
) -> Result<()> {
    let (start, dimensions) = (Instant::now(), queries.dimensions());
    let radii = answers
        .0
        .iter()
        .map(|nearest| nearest.radius().min(settings.max_distance).to_bits().into())
        .collect();
    let nearest = answers.0.iter_mut().map(Mutex::new).collect();
    let comparison = Comparison { queries, todo, settings, nearest, radii, coded: OnceLock::new() };
    let may_code =
        settings.metric != Metric::L1 && todo.len() >= FEWEST_TO_CODE && dimensions <= MAX_DIMENSIONS;
    let quick_rows = (if may_code { 1 << 33 } else { 1 << 29 }) / (todo.len() * dimensions).max(1);
    let (chunk_rows, mut targets) = (Targets::capacity(dimensions).min(quick_rows.max(16)), 0);

    let produce = |submit: &mut dyn FnMut(Chunk)| {
        let mut chunk = Chunk::default();
        let mut hand_over = |chunk: Chunk| {
            settings.go_on_after(targets)?;
            let chunk = Chunk { number: targets / chunk_rows, ..chunk };
            targets += chunk.keys.len();
            if may_code && targets >= FEWEST_TO_CODE && comparison.coded.get().is_none() {
                let codec = queries.fit_codec(settings.metric);
                let coded = queries.encode(&codec, todo, job)?;
                comparison.coded.get_or_init(|| (codec, coded));
            }
            submit(chunk);
            Ok(())
        };
        read(&mut |key, vector| {
            if chunk.keys.is_empty() {
                chunk.values.try_reserve_exact(chunk_rows * dimensions)?;
            }
            chunk.keys.push(key);
            chunk.values.extend_from_slice(vector);
            if chunk.keys.len() < chunk_rows { Ok(()) } else { hand_over(std::mem::take(&mut chunk)) }
        })?;
        if chunk.keys.is_empty() { Ok(()) } else { hand_over(chunk) }
    };
    if !ran_to_end(job.feed(produce, |chunk| comparison.compare(&chunk)))? {
        report.cut_short(targets);
    }
    report.used("all pairs", if targets > 0 { todo.len() } else { 0 });
    report.compared += targets * todo.len();
    report.spent("read and compare targets", start);
    Ok(())
}

impl Comparison<'_> {
    #[inline]
    fn radius(&self, query: u32) -> f64 {
        f64::from_bits(self.radii[query as usize].load(Ordering::Relaxed))
    }

    #[inline]
    fn offer(&self, query: u32, chunk: &Chunk, row: usize) -> Result<()> {
        let vector = self.queries.get(query);
        let distance =
            self.settings.metric.distance(&chunk.values[row * vector.len()..][..vector.len()], vector);
        let radius = self.radius(query);
        if distance <= radius || radius == f64::INFINITY {
            let mut nearest = lock(&self.nearest[query as usize]);
            nearest.offer(Found { distance, tid: chunk.keys[row] })?;
            self.radii[query as usize].store(nearest.radius().min(radius).to_bits(), Ordering::Relaxed);
        }
        Ok(())
    }

    fn offer_all(&self, query: u32, chunk: &Chunk, rows: impl IntoIterator<Item = usize>) -> Result<()> {
        rows.into_iter().try_for_each(|row| self.offer(query, chunk, row))
    }

    fn compare(&self, chunk: &Chunk) -> Result<()> {
        let all = || 0..chunk.keys.len();
        let Some((codec, coded)) = self.coded.get() else {
            return self.todo.iter().try_for_each(|query| self.offer_all(*query, chunk, all()));
        };
        let (mut rows, mut point) = (Rows::new(codec.width()), Vec::new());
        rows.reserve(chunk.keys.len())?;
        let (mut zero, mut remote) = (Vec::new(), Vec::new());
        for (row, vector) in chunk.values.chunks_exact(codec.dimensions()).enumerate() {
            match codec.place(vector, &mut point) {
                Ok(()) => rows.push(Tid(row as u64), &point)?,
                Err(Uncoded::Zero) => zero.push(row),
                Err(Uncoded::Remote) => remote.push(row),
            }
        }

        let caution =
            if self.settings.is_exact() { Caution::CERTAIN } else { Caution::deviations(5.0, codec.width()) };
        let limit = |at: usize| coded.queries[at].gauge.score(self.radius(coded.numbers[at]));
        let measure = |at: usize, entry: Entry| match entry.least <= limit(at) {
            true => self.offer(coded.numbers[at], chunk, entry.tid.0 as usize),
            false => Ok(()),
        };
        let mut everyone: Vec<u32> = (0..coded.queries.len() as u32).collect();
        // Threads that went through the queries in step would wait for each other's locks.
        if chunk.number % 2 == 1 {
            everyone.reverse();
        }
        let (targets, k) = (Targets::new(&rows, codec.metric == Metric::Ip), self.settings.k);
        // About `k / chunk.number` of the rows will enter each answer.
        if chunk.number <= k {
            targets.nearest(&coded.queries, &everyone, (k, caution), limit, measure)?;
        } else {
            let hit = |at, _, entry| measure(at, entry).map(|()| limit(at));
            targets.compare(&coded.queries, &everyone, caution, limit, hit)?;
        }

        if !(zero.is_empty() && remote.is_empty()) {
            for query in &coded.numbers {
                // A zero vector's NaN comes last, so it matters only to an answer that is not full.
                let zero =
                    zero.iter().take(if self.radius(*query) == f64::INFINITY { self.settings.k } else { 0 });
                self.offer_all(*query, chunk, remote.iter().chain(zero).copied())?;
            }
        }
        for (query, reason) in &coded.uncoded {
            let rows = if *reason == Uncoded::Zero { self.settings.k } else { usize::MAX };
            self.offer_all(*query, chunk, all().take(rows))?;
        }
        Ok(())
    }
}
