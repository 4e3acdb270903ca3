//! What the methods share to learn how much effort reaches a recall.
//!
//! Some of the index's rows serve as queries, and their true neighbours come from comparing them with every
//! row. A method gives each neighbour a *toll*: the least effort, in its own terms, that would have found it.

use crate::Result;
use crate::codec::{Codec, Metric};
use crate::job::Job;
use crate::query::{Caution, Query};
use crate::rows::Rows;
use crate::shortlist::{Entry, Shortlists};
use crate::space::Space;
use crate::targets::Targets;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const QUERIES: usize = 1000;
/// Without the matrix product, each costs much more.
const PLAIN_QUERIES: usize = 400;
pub const RANKS: [f32; 5] = [1.0, 4.0, 16.0, 64.0, 256.0];
const DEPTH: usize = RANKS[RANKS.len() - 1] as usize;
/// Shares of the true neighbours that go unfound.
const MISSES: [f32; 10] = [0.5, 0.3, 0.15, 0.08, 0.04, 0.02, 0.01, 0.005, 0.002, 0.001];

/// The logarithm of one more than the toll, for each of `RANKS` and `MISSES`.
#[derive(Clone, Copy, Serialize, Deserialize, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Tolls([[f32; MISSES.len()]; RANKS.len()]);

impl Tolls {
    /// Takes the tolls of all the queries' nearest rows, for each of `RANKS`.
    pub fn of(tolls: [Vec<f32>; RANKS.len()]) -> Tolls {
        Tolls(tolls.map(|mut tolls| {
            tolls.sort_unstable_by(f32::total_cmp);
            MISSES.map(|miss| toll_missing(&tolls, miss).ln_1p())
        }))
    }

    /// Makes sure that more rows never cost less.
    pub fn rising(mut self) -> Tolls {
        for rank in 1..RANKS.len() {
            self.0[rank] = std::array::from_fn(|miss| self.0[rank][miss].max(self.0[rank - 1][miss]));
        }
        self
    }

    /// The toll that finds all but the share `miss` of a query's nearest `rank` rows.
    pub fn budget(&self, rank: f32, miss: f32) -> f32 {
        let (misses, miss) = (MISSES.map(|miss| -miss.ln()), -miss.ln());
        let by_rank = self.0.map(|tolls| interpolate(&misses, &tolls, miss, 0.5));
        interpolate(&RANKS.map(f32::ln), &by_rank, rank.ln(), 0.6).exp_m1()
    }
}

/// The least of `sorted` tolls that no more than the share `miss` of them exceed.
pub fn toll_missing(sorted: &[f32], miss: f32) -> f32 {
    sorted.iter().nth_back((sorted.len() as f32 * miss) as usize).copied().unwrap_or(0.0)
}

/// Reads `ys` at `x`, going on at `slope` past the last of `xs`.
fn interpolate(xs: &[f32], ys: &[f32], x: f32, slope: f32) -> f32 {
    match xs.iter().position(|known| x < *known) {
        Some(0) => ys[0],
        Some(at) => ys[at - 1] + (ys[at] - ys[at - 1]) * (x - xs[at - 1]) / (xs[at] - xs[at - 1]),
        None => ys[ys.len() - 1] + slope * (x - xs[xs.len() - 1]),
    }
}

/// Rows as queries, and the nearest to each of all the rows that threads have shown it.
pub struct Trial {
    pub queries: Vec<Query>,
    sample: Rows,
    everyone: Vec<u32>,
    nearest: Shortlists,
    space: Space,
    is_product: bool,
}

impl Trial {
    /// How many queries the job has room for.
    pub fn size(codec: &Codec, job: &Job) -> usize {
        let most = if codec.space() == Space::Rotated { QUERIES } else { PLAIN_QUERIES };
        (job.memory / 2 / (Shortlists::bytes_per_query(DEPTH) + 6 * codec.width())).clamp(200, most)
    }

    pub fn new(codec: &Codec, sample: Rows) -> Trial {
        Trial::to_depth(codec, sample, DEPTH)
    }

    /// Keeps only the `depth` nearest.
    pub fn to_depth(codec: &Codec, sample: Rows, depth: usize) -> Trial {
        let origin = codec.origin();
        Trial {
            queries: sample
                .iter()
                .map(|row| Query::of_row(codec.space(), codec.metric, origin.as_deref(), row))
                .collect(),
            everyone: (0..sample.len() as u32).collect(),
            nearest: Shortlists::new(depth, 0, sample.iter().map(|_| f32::INFINITY)),
            sample,
            space: codec.space(),
            is_product: codec.metric == Metric::Ip,
        }
    }

    pub fn compare(&self, list: u32, rows: &Rows) -> Result<()> {
        let targets = Targets::new(rows, self.is_product);
        let limit = |query| self.nearest.limit(query);
        targets.compare(&self.queries, &self.everyone, Caution::NONE, limit, |query, row, entry| {
            // The row itself and its copies, which have its very norm, would be found too easily.
            if rows.get(row).norm_squared == self.sample.get(query).norm_squared {
                return Ok(limit(query));
            }
            self.nearest.offer(query, Entry { list, ..entry }.taken_as_exact())
        })
    }

    pub fn compare_rows(&self, rows: &Rows) -> Result<()> {
        if self.space != Space::Rotated {
            for (at, query) in self.queries.iter().enumerate() {
                for row in rows.iter().filter(|row| row.tid != query.row().tid) {
                    let score = query.score(row);
                    self.nearest
                        .offer(at, Entry { tid: row.tid, list: 0, least: score, score, most: score })?;
                }
            }
            return Ok(());
        }
        self.compare(0, rows)
    }

    /// A query's true neighbours, the nearest first.
    pub fn nearest(&self, query: usize) -> Vec<Entry> {
        self.nearest.entries(query)
    }
}
