//! Trains the quantizer, and chooses its rotation by what searches would cost under each.
//!
//! A few rows of the sample search the others. Better codes send fewer of their near rows on to be read, and a
//! learned rotation costs every search a product with its axes.

use super::axes;
use super::quantizer::{self, Encoder, MAX_DEPTH, Quantizer, deviations_for};
use crate::calibration::Trial;
use crate::codec::{Codec, Metric};
use crate::index::{Options, RotationChoice};
use crate::job::Job;
use crate::rows::{Row, Rows};
use crate::spool::ranges;
use crate::store::Store;
use crate::targets::Targets;
use crate::{Result, Tid, kmeans};
use vector_ann_kernels::fastscan::{BLOCK_ROWS, score_block};
use vector_ann_kernels::{LANES, exact};

const QUERIES: usize = 48;
/// The search that is priced.
const K: f32 = 10.0;
/// The queries search a part of the rows, for as many fewer neighbours, and look this many times as deep.
const LEAST_K: usize = 3;
const DEPTH_OVER_K: usize = 32;
const MISS: f32 = 0.05;
const FEWEST_TO_LEARN_FROM: usize = 256;
const MOST_TO_LEARN_FROM: usize = 8192;
/// Every search reads the axes, so they are larger only if the user has asked for them.
const MOST_AXES_BYTES: usize = 1 << 20;
const NANOS_PER_AXES_BYTE: f32 = 0.025;
/// That of four bits for one coordinate, less a little: a small or degenerate sample may show none.
const LEAST_DISTORTION: f32 = 0.08;
/// Under this [`unevenness`], no direction is strong enough to be worth learning.
const LEAST_UNEVENNESS: f64 = 1.4;
/// A gain of less is within the contest's noise.
const LEAST_GAIN_NANOS: f32 = 3000.0;

pub struct Contest<'a> {
    pub codec: &'a Codec,
    pub centroids: &'a Rows,
    /// Some of `rows` rows, in random order.
    pub sample: &'a Rows,
    pub rows: usize,
    pub options: &'a Options,
    pub job: &'a Job<'a>,
}

/// Queries, and for each its nearest rows in the sample: their centroid, their number and their score.
struct Neighbourhoods {
    trial: Trial,
    near: Vec<Vec<(u32, usize, f32)>>,
    /// The sample's equivalent of [`K`].
    k: usize,
}

/// What a product code says of a near row.
struct Guess {
    /// Whether the row is one of the query's few nearest, for which estimates have to be right.
    counts: bool,
    /// The scores of the row and of its centroid.
    truth: f32,
    base: f32,
    error: f32,
    /// How far the estimate is past the query's k-th score.
    excess: f32,
    /// The error's variance should be `by_distortion * distortion² + by_rounding`.
    by_distortion: f32,
    by_rounding: f32,
}

