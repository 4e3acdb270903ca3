//! Decides how far the queries go into the lists, round after round, until the recall is reached.
//!
//! The index's own calibration holds if the queries are like its rows and the targets are spread evenly
//! over its lists. Both are tested. Where either fails, a sample of the queries calibrates the rest.

use super::choices::{Choices, Reach};
use super::compare::{Reader, Scoring};
use super::confidence::rows_to_take;
use super::pace::Pace;
use super::product::Scorer;
use super::settings::LEAST_RECALL;
use super::verify::Side;
use super::{Report, Settings};
use crate::Result;
use crate::codec::{Codec, Metric};
use crate::ivfpq::calibration::{Calibration, LIST_MISS_SHARE, tolls_of};
use crate::ivfpq::directory::Directory;
use crate::ivfpq::quantizer::Encoder;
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
const NANOS_PER_ANSWER: f64 = 450.0;

pub struct Rounds<'a> {
    reader: Reader<'a>,
    router: Router,
    queries: &'a [Query],
    everyone: Vec<u32>,
    settings: &'a Settings,
    job: &'a Job<'a>,
    scorer: Option<Scorer>,
    is_compact: bool,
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
                Encoder::load(store, &directory.model.quantizer, codec.width())?,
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
            scorer: (settings.uses_product_codes() || side.index.is_compact()).then(scorer).transpose()?,
            is_compact: side.index.is_compact(),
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
            _ if self.settings.alpha.is_some() && !self.settings.is_exact() => self.take(-1.0, report)?,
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
        // Under a deadline the clock decides, and there may be no time to measure.
        if let Some(deadline) = self.deadline_of_lists() {
            let miss = self.take_until(deadline, stored, rank, miss, report)?;
            report.estimated_recall = Some(1.0 - miss);
            return Ok(());
        }
        let (mut toll, is_alike) =
            (stored.budget(rank, miss), self.queries_are_like_rows(stored.typical_nearest));
        if is_alike {
            self.take(toll, report)?;
        }
        if !(is_alike && self.targets_are_spread()) {
            toll = self.calibrate(miss, report)?;
            self.take(toll, report)?;
        }
        report.estimated_recall = Some(if toll.is_finite() { 1.0 - miss } else { 1.0 });
        Ok(())
    }

    /// Leaves time for verifying and returning the rows.
    fn deadline_of_lists(&self) -> Option<Instant> {
        let each = NANOS_PER_ANSWER + 1.3 * self.reader.codec.width() as f64;
        let reserve = Duration::from_nanos((each * (self.queries.len() * self.settings.k) as f64) as u64);
        let now = Instant::now();
        Some(now + self.settings.deadline?.saturating_duration_since(now + reserve))
    }

    /// Aims for `miss` at first, and for less while time is left. Returns the share that it has missed.
    fn take_until(
        &mut self,
        deadline: Instant,
        stored: &Calibration,
        rank: f32,
        miss: f32,
        report: &mut Report,
    ) -> Result<f32> {
        let missing = |toll: f32| if toll.is_finite() { stored.miss(rank, toll) } else { 0.0 };
        let (mut reached, mut toll) = (stored.budget(rank, 1.0 - LEAST_RECALL), stored.budget(rank, miss));
        let (mut needed, mut pairs) =
            (self.choose(None, Reach { toll: reached, rows: self.rows_for(0) }, report)?, 0);
        loop {
            let start = Instant::now();
            let optional = self.choose(None, Reach { toll, rows: 0.0 }, report)?;
            let mut pace = Pace::new(&needed, &optional, &self.sizes, deadline);
            let round_pairs = self.compare(&needed, Some((&optional, &mut pace)), report)?.max(1);
            let (left, took) = (deadline.saturating_duration_since(Instant::now()), start.elapsed());
            if pace.skipped() > 0.0 || left < took / 3 || toll.is_infinite() {
                self.make_up_shortfall(report)?;
                return Ok(missing(toll) + pace.skipped() * (missing(reached) - missing(toll)));
            }
            // Pairs grow no faster than the toll, and a larger round is no slower for each of them.
            let affordable = round_pairs as f64 * left.div_duration_f64(took);
            (needed, reached, pairs) = (Choices::none(self.queries.len()), toll, pairs + round_pairs);
            toll = if pairs as f64 + affordable >= self.targets * self.queries.len() as f64 {
                f32::INFINITY
            } else {
                (toll + 1.0) * (1.0 + affordable / pairs as f64).min(30.0) as f32
            };
        }
    }

    /// Every query takes the lists up to `toll`, and more until they hold `alpha * k` targets.
    fn take(&mut self, toll: f32, report: &mut Report) -> Result<()> {
        let choices = self.choose(None, Reach { toll, rows: self.rows_for(0) }, report)?;
        self.compare(&choices, None, report)?;
        if toll.is_finite() { self.make_up_shortfall(report) } else { Ok(()) }
    }

    /// The rows that are likely to hold `alpha * k` targets, after so many doublings of `alpha`.
    fn rows_for(&self, doublings: i32) -> f64 {
        let wanted = self.wanted() * 2f64.powi(doublings);
        rows_to_take(total(&self.sizes), self.targets, wanted, self.settings.confidence)
    }

    fn wanted(&self) -> f64 {
        self.settings.alpha.unwrap_or(2.0) as f64 * self.settings.k as f64
    }

    /// Queries whose lists held too few targets go round again, with `alpha` doubled each time.
    fn make_up_shortfall(&mut self, report: &mut Report) -> Result<()> {
        // With no filter, the lists' sizes have left nothing to chance but dead rows, which verifying finds.
        let mut todo = if self.reader.selection.is_some() { self.everyone.clone() } else { return Ok(()) };
        for doublings in 1.. {
            let held = self.taken.held(|list| self.reader.targets_in(list));
            todo.retain(|query| (held[*query as usize] as f64) < self.wanted());
            if todo.is_empty() || self.rows_for(doublings - 1) >= total(&self.sizes) {
                break;
            }
            report.fell_short += if doublings == 1 { todo.len() } else { 0 };
            let choices =
                self.choose(Some(&todo), Reach { toll: -1.0, rows: self.rows_for(doublings) }, report)?;
            self.compare(&choices, None, report)?;
        }
        Ok(())
    }

    /// The lists within `reach` that `some` of the queries, or else all, have not taken yet.
    fn choose(&mut self, some: Option<&[u32]>, reach: Reach, report: &mut Report) -> Result<Choices> {
        let reach = if reach.rows < total(&self.sizes) { reach } else { Reach::ALL };
        let some = some.unwrap_or(&self.everyone);
        report.timed("choose lists", || {
            self.taken.extend(&self.router, self.queries, some, &self.sizes, reach, self.job)
        })
    }

    /// Returns the number of pairs.
    fn compare(
        &mut self,
        choices: &Choices,
        pace: Option<(&Choices, &mut Pace)>,
        report: &mut Report,
    ) -> Result<usize> {
        let width = self.reader.codec.width();
        let caution =
            if self.settings.is_exact() { Caution::CERTAIN } else { Caution::deviations(2.0, width) };
        let scoring = self.scorer.as_ref().map_or(Scoring::Int8(caution), Scoring::Product);
        let compare =
            || self.reader.compare(self.queries, choices, pace, scoring, &self.shortlists, self.job);
        let pairs = report.timed("compare codes", compare)?;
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
        // The rows that product codes take for the nearest lie in much the same lists as the true ones.
        let coarse = self.scorer.as_ref().filter(|_| self.is_compact);
        let scoring = coarse.map_or(Scoring::Int8(Caution::NONE), Scoring::Product);
        self.reader.compare(queries, &choices, None, scoring, &truth, self.job)?;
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
