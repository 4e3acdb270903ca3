//! Compares every query with every target, exactly, for bits and sparse vectors in their own form.
//!
//! A chunk of sparse targets is sorted by dimension, so that a query meets only the entries that it shares.

use super::layout::{Layout, entries};
use super::{Answers, Key, Queries, Report, Settings, Source};
use crate::Result;
use crate::codec::Metric;
use crate::error::{filled, ran_to_end};
use crate::index::{Found, Nearest};
use crate::job::Job;
use std::time::Instant;

const CHUNK_ROWS: usize = 4096;
const CHUNK_WORDS: usize = 1 << 17;
/// With fewer queries, sorting a chunk costs more than it saves.
const FEWEST_TO_SORT: usize = 24;
/// Covers the rounding in a sum of a sparse vector's terms, as a share of the vectors' sizes.
const ROUNDING: f64 = 1e-9;

/// What one pair takes, in nanoseconds.
pub fn pair_nanos(queries: &Queries) -> f64 {
    let words = queries.words() as f64;
    match queries.layout() {
        Layout::Dense => 8.0 + words / 25.0,
        Layout::Bits => 4.0 + words / 10.0,
        Layout::Sparse if queries.len() < FEWEST_TO_SORT => 15.0 + words,
        Layout::Sparse => 1.0 + words / 50.0,
    }
}

#[derive(Default)]
struct Chunk {
    /// Each target's key, and where its words start and end.
    rows: Vec<(Key, usize, usize)>,
    words: Vec<f32>,
    /// Once sorted: every entry's dimension, row and value, and each row's [`size`].
    entries: Vec<(u32, u32, f32)>,
    sizes: Vec<f64>,
}

/// A sparse vector's squared length, or for l1 its length.
fn size(metric: Metric, words: &[f32]) -> f64 {
    let term = |value: f64| if metric == Metric::L1 { value.abs() } else { value * value };
    entries(words).1.iter().map(|value| term(*value as f64)).sum()
}

impl Chunk {
    fn sort(&mut self, metric: Metric) -> Result<()> {
        self.entries.try_reserve(self.words.len() / 2)?;
        for (row, (_, start, end)) in (0..).zip(&self.rows) {
            let (indices, values) = entries(&self.words[*start..*end]);
            self.entries.extend(indices.iter().zip(values).map(|(index, value)| (*index, row, *value)));
            self.sizes.push(size(metric, &self.words[*start..*end]));
        }
        self.entries.sort_unstable_by_key(|entry| entry.0);
        Ok(())
    }

    /// Fills `bounds` with a lower bound on each row's distance from `query`, squared for l2.
    fn bound(&self, metric: Metric, query: &[f32], bounds: &mut [f64]) {
        bounds.fill(0.0);
        let ((indices, values), mut rest) = (entries(query), &self.entries[..]);
        for (index, own) in indices.iter().zip(values) {
            rest = &rest[rest.partition_point(|entry| entry.0 < *index)..];
            for (_, row, other) in rest.iter().take_while(|entry| entry.0 == *index) {
                let (own, other) = (*own as f64, *other as f64);
                let shared = if metric == Metric::L1 {
                    (own.abs() + other.abs() - (own - other).abs()) / 2.0
                } else {
                    own * other
                };
                bounds[*row as usize] += shared;
            }
        }
        let (own, pairs) = (size(metric, query), bounds.iter_mut().zip(&self.sizes));
        match metric {
            Metric::Cosine => {
                pairs.for_each(|(shared, other)| *shared = 1.0 - ROUNDING - *shared / (own * other).sqrt())
            }
            Metric::Ip => pairs.for_each(|(shared, other)| *shared = -*shared - ROUNDING * (own + other)),
            _ => pairs.for_each(|(shared, other)| *shared = (1.0 - ROUNDING) * (own + other) - 2.0 * *shared),
        }
    }

    fn compare(
        &self,
        queries: &Queries,
        settings: &Settings,
        some: &mut [(u32, &mut Nearest)],
    ) -> Result<()> {
        let (metric, mut bounds) = (settings.metric, filled(f64::NEG_INFINITY, self.rows.len())?);
        for (query, nearest) in some {
            let query = queries.get(*query);
            if !self.sizes.is_empty() {
                self.bound(metric, query, &mut bounds);
            }
            let mut radius = nearest.radius().min(settings.max_distance);
            for ((key, start, end), bound) in self.rows.iter().zip(&bounds) {
                if *bound > if metric == Metric::L2 { radius * radius } else { radius } {
                    continue;
                }
                let distance = queries.layout().distance(metric, &self.words[*start..*end], query);
                if distance <= radius || radius == f64::INFINITY {
                    nearest.offer(Found { distance, tid: *key })?;
                    radius = nearest.radius().min(radius);
                }
            }
        }
        Ok(())
    }
}

/// `todo` ascends.
pub fn join(
    source: &mut dyn Source,
    queries: &Queries,
    todo: &[u32],
    settings: &Settings,
    answers: &mut Answers,
    job: &Job,
    report: &mut Report,
) -> Result<()> {
    let start = Instant::now();
    let mut wanted: Vec<_> =
        (0..).zip(&mut answers.0).filter(|(query, _)| todo.binary_search(query).is_ok()).collect();
    let (mut chunk, mut compared) = (Chunk::default(), 0);
    let mut compare = |mut chunk: Chunk| {
        settings.go_on_after(compared)?;
        compared += chunk.rows.len();
        if queries.layout() == Layout::Sparse && todo.len() >= FEWEST_TO_SORT {
            chunk.sort(settings.metric)?;
        }
        job.for_each(wanted.chunks_mut(32), |some| chunk.compare(queries, settings, some))
    };
    let outcome = source.read(&mut |key, words| {
        queries.check(words)?;
        chunk.words.try_reserve(words.len())?;
        chunk.rows.push((key, chunk.words.len(), chunk.words.len() + words.len()));
        chunk.words.extend_from_slice(words);
        let has_room = chunk.rows.len() < CHUNK_ROWS && chunk.words.len() < CHUNK_WORDS;
        if has_room { Ok(()) } else { compare(std::mem::take(&mut chunk)) }
    });
    if ran_to_end(outcome.and_then(|()| if chunk.rows.is_empty() { Ok(()) } else { compare(chunk) }))? {
        report.targets = compared;
    } else {
        report.targets = source.estimate().rows as usize;
        report.cut_short(compared);
    }
    report.compared += compared * todo.len();
    report.used("all pairs", if compared > 0 { todo.len() } else { 0 });
    report.spent("read and compare targets", start);
    Ok(())
}