impl Contest<'_> {
    /// The winner, whose axes have been written if it has any.
    pub fn run(&self, store: &dyn Store) -> Result<Encoder> {
        let (width, options) = (self.codec.width(), self.options);
        let parts = quantizer::part_count(width, options.code_bytes, options.is_compact);
        let few = self.directions(0..self.sample.len().min(quantizer::TRAINING_VALUES / width))?;
        let quantizer = Quantizer::train(width, parts, &few.iter().map(Vec::as_slice).collect::<Vec<_>>());
        let fixed = Encoder { quantizer, axes: None };

        let is_forced = options.rotation == RotationChoice::Learned;
        let most_tiers = (width / parts).min(MAX_DEPTH);
        let tier_nanos = (parts * width) as f32 * NANOS_PER_AXES_BYTE;
        let may_win = options.rotation == RotationChoice::Auto
            && most_tiers > 1
            && parts * width <= MOST_AXES_BYTES
            && unevenness(&few) > LEAST_UNEVENNESS;
        if !(is_forced || may_win) || self.sample.len() < FEWEST_TO_LEARN_FROM || few.is_empty() {
            return Ok(fixed);
        }
        let neighbourhoods = self.neighbourhoods()?;
        let guesses = self.guesses(&neighbourhoods, &fixed)?;
        let surplus = self.surplus_nanos(&neighbourhoods, &guesses, fixed.quantizer.distortion);
        // A query's error along its neighbour is nil, so the usual margin has room to spare. Keep the same.
        let room = (fixed.quantizer.distortion / distortion_of(&guesses)).clamp(1.0, 1.5);
        let mut best = (if is_forced { f32::INFINITY } else { surplus - LEAST_GAIN_NANOS }, None);
        let affordable = (0.8 * best.0 / tier_nanos) as usize;
        let tiers = most_tiers.min(if is_forced {
            MAX_DEPTH
        } else {
            affordable.min(MOST_AXES_BYTES / (parts * width))
        });
        if tiers == 0 {
            return Ok(fixed);
        }

        let (all_axes, mut few_rows) = (self.learn(tiers * parts, parts)?, Rows::new(width));
        few.iter().try_for_each(|direction| few_rows.push(Tid::DEAD, direction))?;
        let turned = axes::turn(&all_axes.panel_for(true), few_rows.iter());
        let turned: Vec<&[f32]> = turned.iter().map(Vec::as_slice).collect();
        for depth in 1..=tiers {
            let axes = Rows::from_records(all_axes.stride(), all_axes.records(0..depth * parts).to_vec());
            let quantizer = Quantizer::train_in_tiers(width, parts, depth, &turned);
            let mut learned = Encoder { quantizer, axes: Some(axes.panel_for(true)) };
            if self.codec.metric != Metric::Ip {
                let guesses = self.guesses(&neighbourhoods, &learned)?;
                let sum = |term: fn(&Guess) -> f32| {
                    guesses.iter().filter(|guess| guess.counts).map(term).sum::<f32>()
                };
                let bases = sum(|guess| guess.base).max(f32::MIN_POSITIVE);
                learned
                    .quantizer
                    .remainder
                    .fit(sum(|guess| guess.error) / bases, sum(|guess| guess.truth) / bases);
            }
            let guesses = self.guesses(&neighbourhoods, &learned)?;
            let distortion = (room * distortion_of(&guesses)).max(LEAST_DISTORTION);
            learned.quantizer.distortion = distortion;
            let nanos = self.surplus_nanos(&neighbourhoods, &guesses, distortion) + depth as f32 * tier_nanos;
            if nanos < best.0 {
                best = (nanos, Some((learned, axes)));
            } else if depth > 2 {
                break;
            }
        }
        let Some((mut learned, axes)) = best.1 else { return Ok(fixed) };
        learned.quantizer.axes = Some(axes::write(store, &axes)?);
        Ok(learned)
    }

    fn nearest_centroids(&self, records: &[u8]) -> Result<Vec<u32>> {
        kmeans::assign(records, self.sample.stride(), &self.centroids.panel(), self.job)
    }

    /// The standardized residuals of some of the sample, but for those that are zero.
    fn directions(&self, rows: std::ops::Range<usize>) -> Result<Vec<Vec<f32>>> {
        let direction = |(row, list): (usize, u32)| {
            let mut residual = vec![0.0; self.codec.width()];
            quantizer::residual_of(
                self.sample.get(row),
                &self.centroids.get(list as usize).decode(),
                &mut residual,
            );
            quantizer::standardize(&mut residual);
            residual.iter().any(|value| *value != 0.0).then_some(residual)
        };
        Ok(rows
            .clone()
            .zip(self.nearest_centroids(self.sample.records(rows))?)
            .filter_map(direction)
            .collect())
    }

    /// It learns from the sample's far end, so that the codebook sees how well the axes serve other rows.
    fn learn(&self, count: usize, parts: usize) -> Result<Rows> {
        let (width, len) = (self.codec.width(), self.sample.len());
        let wanted = (self.job.memory / 16 / width).clamp(FEWEST_TO_LEARN_FROM, MOST_TO_LEARN_FROM).min(len);
        let mut directions = Rows::new(width);
        for some in ranges(wanted, (1 << 18) / width) {
            let some = self.directions(len - some.end..len - some.start)?;
            some.iter().try_for_each(|direction| directions.push(Tid::DEAD, direction))?;
        }
        while directions.is_empty() || !directions.len().is_multiple_of(LANES) {
            directions.push(Tid::DEAD, &vec![0.0; width])?;
        }
        axes::learn(directions, count, parts, self.job)
    }

    fn neighbourhoods(&self) -> Result<Neighbourhoods> {
        let (sample, stride) = (self.sample, self.sample.stride());
        let len = sample.len().min((self.rows * LEAST_K / K as usize).max(20_000));
        let k = ((K * len as f32 / self.rows as f32).round() as usize).clamp(LEAST_K, K as usize);
        let trial = Trial::new(self.codec, Rows::from_records(stride, sample.records(0..QUERIES).to_vec()));
        self.job.for_each(ranges(len, Targets::capacity(sample.width())), |some| {
            let mut records = sample.records(some.clone()).to_vec();
            for (record, number) in records.chunks_exact_mut(stride).zip(some) {
                record[..Tid::BYTES].copy_from_slice(&Tid(number as u64).to_bytes());
            }
            trial.compare(0, &Rows::from_records(stride, records))
        })?;
        let centroids = self.centroids.panel();
        let near = self.job.map(0..QUERIES, |query| {
            let rows: Vec<usize> = trial
                .nearest(query)
                .iter()
                .take(DEPTH_OVER_K * k)
                .map(|entry| entry.tid.0 as usize)
                .collect();
            let records = rows.iter().map(|row| sample.records(*row..row + 1)).collect::<Vec<_>>().concat();
            let lists = kmeans::assign(&records, stride, &centroids, &Job::small())?;
            let entry = |(list, row)| (list, row, trial.queries[query].score(sample.get(row)));
            let mut near: Vec<_> = lists.into_iter().zip(rows).map(entry).collect();
            near.sort_unstable_by_key(|(list, row, _)| (*list, *row));
            Ok(near)
        })?;
        Ok(Neighbourhoods { trial, near, k })
    }

    fn guesses(
        &self,
        Neighbourhoods { trial, near, k }: &Neighbourhoods,
        encoder: &Encoder,
    ) -> Result<Vec<Guess>> {
        let is_product = self.codec.metric == Metric::Ip;
        let guesses = self.job.map(trial.queries.iter().zip(near), |(query, near)| {
            let mut truth: Vec<f32> = near.iter().map(|(.., score)| *score).collect();
            truth.sort_unstable_by(f32::total_cmp);
            let [kth, nearby] =
                [k - 1, 2 * K as usize].map(|at| truth.get(at).copied().unwrap_or(f32::INFINITY));
            let (tables, mut guesses, mut scores) = (encoder.tables(query), Vec::new(), [0.0; BLOCK_ROWS]);
            for members in near.chunk_by(|a, b| a.0 == b.0) {
                let centroid: Row = self.centroids.get(members[0].0 as usize);
                let rows = members.iter().map(|(_, row, _)| self.sample.get(*row));
                let (blocks, base) = (encoder.encode(rows, centroid, is_product).0, query.score(centroid));
                for ((terms, codes), members) in blocks.iter().zip(members.chunks(BLOCK_ROWS)) {
                    score_block(terms, codes, &tables.entries, tables.scale(0.0), 0.0, &mut scores);
                    for (((.., truth), score), factor) in members.iter().zip(scores).zip(terms.factor) {
                        guesses.push(Guess {
                            counts: *truth <= nearby,
                            truth: *truth,
                            base,
                            error: base + score - truth,
                            excess: tables.remainder.least(base + score, base) - kth,
                            by_distortion: 4.0 * factor * factor * if is_product { 1.0 } else { base },
                            by_rounding: (2.0 * factor * tables.rounding).powi(2),
                        });
                    }
                }
            }
            Ok(guesses)
        })?;
        Ok(guesses.into_iter().flatten().collect())
    }

    /// What a search spends on reading rows that turn out too far.
    fn surplus_nanos(&self, neighbourhoods: &Neighbourhoods, guesses: &[Guess], distortion: f32) -> f32 {
        let margin = |guess: &Guess| {
            deviations_for(MISS) * (guess.by_distortion * distortion * distortion + guess.by_rounding).sqrt()
        };
        let read = guesses.iter().filter(|guess| guess.excess <= margin(guess)).count();
        let width = self.codec.width() as f32;
        // A wide vector is stored out of line.
        let each = match self.options.is_compact {
            false => 80.0 + width / 8.0,
            true if width <= 500.0 => 450.0 + width / 2.0,
            true => 2000.0 + width,
        };
        (read as f32 / (QUERIES * neighbourhoods.k) as f32 - 1.0).max(0.0) * K * each
    }
}

/// The mean square of the variances along the principal axes, which is 1 where all directions are alike.
fn unevenness(directions: &[Vec<f32>]) -> f64 {
    let some = &directions[..directions.len().min(96)];
    let pairs = some.iter().enumerate().flat_map(|(at, a)| some[..at].iter().map(move |b| (a, b)));
    let sum: f64 = pairs.clone().map(|(a, b)| exact::dot(a, b).powi(2) / a.len() as f64).sum();
    sum / pairs.count().max(1) as f64
}

/// The distortion that explains the errors. Each row counts alike, however long its residual.
fn distortion_of(guesses: &[Guess]) -> f32 {
    let telling = || guesses.iter().filter(|guess| guess.counts && guess.by_distortion > guess.by_rounding);
    let sum: f32 =
        telling().map(|guess| (guess.error.powi(2) - guess.by_rounding) / guess.by_distortion).sum();
    (sum / telling().count() as f32).max(1e-6).sqrt()
}
