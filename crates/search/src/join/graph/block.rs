//! Compares some rows with a block of others in one matrix product, and offers each near pair to its rows.

use super::neighbours::Neighbours;
use crate::rows::Row;
use vector_ann_kernels::LANES;
use vector_ann_kernels::panel::{Panel, Probe};
use vector_ann_kernels::select::{GROUP, Smallest, near_either};

/// As many rows as keep their scores in the cache.
const BATCH: usize = 12;

pub struct Block {
    panel: Panel,
    /// The block's rows, and their limits when last seen.
    members: Vec<u32>,
    limits: Vec<f32>,
    scores: Vec<f32>,
    near: Vec<u32>,
}

impl Block {
    pub fn new(width: usize) -> Block {
        let panel = Panel::new(width, 0);
        Block { panel, members: Vec::new(), limits: Vec::new(), scores: Vec::new(), near: Vec::new() }
    }

    pub fn fill<'a>(&mut self, members: impl IntoIterator<Item = u32>, row: impl Fn(u32) -> Row<'a>) {
        self.members.clear();
        self.members.extend(members);
        self.panel.clear();
        let rows = self.members.iter().map(|member| row(*member));
        self.panel.extend(rows.map(|row| (row.code, row.scale, row.norm_squared)));
    }

    /// Compares the members with each other.
    pub fn compare_members<'a>(&mut self, row: impl Fn(u32) -> Row<'a>, neighbours: &Neighbours) {
        self.limits.clear();
        self.limits.resize(self.members.len().next_multiple_of(GROUP), f32::NAN);
        self.scan(&self.members.clone(), row, neighbours);
    }

    /// Compares `visitors` with the members, for the good of both.
    pub fn compare<'a>(&mut self, visitors: &[u32], row: impl Fn(u32) -> Row<'a>, neighbours: &Neighbours) {
        self.limits.clear();
        self.limits.extend(self.members.iter().map(|member| neighbours.limit(*member)));
        self.limits.resize(self.members.len().next_multiple_of(GROUP), f32::NAN);
        self.scan(visitors, row, neighbours);
    }

    fn scan<'a>(&mut self, visitors: &[u32], row: impl Fn(u32) -> Row<'a>, neighbours: &Neighbours) {
        let Block { panel, members, limits, scores, near } = self;
        scores.clear();
        scores.resize(BATCH * limits.len(), f32::NAN);
        let mut probes: Vec<Probe> = Vec::with_capacity(BATCH);
        for (batch, some) in visitors.chunks(BATCH).enumerate() {
            let ahead = visitors.iter().skip((batch + 1) * BATCH).take(BATCH);
            ahead.for_each(|visitor| row(*visitor).prefetch());
            probes.clear();
            probes.extend(some.iter().map(|visitor| row(*visitor).probe(f32::NAN)));
            panel.score_all(&mut probes, scores[..some.len() * limits.len()].as_chunks_mut::<LANES>().0);
            for (visitor, scores) in some.iter().zip(scores.chunks(limits.len())) {
                // The product leaves the visitor's own norm out of its scores.
                let (own, limit) = (row(*visitor).norm_squared, neighbours.limit(*visitor));
                let link = |at: usize| (members[at], scores[at] + own);
                if limit == f32::INFINITY {
                    let mut order = Smallest::of(scores.as_chunks().0);
                    let nearest = std::iter::from_fn(|| order.pop()).take(neighbours.depth + 1);
                    neighbours.offer(*visitor, nearest.map(link));
                }
                if limit == f32::INFINITY && limits[0].is_nan() {
                    continue;
                }
                let limit = neighbours.limit(*visitor);
                near_either(scores.as_chunks().0, own, limit, limits.as_chunks().0, near);
                let mut wanted =
                    near.iter().map(|at| link(*at as usize)).filter(|link| link.1 < limit).peekable();
                if wanted.peek().is_some() {
                    neighbours.offer(*visitor, wanted);
                }
                for at in near.iter().map(|at| *at as usize) {
                    if link(at).1 < limits[at] {
                        limits[at] = neighbours.offer(members[at], [(*visitor, link(at).1)]);
                    }
                }
            }
        }
    }
}
