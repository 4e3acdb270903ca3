//! How much a near row may gain from postings that have not been read.
//!
//! The true bound, that it has every unread dimension of the query, is far too high for a long query. So the
//! last few rows that were near serve as examples: their records tell how much of their gain lies below a floor.

use crate::codec::Metric;
use crate::rows::Row;
use crate::sparse;
use std::cell::LazyCell;
use std::collections::VecDeque;
use vector_ann_kernels::sparse::Entries;

const KEPT: usize = 24;

struct Example<'a> {
    score: f32,
    /// Most examples are displaced before anyone asks.
    gains: LazyCell<Vec<f32>, Box<dyn FnOnce() -> Vec<f32> + 'a>>,
}

pub struct Examples<'a> {
    metric: Metric,
    query: Entries<'a>,
    rows: VecDeque<Example<'a>>,
}

impl<'a> Examples<'a> {
    pub fn new(metric: Metric, query: Entries<'a>) -> Examples<'a> {
        Examples { metric, query, rows: VecDeque::with_capacity(KEPT) }
    }

    pub fn add(&mut self, record: &[u8], score: f32) {
        let (metric, query, record) = (self.metric, self.query, record.to_vec());
        let gains = move || gains(metric, query, sparse::entries(Row::parse(&record)));
        self.rows.truncate(KEPT - 1);
        self.rows.push_front(Example { score, gains: LazyCell::new(Box::new(gains)) });
    }

    /// What rows that just reach `horizon` gain below `floor`: the mean and this many standard deviations.
    pub fn gain_below(&self, floor: f32, horizon: f32, deviations: f32) -> f32 {
        let (mut count, mut sum, mut squares) = (0.0f64, 0.0, 0.0);
        for Example { score, gains } in self.rows.iter().filter(|row| !row.gains.is_empty()) {
            let all: f32 = gains.iter().sum();
            let below: f32 = gains.iter().map(|gain| if *gain <= floor { *gain } else { 0.0 }).sum();
            let scaled = (below / all * (all + score - horizon).max(0.0)) as f64;
            (count, sum, squares) = (count + 1.0, sum + scaled, squares + scaled * scaled);
        }
        if count < 4.0 {
            return f32::INFINITY;
        }
        let mean = sum / count;
        (mean + deviations as f64 * (squares / count - mean * mean).max(0.0).sqrt()) as f32
    }
}

/// The gain of each dimension in which both have values of one sign.
fn gains(metric: Metric, query: Entries, row: Entries) -> Vec<f32> {
    let (mut own, mut other, mut gains) = (0, 0, Vec::with_capacity(query.0.len()));
    while let (Some(a), Some(b)) = (query.0.get(own), row.0.get(other)) {
        if a == b && query.1[own] * row.1[other] > 0.0 {
            let (a, b) = (query.1[own].abs(), row.1[other].abs());
            gains.push(2.0 * if metric == Metric::L1 { a.min(b) } else { a * b });
        }
        (own, other) = (own + (a <= b) as usize, other + (b <= a) as usize);
    }
    gains
}
