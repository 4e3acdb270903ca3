//! The join through an ivfpq index: each query picks lists, and each list is read once for all its queries.

use super::confidence::rows_to_take;
use super::product::{CodedTargets, Scorer};
use super::queries::Coded;
use super::verify::{Selection, Side};
use super::{Answers, JoinMethod, Queries, Report, Settings};
use crate::codec::{Codec, Uncoded};
use crate::index::{Bag, Found, Retries};
use crate::ivfpq::calibration::{LIST_MISS_SHARE, toll_missing, tolls_of};
use crate::ivfpq::directory::Directory;
use crate::job::Job;
use crate::query::{Caution, Query};
use crate::shortlist::{Entry, Shortlists, Targets};
use crate::store::Store;
use crate::{Result, Tid};
use std::sync::Arc;
use std::time::Instant;
use vector_ann_kernels::set_bits;

/// Queries are routed in groups of one word of bits.
const GROUP: usize = 32;
/// So many true neighbours measure a recall of 0.95 to about 0.005.
const SAMPLE_NEIGHBOURS: usize = 2000;
/// If the queries' nearest centroids differ by more from the rows', the index's calibration is not theirs.
const ALIKE: f32 = 0.12;

/// How many of the queries are compared with every target, to calibrate the others.
pub fn sample_size(k: usize) -> usize {
    (SAMPLE_NEIGHBOURS / k).clamp(200, 800)
}

/// Answers what it can, and returns the other queries: those without a code, or with too many dead candidates.
pub fn join(
    side: &mut Side,
    queries: &Queries,
    todo: Vec<u32>,
    settings: &Settings,
    answers: &mut Answers,
    job: &Job,
    report: &mut Report,
) -> Result<Vec<u32>> {
    let Some(codec) = side.index.codec() else { return Ok(todo) };
    let (mut todo, mut left) = (todo, Vec::new());
    // A second, deeper round is for a table with many dead rows.
    for depth in
        [1.0, 8.0].map(|times| (times * settings.pvf.unwrap_or(1.0) * settings.k as f32).ceil() as usize)
    {
        let coded = report.timed("encode queries", || queries.encode(codec, &todo, job))?;
        let shortlists = Retries::default().run(side.index.store(), || {
            Scan::new(side, codec, &coded.queries, settings, depth, job)?.run(report)
        })?;
        let start = Instant::now();
        todo = verify(side, queries, &coded, &shortlists, settings, answers, report)?;
        report.spent("verify", start);
        report.used("lists", coded.numbers.len() - todo.len());
        left.extend(coded.uncoded.iter().map(|(query, _)| query));
        if todo.len() < 256 || todo.len() * Shortlists::bytes_per_query(8 * depth) > job.memory / 2 {
            break;
        }
    }
    left.append(&mut todo);
    Ok(left)
}

/// Returns the queries whose shortlists did not settle their answers.
fn verify(
    side: &mut Side,
    queries: &Queries,
    coded: &Coded,
    shortlists: &Shortlists,
    settings: &Settings,
    answers: &mut Answers,
    report: &mut Report,
) -> Result<Vec<u32>> {
    let mut remote = side.index.bag(Bag::Uncoded(Uncoded::Remote))?;
    remote.retain(|tid| side.may_be_target(*tid));
    let (mut candidates, mut missing) = (Vec::new(), Vec::new());
    for at in 0..coded.queries.len() {
        let entries = shortlists.entries(at);
        missing.push(entries.len() + remote.len());
        candidates.try_reserve(missing[at])?;
        candidates.extend(entries.iter().map(|entry| (entry.tid, (at as u32, entry.score))));
        candidates.extend(remote.iter().map(|tid| (*tid, (at as u32, f32::NAN))));
    }
    report.verified += candidates.len();
    let mut found: Vec<Vec<Found>> = missing.iter().map(|count| Vec::with_capacity(*count)).collect();
    side.verify(candidates, |(at, score), key, vector| {
        let at = at as usize;
        let distance = if settings.method == JoinMethod::Pq && !score.is_nan() {
            coded.queries[at].gauge.distance(score)
        } else {
            settings.metric.distance(vector, queries.get(coded.numbers[at]))
        };
        missing[at] = missing[at].saturating_sub(1);
        crate::error::push(&mut found[at], Found { distance, tid: key })
    })?;

    let mut left = Vec::new();
    for (at, found) in found.into_iter().enumerate() {
        // A dead candidate has kept live ones off the shortlist, unless enough others are within its limit.
        let within =
            |row: &&Found| coded.queries[at].gauge.score(row.distance).next_down() <= shortlists.limit(at);
        let is_settled = match missing[at] {
            0 => found.len() >= settings.k || settings.max_distance < f64::INFINITY,
            _ if settings.uses_product_codes() => found.len() >= settings.k,
            _ => found.iter().filter(within).count() >= settings.k,
        };
        if is_settled { answers.offer(coded.numbers[at], found)? } else { left.push(coded.numbers[at]) }
    }
    Ok(left)
}

