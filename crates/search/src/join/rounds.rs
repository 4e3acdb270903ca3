//! Decides how far the queries go into the lists, round after round, until the recall is reached.
//!
//! The index's own calibration holds if the queries are like its rows and the targets are spread evenly
//! over its lists. Both are tested. Where either fails, a sample of the queries calibrates the rest.

use super::choices::{Choices, Reach};
use super::compare::{Reader, Scoring};
use super::confidence::rows_to_take;
use super::product::Scorer;
use super::verify::Side;
use super::{Report, Settings};
use crate::Result;
use crate::codec::{Codec, Metric};
use crate::ivfpq::calibration::{Calibration, LIST_MISS_SHARE, tolls_of};
use crate::ivfpq::directory::Directory;
use crate::ivfpq::route::Router;
use crate::job::Job;
use crate::query::{Caution, Query};
use crate::shortlist::Shortlists;
use std::time::{Duration, Instant};

/// So many true neighbours measure a recall of 0.95 to about 0.005.
const SAMPLE_NEIGHBOURS: usize = 2000;
/// If the queries' nearest centroids differ by more from the rows', the index's calibration is not theirs.
const ALIKE: f32 = 0.12;
/// What is left of the time before a deadline for verifying and returning one row, besides its size.
const NANOS_PER_ANSWER: f64 = 900.0;

pub struct Rounds<'a> {
    reader: Reader<'a>,
    router: Router,
    queries: &'a [Query],
    everyone: Vec<u32>,
    settings: &'a Settings,
    job: &'a Job<'a>,
    scorer: Option<Scorer>,
    shortlists: Shortlists,
    taken: Choices,
    /// The rows that count in each list, and how many of them all are targets.
    sizes: Vec<u32>,
    targets: f64,
}

