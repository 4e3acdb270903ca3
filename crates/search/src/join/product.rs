//! Scores a list's targets by their product codes, with LONG or SHORT tables.

use super::{Codes, JoinMethod, Settings};
use crate::codec::{Codec, Metric};
use crate::ivfpq::blocks::Blocks;
use crate::ivfpq::list::List;
use crate::ivfpq::quantizer::{Encoder, Tables, deviations_for};
use crate::query::{Blur, Caution, Query};
use crate::rows::{Row, Rows};
use crate::shortlist::{Entry, Shortlists};
use crate::store::Store;
use crate::store::chain::Mark;
use crate::{Result, Tid};
use vector_ann_kernels::fastscan::{self, BLOCK_ROWS};
use vector_ann_kernels::{Level, set_bits};

/// One list's targets.
pub struct CodedTargets {
    tids: Vec<Tid>,
    blocks: Blocks,
    worst: Blur,
}

impl CodedTargets {
    pub fn read(
        store: &dyn Store,
        codec: &Codec,
        encoder: &Encoder,
        (list, centroid): (List, Row),
        keep: impl Fn(Tid) -> bool,
    ) -> Result<CodedTargets> {
        let (blocks, worst) = (Blocks::new(&encoder.quantizer), list.summary(store)?.blur());
        let (mut targets, packed) =
            (CodedTargets { tids: Vec::new(), blocks, worst }, list.read_tids(store)?);
        let is_target = |tid: Tid| tid != Tid::DEAD && keep(tid);
        list.read_codes(store, &encoder.quantizer, |row, block, place| {
            if is_target(packed[row]) {
                targets.tids.push(packed[row]);
                targets.blocks.copy_row(block, place);
            }
        })?;

        let mut tail = Rows::new(codec.width());
        list.tail().read(store, Mark::default(), &mut |records| {
            let mut records =
                records.chunks_exact(codec.stride()).filter(|record| is_target(Tid::read(record)));
            records.try_for_each(|record| tail.extend(record))
        })?;
        if !tail.is_empty() {
            targets.tids.extend(tail.iter().map(|row| row.tid));
            targets.worst = tail.iter().map(Blur::of).fold(worst, Blur::max);
            targets.blocks.append(&encoder.encode(tail.iter(), centroid, codec.metric == Metric::Ip).0);
        }
        Ok(targets)
    }

    pub fn len(&self) -> usize {
        self.tids.len()
    }
}

/// The tables of a batch of queries.
pub struct Scorer {
    pub encoder: Encoder,
    pub centroids: Rows,
    long: Vec<Tables>,
    /// Each two LONG tables fused, if those are to be used.
    short: Vec<Vec<[u8; 256]>>,
    /// How far an estimate is trusted, in standard deviations; zero ranks by the estimate alone.
    deviations: f32,
}

impl Scorer {
    pub fn new(encoder: Encoder, centroids: Rows, queries: &[Query], settings: &Settings) -> Scorer {
        let long: Vec<Tables> = queries.iter().map(|query| encoder.tables(query)).collect();
        // A byte shuffle does 16 to 64 LONG look-ups at once, and nothing does that for SHORT ones.
        let is_short = settings.codes == Codes::Short
            || settings.codes == Codes::Auto && Level::current() == Level::Scalar;
        let fuse = |[low, high]: &[[u8; 16]; 2]| std::array::from_fn(|code| low[code % 16] + high[code / 16]);
        let short = long
            .iter()
            .filter(|_| is_short)
            .map(|tables| tables.entries.as_chunks().0.iter().map(fuse).collect());
        let by_bounds = settings.method != JoinMethod::Pq && settings.pvf.is_none();
        Scorer {
            encoder,
            centroids,
            short: short.collect(),
            long,
            deviations: if by_bounds { deviations_for(1.0 - settings.recall) } else { 0.0 },
        }
    }

    pub fn name(&self) -> &'static str {
        if self.short.is_empty() { "long" } else { "short" }
    }

    pub fn compare(
        &self,
        targets: &CodedTargets,
        list: usize,
        queries: &[Query],
        chosen: &[u32],
        shortlists: &Shortlists,
    ) -> Result<()> {
        let fused: Vec<u8> = if self.short.is_empty() {
            Vec::new()
        } else {
            let rows = |(_, codes)| (0..BLOCK_ROWS).flat_map(move |row| fastscan::fused_codes(codes, row));
            targets.blocks.iter().flat_map(rows).collect()
        };
        let mut scores = [0.0; BLOCK_ROWS];
        for at in chosen.iter().map(|at| *at as usize) {
            let (query, tables) = (&queries[at], &self.long[at]);
            let base = query.score(self.centroids.get(list));
            let margin = self.deviations * tables.deviation(base);
            let caution = Caution::deviations(self.deviations, query.point.len());
            let (scale, mut limit) = (tables.scale(margin), shortlists.limit(at));
            let blur = |score: f32| query.bounds(score, targets.worst, caution).1 - score;
            for (block, (terms, codes)) in targets.blocks.iter().enumerate() {
                let reach = if limit.is_finite() {
                    limit + blur(limit) + tables.remainder.most_excess(base) - base
                } else {
                    limit
                };
                let near = match self.short.get(at) {
                    None => fastscan::score_block(terms, codes, &tables.entries, scale, reach, &mut scores),
                    Some(short) => {
                        let fused = &fused[block * codes.len()..][..codes.len()];
                        fastscan::score_fused(terms, fused, short, scale, reach, &mut scores)
                    }
                };
                for row in set_bits(near) {
                    let (tid, spread) = (targets.tids[block * BLOCK_ROWS + row], margin * terms.factor[row]);
                    let score = base + scores[row] + spread;
                    // The best estimates are the luckiest too, so the ceiling allows a little as well.
                    let (least, most) = (
                        tables.remainder.least(score - spread, base) - blur(score),
                        score + spread / 3.0 + blur(score),
                    );
                    let entry = Entry { tid, list: list as u32, least, score, most };
                    limit = shortlists
                        .offer(at, if self.deviations > 0.0 { entry } else { entry.taken_as_exact() })?;
                }
            }
        }
        Ok(())
    }
}