enum Piece {
    Int8(Arc<Targets>),
    Product(CodedTargets),
}

/// For each group of queries and each list, a bit for each query that takes the list.
type Choices = Vec<Vec<u32>>;

struct Scan<'a> {
    store: &'a dyn Store,
    selection: Option<&'a Selection>,
    codec: &'a Codec,
    queries: &'a [Query],
    settings: &'a Settings,
    job: &'a Job<'a>,
    directory: Directory,
    centroids: Vec<u8>,
    shortlists: Shortlists,
    /// The targets in each list that has been read, and the panels that there was room to keep.
    counts: Vec<Option<u32>>,
    kept: Vec<Option<Vec<Arc<Targets>>>>,
    room: usize,
}

impl<'a> Scan<'a> {
    fn new(
        side: &'a Side,
        codec: &'a Codec,
        queries: &'a [Query],
        settings: &'a Settings,
        depth: usize,
        job: &'a Job,
    ) -> Result<Scan<'a>> {
        let store = side.index.store();
        let directory = Directory::read(store, codec)?;
        let shortlists =
            Shortlists::new(depth, queries.iter().map(|query| query.gauge.score(settings.max_distance)));
        let (centroids, lists) = (directory.panel(store)?, directory.len());
        let (counts, kept) = (vec![None; lists], vec![None; lists]);
        Ok(Scan {
            store,
            selection: side.selection,
            codec,
            queries,
            settings,
            job,
            directory,
            centroids,
            shortlists,
            counts,
            kept,
            room: 0,
        })
    }

    fn run(mut self, report: &mut Report) -> Result<Shortlists> {
        let (settings, everyone) = (self.settings, 0..self.queries.len() as u32);
        let scorer = settings
            .uses_product_codes()
            .then(|| Scorer::new(&self.directory.model.quantizer, self.queries, settings));
        let scorer = scorer.transpose()?;
        report.codes = Some(scorer.as_ref().map_or("int8", Scorer::name));
        let mut todo: Vec<u32> = everyone.collect();
        let budget = match self.directory.model.calibration.clone() {
            _ if settings.is_exact() || todo.is_empty() => f32::INFINITY,
            _ if settings.alpha.is_some() => -1.0,
            None => f32::INFINITY,
            Some(stored)
                if self.selection.is_none() && self.queries_are_like_rows(stored.typical_nearest) =>
            {
                stored.budget(settings.k as f32, self.miss())
            }
            Some(_) => self.calibrate(&mut todo, scorer.is_none(), report)?,
        };
        report.estimated_recall =
            (budget >= 0.0).then(|| if budget.is_finite() { 1.0 - self.miss() } else { 1.0 });

        // Where the targets in each list have been counted, there is nothing left to chance.
        let sizes: Vec<u32> = (0..self.counts.len())
            .map(|list| self.counts[list].unwrap_or(self.directory.sizes()(list)))
            .collect();
        let rows = sizes.iter().map(|size| *size as f64).sum();
        let targets = self
            .selection
            .filter(|_| self.counts[0].is_none())
            .map_or(rows, |selection| selection.len() as f64);
        let wanted = settings.alpha.unwrap_or(2.0) as f64 * settings.k as f64;
        let mut taken: Choices = vec![Vec::new(); self.queries.len().div_ceil(GROUP)];
        for round in 0.. {
            let least_rows = rows_to_take(rows, targets, wanted * 2f64.powi(round), settings.confidence);
            let budget = if least_rows < rows { budget } else { f32::INFINITY };
            let choices = report
                .timed("choose lists", || self.choose(&todo, &sizes, budget, least_rows, &mut taken))?;
            let start = Instant::now();
            report.compared += self.compare(&choices, scorer.as_ref(), None)?;
            report.spent("compare codes", start);
            todo = if budget.is_finite() { self.short_of(wanted, &todo, &taken) } else { Vec::new() };
            report.fell_short += if round == 0 { todo.len() } else { 0 };
            if todo.is_empty() {
                break;
            }
        }
        Ok(self.shortlists)
    }

    fn miss(&self) -> f32 {
        (1.0 - self.settings.recall) * if self.settings.uses_product_codes() { LIST_MISS_SHARE } else { 0.95 }
    }

    fn queries_are_like_rows(&self, typical_nearest: f32) -> bool {
        let nearest = |query| {
            let mut route = self.directory.route_in(&self.centroids, query);
            route.next(|_| 1);
            route.nearest().unwrap_or(0.0)
        };
        let nearest: Vec<f32> =
            self.queries.iter().step_by(self.queries.len().div_ceil(256)).map(nearest).collect();
        let count = nearest.len() as f32;
        let mean = nearest.iter().sum::<f32>() / count;
        let chance = 2.0 * nearest.iter().map(|nearest| (nearest - mean).powi(2)).sum::<f32>().sqrt() / count;
        (mean - typical_nearest).abs() <= ALIKE * typical_nearest + chance
    }

    /// Finds the true neighbours of a sample of the queries, and returns the toll that would have found
    /// enough of them. With `is_final`, those neighbours are the sample's answers, and it leaves `todo`.
    fn calibrate(&mut self, todo: &mut Vec<u32>, is_final: bool, report: &mut Report) -> Result<f32> {
        let (start, k) = (Instant::now(), self.settings.k);
        if is_final && todo.len() <= 3 * sample_size(k) / 2 {
            return Ok(f32::INFINITY);
        }
        let mut rng = fastrand::Rng::with_seed(0);
        let mut sample = rng.choose_multiple(todo.iter().copied(), sample_size(k));
        sample.sort_unstable();
        let limits = self.queries.iter().map(|query| query.gauge.score(self.settings.max_distance));
        let apart = (!is_final).then(|| Shortlists::new(k, limits));
        let mut choices = vec![Vec::new(); self.queries.len().div_ceil(GROUP)];
        for query in sample.iter().map(|query| *query as usize) {
            choices[query / GROUP].resize(self.counts.len(), 0);
            choices[query / GROUP].iter_mut().for_each(|takers| *takers |= 1 << (query % GROUP));
        }
        self.room = if is_final { self.job.memory / 4 } else { 0 };
        report.compared += self.compare(&choices, None, apart.as_ref())?;
        self.room = 0;

        let (truth, counts, directory) =
            (apart.as_ref().unwrap_or(&self.shortlists), &self.counts, &self.directory);
        let (queries, centroids) = (self.queries, &self.centroids);
        let tolls_for = |query: &u32| {
            let (entries, mut route) =
                (truth.entries(*query as usize), directory.route_in(centroids, &queries[*query as usize]));
            tolls_of(&entries[..entries.len().min(k)], &mut route, counts.len(), |list| {
                counts[list].unwrap_or(0)
            })
        };
        let mut tolls = self
            .job
            .map(sample.chunks(GROUP), |some| Ok(some.iter().flat_map(tolls_for).collect::<Vec<_>>()))?
            .concat();
        tolls.sort_unstable_by(f32::total_cmp);
        if is_final {
            todo.retain(|query| sample.binary_search(query).is_err());
        }
        report.spent("calibrate", start);
        // Too few neighbours, as under a tight `max_distance`, say nothing about the rest.
        Ok(if tolls.len() as f32 * self.miss() < 5.0 {
            f32::INFINITY
        } else {
            toll_missing(&tolls, self.miss())
        })
    }

    /// The lists within `budget`, and more until they hold `least_rows`, less those `taken` before.
    fn choose(
        &self,
        todo: &[u32],
        sizes: &[u32],
        budget: f32,
        least_rows: f64,
        taken: &mut Choices,
    ) -> Result<Choices> {
        let (directory, centroids, queries) = (&self.directory, &self.centroids, self.queries);
        let choose = |(group, taken): (usize, &mut Vec<u32>)| {
            let members = &todo[todo.partition_point(|query| (*query as usize) < group * GROUP)..];
            let mut choices = Vec::new();
            for query in
                members.iter().map(|query| *query as usize).take_while(|query| query / GROUP == group)
            {
                choices.resize(sizes.len(), 0u32);
                let bit = 1 << (query % GROUP);
                if budget == f32::INFINITY {
                    choices.iter_mut().for_each(|takers| *takers |= bit);
                    continue;
                }
                let (mut route, mut rows) = (directory.route_in(centroids, &queries[query]), 0.0);
                while let Some(stop) =
                    route.next(|list| sizes[list]).filter(|stop| stop.toll <= budget || rows < least_rows)
                {
                    choices[stop.list] |= bit;
                    rows += sizes[stop.list] as f64;
                }
            }
            taken.resize(taken.len().max(choices.len()), 0);
            for (takers, taken) in choices.iter_mut().zip(taken) {
                (*takers, *taken) = (*takers & !*taken, *takers | *taken);
            }
            Ok(choices)
        };
        self.job.map(taken.iter_mut().enumerate(), choose)
    }

    /// The queries of `todo` whose lists held fewer than `wanted` targets.
    fn short_of(&self, wanted: f64, todo: &[u32], taken: &Choices) -> Vec<u32> {
        let mut held = vec![0u32; taken.len() * GROUP];
        for (held, taken) in held.chunks_mut(GROUP).zip(taken) {
            for (takers, count) in taken.iter().zip(&self.counts).filter(|(takers, _)| **takers != 0) {
                set_bits(*takers)
                    .for_each(|query| held[query] = held[query].saturating_add(count.unwrap_or(0)));
            }
        }
        todo.iter().copied().filter(|query| (held[*query as usize] as f64) < wanted).collect()
    }

    /// Reads each chosen list and scores it for its queries. Returns the number of pairs.
    fn compare(
        &mut self,
        choices: &Choices,
        scorer: Option<&Scorer>,
        apart: Option<&Shortlists>,
    ) -> Result<usize> {
        let Scan { store, selection, codec, queries, settings, job, directory, counts, kept, room, .. } =
            self;
        let (queries, shortlists, mut pairs) = (*queries, apart.unwrap_or(&self.shortlists), 0);
        let centroids = scorer.map(|_| directory.contents(*store)).transpose()?.map(|lists| lists.centroids);
        let caution =
            if settings.is_exact() { Caution::CERTAIN } else { Caution::deviations(2.5, codec.width()) };
        let mut takers: Vec<u32> = vec![0; counts.len()];
        choices
            .iter()
            .for_each(|group| takers.iter_mut().zip(group).for_each(|(sum, bits)| *sum += bits.count_ones()));

        let read = |submit: &mut dyn FnMut((usize, Piece))| {
            let is_target =
                |tid: Tid| selection.is_none_or(|selection| selection.rows.position(tid).is_some());
            for (at, list) in directory.lists().enumerate().filter(|(at, _)| takers[*at] > 0) {
                let mut count = 0;
                if let Some(centroids) = &centroids {
                    let targets = CodedTargets::read(
                        *store,
                        codec,
                        &directory.model.quantizer,
                        (list, centroids.get(at)),
                        is_target,
                    )?;
                    count = targets.len();
                    submit((at, Piece::Product(targets)));
                } else {
                    let mut panels = kept[at].take().unwrap_or_default();
                    if panels.is_empty() && counts[at] != Some(0) {
                        panels = list.targets(*store, codec, is_target)?.into_iter().map(Arc::new).collect();
                    }
                    for targets in &panels {
                        count += targets.len();
                        submit((at, Piece::Int8(targets.clone())));
                    }
                    if let Some(left) = room.checked_sub(panels.iter().map(|targets| targets.bytes()).sum()) {
                        (*room, kept[at]) = (left, Some(panels));
                    }
                }
                counts[at] = Some(count as u32);
                pairs += count * takers[at] as usize;
            }
            Ok(())
        };
        job.feed(read, |(list, piece)| {
            let mut chosen = Vec::with_capacity(takers[list] as usize);
            for (group, bits) in
                choices.iter().enumerate().filter_map(|(group, lists)| Some((group, *lists.get(list)?)))
            {
                chosen.extend(set_bits(bits).map(|query| (group * GROUP + query) as u32));
            }
            match (piece, scorer.zip(centroids.as_ref())) {
                (Piece::Product(targets), Some((scorer, centroids))) => {
                    scorer.compare(&targets, centroids.get(list), queries, &chosen, shortlists)
                }
                (Piece::Int8(targets), _) => {
                    let offer =
                        |query, _, entry| shortlists.offer(query, Entry { list: list as u32, ..entry });
                    targets.compare(queries, &chosen, caution, |query| shortlists.limit(query), offer)
                }
                (Piece::Product(_), None) => unreachable!("product codes are read for a scorer"),
            }
        })?;
        Ok(pairs)
    }
}
