//! Compares some rows with a block of others in one matrix product, and offers each near pair to its rows.

use super::neighbours::Neighbours;
use crate::rows::{Row, SCORED_TOGETHER, score_each};
use vector_ann_kernels::panel::Panel;
use vector_ann_kernels::select::{GROUP, Smallest, near_either};

/// Which rows of a pair it is offered to.
#[derive(Clone, Copy, PartialEq)]
enum Gain {
    Visitors,
    Both,
}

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

    /// Compares the members with each other. Each is offered the others in its own turn.
    pub fn compare_members<'a>(&mut self, row: impl Fn(u32) -> Row<'a>, neighbours: &Neighbours) {
        self.scan(&self.members.clone(), Gain::Visitors, row, neighbours);
    }

    /// Compares `visitors` with the members, for the good of both.
    pub fn compare<'a>(&mut self, visitors: &[u32], row: impl Fn(u32) -> Row<'a>, neighbours: &Neighbours) {
        self.scan(visitors, Gain::Both, row, neighbours);
    }

    fn scan<'a>(
        &mut self,
        visitors: &[u32],
        gain: Gain,
        row: impl Fn(u32) -> Row<'a>,
        neighbours: &Neighbours,
    ) {
        let Block { panel, members, limits, scores, near } = self;
        limits.clear();
        if gain == Gain::Both {
            limits.extend(members.iter().map(|member| neighbours.limit(*member)));
        }
        // No score is within NaN.
        limits.resize(members.len().next_multiple_of(GROUP), f32::NAN);
        let probes = visitors.iter().enumerate().map(|(at, visitor)| {
            visitors.get(at + SCORED_TOGETHER).into_iter().for_each(|ahead| row(*ahead).prefetch());
            row(*visitor).probe(f32::NAN)
        });
        score_each(panel, probes, scores, |at, scores| {
            let visitor = visitors[at];
            // The product leaves the visitor's own norm out of its scores.
            let own = row(visitor).norm_squared;
            let link = |at: usize| (members[at], scores[at] + own);
            if neighbours.limit(visitor) == f32::INFINITY {
                let mut order = Smallest::of(scores.as_chunks().0);
                let nearest = std::iter::from_fn(|| order.pop()).take(neighbours.depth + 1);
                neighbours.offer(visitor, nearest.map(link));
                if gain == Gain::Visitors {
                    return;
                }
            }
            let limit = neighbours.limit(visitor);
            near_either(scores.as_chunks().0, own, limit, limits.as_chunks().0, near);
            let mut wanted =
                near.iter().map(|at| link(*at as usize)).filter(|link| link.1 < limit).peekable();
            if wanted.peek().is_some() {
                neighbours.offer(visitor, wanted);
            }
            for at in near.iter().map(|at| *at as usize) {
                if link(at).1 < limits[at] {
                    limits[at] = neighbours.offer(members[at], [(visitor, link(at).1)]);
                }
            }
        });
    }
}