impl<'a> Rounds<'a> {
    pub fn new(
        side: &'a Side,
        codec: &'a Codec,
        queries: &'a [Query],
        settings: &'a Settings,
        depth: usize,
        job: &'a Job,
    ) -> Result<Rounds<'a>> {
        let (store, selection) = (side.index.store(), side.selection);
        let directory = Directory::read(store, codec)?;
        let sizes: Vec<u32> = (0..directory.len()).map(directory.sizes()).collect();
        let scorer = || {
            Ok::<_, crate::Error>(Scorer::new(
                &directory.model.quantizer,
                directory.contents(store)?.centroids,
                queries,
                settings,
            ))
        };
        Ok(Rounds {
            router: directory.router(store, codec.metric == Metric::Ip)?,
            queries,
            everyone: (0..queries.len() as u32).collect(),
            settings,
            job,
            scorer: settings.uses_product_codes().then(scorer).transpose()?,
            shortlists: empty_shortlists(depth, queries, settings, job),
            taken: Choices::none(queries.len()),
            targets: selection.map_or(total(&sizes), |selection| selection.len() as f64),
            reader: Reader { store, codec, counts: vec![None; sizes.len()], directory, selection },
            sizes,
        })
    }

    pub fn run(mut self, report: &mut Report) -> Result<Shortlists> {
        report.codes = Some(self.scorer.as_ref().map_or("int8", Scorer::name));
        let stored = self.reader.directory.model.calibration.clone();
        match stored.filter(|_| !self.settings.is_exact() && !self.queries.is_empty()) {
            _ if self.settings.alpha.is_some() && !self.settings.is_exact() => drop(self.take(-1.0, report)?),
            Some(stored) => self.take_for_recall(&stored, report)?,
            None => {
                self.take(f32::INFINITY, report)?;
                report.estimated_recall = Some(1.0);
            }
        }
        Ok(self.shortlists)
    }

    fn take_for_recall(&mut self, stored: &Calibration, report: &mut Report) -> Result<()> {
        let miss = (1.0 - self.settings.recall) * if self.scorer.is_some() { LIST_MISS_SHARE } else { 0.95 };
        // The targets' mean rank among all the rows is that of this many nearest rows, and it scatters more.
        let (k, rows_per_target) = (self.settings.k as f64, (total(&self.sizes) / self.targets).max(1.0));
        let rank = ((k + 2.0) * rows_per_target - 2.0) as f32;
        let (mut toll, mut start, mut pairs) = (stored.budget(rank, miss), Instant::now(), 0);
        let mut is_stored = self.queries_are_like_rows(stored.typical_nearest);
        if is_stored {
            pairs = self.take(toll, report)?;
        }
        // Under a deadline the clock decides, and there may be no time to measure.
        if !(is_stored && self.targets_are_spread()) && self.settings.deadline.is_none() {
            (toll, is_stored) = (self.calibrate(miss, report)?, false);
        }
        if !is_stored {
            start = Instant::now();
            pairs = self.take(toll, report)?;
        }
        let (mut round_time, mut round_pairs) = (start.elapsed(), pairs);
        while let Some(time) = self.time_left().filter(|time| *time > round_time / 2 && toll.is_finite()) {
            // Pairs grow no faster than the toll, and a larger round is no slower for each of them.
            let affordable = round_pairs as f64 * (time.as_secs_f64() / round_time.as_secs_f64() - 0.3);
            toll = (toll + 1.0) * (1.0 + affordable / pairs.max(1) as f64).min(30.0) as f32;
            toll = if pairs as f64 + affordable >= self.targets * self.queries.len() as f64 {
                f32::INFINITY
            } else {
                toll
            };
            start = Instant::now();
            round_pairs = self.take(toll, report)?.max(1);
            (round_time, pairs) = (start.elapsed(), pairs + round_pairs);
        }
        let miss = if self.settings.deadline.is_some() { stored.miss(rank, toll) } else { miss };
        report.estimated_recall = Some(if toll.is_finite() { 1.0 - miss } else { 1.0 });
        Ok(())
    }

    fn time_left(&self) -> Option<Duration> {
        let each = NANOS_PER_ANSWER + 2.0 * self.reader.codec.width() as f64;
        let reserve = Duration::from_nanos((each * (self.queries.len() * self.settings.k) as f64) as u64);
        Some(self.settings.deadline?.saturating_duration_since(Instant::now() + reserve))
    }

    /// Every query takes the lists up to `toll`, and more until they likely hold `alpha * k` targets. Those
    /// whose lists did not go round again with `alpha` doubled. Returns the number of pairs.
    fn take(&mut self, toll: f32, report: &mut Report) -> Result<usize> {
        let (settings, rows) = (self.settings, total(&self.sizes));
        let wanted = settings.alpha.unwrap_or(2.0) as f64 * settings.k as f64;
        let (mut todo, mut pairs) = (self.everyone.clone(), 0);
        let width = self.reader.codec.width();
        let caution = if settings.is_exact() { Caution::CERTAIN } else { Caution::deviations(2.0, width) };
        let scoring = self.scorer.as_ref().map_or(Scoring::Int8(caution), Scoring::Product);
        for round in 0.. {
            let enough = rows_to_take(rows, self.targets, wanted * 2f64.powi(round), settings.confidence);
            let reach = if enough < rows { Reach { toll, rows: enough } } else { Reach::ALL };
            let choose =
                || self.taken.extend(&self.router, self.queries, &todo, &self.sizes, reach, self.job);
            let choices = report.timed("choose lists", choose)?;
            pairs += report.timed("compare codes", || {
                self.reader.compare(self.queries, &choices, scoring, &self.shortlists, self.job)
            })?;
            // With no filter, the lists' sizes have left nothing to chance but dead rows, which verifying finds.
            if reach.toll == f32::INFINITY || self.reader.selection.is_none() {
                break;
            }
            let held = self.taken.held(|list| self.reader.targets_in(list));
            todo.retain(|query| (held[*query as usize] as f64) < wanted);
            report.fell_short += if round == 0 { todo.len() } else { 0 };
            if todo.is_empty() {
                break;
            }
        }
        report.compared += pairs;
        Ok(pairs)
    }

    fn queries_are_like_rows(&self, typical_nearest: f32) -> bool {
        let some: Vec<u32> =
            self.everyone.iter().copied().step_by(self.queries.len().div_ceil(192)).collect();
        let mut nearest = Vec::new();
        self.router.for_each(self.queries, &some, |_, mut route| {
            nearest.extend(route.next(|_| 1).and(route.nearest()))
        });
        let count = nearest.len() as f32;
        let mean = nearest.iter().sum::<f32>() / count;
        let chance = 2.0 * nearest.iter().map(|nearest| (nearest - mean).powi(2)).sum::<f32>().sqrt() / count;
        (mean - typical_nearest).abs() <= ALIKE * typical_nearest + chance
    }

    /// Whether the lists read so far hold their share of the targets, give or take chance (a chi-squared test).
    fn targets_are_spread(&self) -> bool {
        let counts = || self.reader.counts.iter().flatten().filter(|count| count.rows > 0);
        let (rows, targets) = counts()
            .fold((0.0, 0.0), |sums, count| (sums.0 + count.rows as f64, sums.1 + count.targets as f64));
        let (share, lists) = (targets / rows, counts().count() as f64);
        let stray =
            |rows: f64, targets: f64| (targets - share * rows).powi(2) / (rows * share * (1.0 - share));
        let spread =
            counts().map(|count| stray(count.rows as f64, count.targets as f64)).sum::<f64>() / lists;
        let expected = (self.targets / total(&self.sizes)).min(1.0);
        share > 0.7 * expected && (share > 0.98 || spread < 1.5 + 4.0 * (2.0 / lists).sqrt())
    }

    /// Finds the true neighbours of a sample of the queries, and returns the toll that would have found all
    /// but the share `miss` of them. From here on, tolls count targets and not rows.
    fn calibrate(&mut self, miss: f32, report: &mut Report) -> Result<f32> {
        let (start, k, queries) = (Instant::now(), self.settings.k, self.queries);
        let size = (SAMPLE_NEIGHBOURS / k).clamp(200, 800);
        if queries.len() <= 2 * size {
            return Ok(f32::INFINITY);
        }
        let mut sample = fastrand::Rng::with_seed(0).choose_multiple(0..queries.len() as u32, size);
        sample.sort_unstable();
        let truth = empty_shortlists(k, queries, self.settings, self.job);
        let choices = Choices::none(queries.len()).extend(
            &self.router,
            queries,
            &sample,
            &self.sizes,
            Reach::ALL,
            self.job,
        )?;
        self.reader.compare(queries, &choices, Scoring::Int8(Caution::NONE), &truth, self.job)?;
        self.sizes = (0..self.sizes.len()).map(|list| self.reader.targets_in(list)).collect();
        self.targets = total(&self.sizes);

        let (sizes, router) = (&self.sizes, &self.router);
        let tolls_for = |some: &[u32]| {
            let mut tolls = Vec::new();
            router.for_each(queries, some, |query, mut route| {
                let entries = truth.entries(query);
                tolls.extend(tolls_of(&entries[..entries.len().min(k)], &mut route, sizes.len(), |list| {
                    sizes[list]
                }));
            });
            Ok(tolls)
        };
        let mut tolls = self.job.map(sample.chunks(24), tolls_for)?.concat();
        tolls.sort_unstable_by(f32::total_cmp);
        report.spent("calibrate", start);
        // Too few misses, as at a very high recall or under a tight `max_distance`, say nothing about the rest.
        let misses = (tolls.len() as f32 * miss) as usize;
        Ok(if misses < 5 { f32::INFINITY } else { tolls[tolls.len() - 1 - misses] })
    }
}

fn total(sizes: &[u32]) -> f64 {
    sizes.iter().map(|size| *size as f64).sum()
}

fn empty_shortlists(depth: usize, queries: &[Query], settings: &Settings, job: &Job) -> Shortlists {
    Shortlists::new(
        depth,
        job.memory / 4,
        queries.iter().map(|query| query.gauge.score(settings.max_distance)),
    )
}
