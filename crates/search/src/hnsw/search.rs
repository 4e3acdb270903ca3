//! One search: a walk to the *horizon*, the score of the last row wanted, and some way past it.
//!
//! How far past is a *toll*: the lead of the best estimate over the horizon, weighed by the steps taken.
//! An easy query, whose rows stand out from the rest, reaches the toll at once, and a hard one goes on.
//! A search for many rows has most of them before it has read all that seems to lie within the horizon, so
//! such steps have a toll too, under [`AT_HORIZON`], which grows with the steps taken for each row.

use super::copies::{Steps, read_bucket};
use super::graph::{Graph, Root};
use super::node::{Layout, NO_NODE, Node, NodeId};
use super::walk::{Guide, Walk};
use crate::calibration::{RANKS, Tolls};
use crate::index::{Candidates, Effort, Want};
use crate::query::{Blur, Caution, Query, Scored};
use crate::space::Space;
use crate::store::Store;
use crate::{Result, Tid};
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// The share of the allowed misses that a search aims for. The rest covers the calibration's own error.
const MISS_SHARE: f32 = 0.9;
/// Under a radius, a search first looks for this many rows.
const FIRST_RANK: usize = 16;

pub const HIGHEST_TOLL: f32 = 1e30;
/// No walk would stop within such a budget: the graph cannot reach the recall, and the sweep has to.
const HOPELESS_BUDGET: f32 = 1e9;

const AT_HORIZON: f32 = 1.0;
/// Only a search for more rows, whose estimates are not yet scores, may stop short of the horizon,
const FEW_ROWS: usize = 32;
/// and only if codes tell its rows apart: their errors are within this share of their scores.
const SHARP: f32 = 0.1;

fn toll_within(steps_per_row: f32) -> f32 {
    AT_HORIZON * steps_per_row / (steps_per_row + 2.0)
}

/// After this many steps, sweeping every page is as quick as going on.
pub fn most_steps(nodes: usize) -> usize {
    500 + nodes / 6
}

/// The `rank`th best of the scores so far.
#[derive(Default)]
pub struct Horizon {
    rank: usize,
    within: BinaryHeap<Scored<()>>,
    beyond: Vec<Scored<()>>,
}

impl Horizon {
    pub fn new(rank: usize) -> Horizon {
        Horizon { rank, within: BinaryHeap::with_capacity(rank.min(256)), beyond: Vec::with_capacity(128) }
    }

    #[inline]
    pub fn score(&self) -> f32 {
        self.within.peek().filter(|_| self.within.len() >= self.rank).map_or(f32::INFINITY, Scored::score)
    }

    #[inline]
    pub fn add(&mut self, score: f32) -> Result<()> {
        let mut score = Scored::new(score, ());
        if self.within.len() < self.rank {
            self.within.try_reserve(1)?;
            self.within.push(score);
            return Ok(());
        }
        if let Some(mut last) = self.within.peek_mut().filter(|last| score < **last) {
            std::mem::swap(&mut *last, &mut score);
        }
        crate::error::push(&mut self.beyond, score)
    }

    fn widen(&mut self, rank: usize) -> Result<()> {
        self.rank = rank;
        std::mem::take(&mut self.beyond).into_iter().try_for_each(|score| self.add(score.score()))
    }

    /// What it costs to read a node with this estimate. `zero` is the score of a distance or product of zero.
    #[inline]
    pub fn toll(&self, estimate: f32, zero: f32, steps: usize) -> f32 {
        let horizon = self.score();
        if estimate <= horizon {
            return if horizon.is_finite() { toll_within(steps as f32 / self.rank as f32) } else { 0.0 };
        }
        let lead = (estimate - horizon) / (horizon - zero).abs();
        (AT_HORIZON + 100.0 * lead * (steps as f32 / self.rank as f32).sqrt()).min(HIGHEST_TOLL)
    }
}

/// The least that a row may score, and the most that a node as near as it may seem to.
#[inline]
pub fn reach(query: &Query, node: Node, score: f32) -> (f32, f32) {
    // The entries that a sparse code leaves out are not random errors.
    let caution = if node.layout.space.is_sparse() {
        Caution::CERTAIN
    } else {
        Caution::deviations(4.0, node.row().code.len())
    };
    let (least, most) = query.bounds(score, Blur::of(node.row()), caution);
    (least.max(f32::MIN), (most + (most - score)).min(f32::MAX))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Waiting {
    Row(Tid),
    Bucket { owner: NodeId, bucket: NodeId },
}

struct Finds {
    horizon: Horizon,
    budget: f32,
    is_blurred: bool,
    most_steps: usize,
    waiting: BinaryHeap<Reverse<Scored<Waiting>>>,
}

impl Finds {
    #[inline]
    fn keep(&mut self, least: f32, waiting: Waiting) -> Result<()> {
        self.waiting.try_reserve(1)?;
        self.waiting.push(Reverse(Scored::new(least, waiting)));
        Ok(())
    }
}

struct Seeker<'a> {
    finds: &'a mut Finds,
    query: &'a Query,
    zero: f32,
}

impl Guide for Seeker<'_> {
    #[inline]
    fn wants(&mut self, estimate: f32, steps: usize) -> bool {
        let budget =
            if self.finds.is_blurred { self.finds.budget.max(AT_HORIZON) } else { self.finds.budget };
        self.finds.horizon.toll(estimate, self.zero, steps) <= budget && steps < self.finds.most_steps
    }

    #[inline]
    fn found(&mut self, id: NodeId, node: Node, score: f32) -> Result<()> {
        let (least, most) = reach(self.query, node, score);
        node.tids().try_for_each(|tid| self.finds.keep(least, Waiting::Row(tid)))?;
        if node.head().next != NO_NODE {
            self.finds.keep(least, Waiting::Bucket { owner: id, bucket: node.head().next.get() })?;
        }
        self.finds.is_blurred |=
            most - score > SHARP * (score - self.zero).abs() && self.finds.horizon.score().is_finite();
        self.finds.horizon.add(most)
    }
}

pub struct Search {
    layout: Layout,
    walk: Walk,
    finds: Finds,
    effort: Effort,
    k: usize,
    /// How many of the nearest nodes the walk has looked for.
    rank: usize,
    tolls: Tolls,
    /// A graph that has grown since its calibration needs more effort.
    growth: f32,
    buckets: Steps,
    gave_up: bool,
    /// The least that the row last returned may score.
    last: f32,
}

impl Search {
    pub fn new(graph: &Graph, root: &Root, k: usize, effort: Effort) -> Result<Search> {
        let (most_steps, waiting) = (most_steps(root.nodes as usize), BinaryHeap::with_capacity(128));
        Ok(Search {
            layout: graph.layout,
            walk: Walk::from_top(graph, root, 0)?,
            finds: Finds { horizon: Horizon::new(k), budget: 0.0, is_blurred: false, most_steps, waiting },
            effort,
            k,
            rank: 0,
            tolls: root.tolls,
            growth: (1.0 + root.changed as f32 / root.calibrated.max(1) as f32).powf(0.3),
            buckets: Steps::default(),
            gave_up: false,
            last: f32::NAN,
        })
    }

    fn walk_to(&mut self, graph: &Graph, query: &Query, rank: usize) -> Result<()> {
        self.rank = rank;
        let (rank, budget) = match self.effort {
            Effort::Recall(recall) => {
                let known = (rank as f32).min(RANKS[RANKS.len() - 1]);
                (rank, self.growth * self.tolls.budget(known, MISS_SHARE * (1.0 - recall)))
            }
            // The list keeps its lead over the answer, however far a filter makes that reach.
            Effort::Manual(list) => {
                let (list, k) = (list as usize, self.k.min(rank));
                let steps_per_row = (list.max(k) as f32 / k as f32).sqrt() + (4 * list) as f32 / rank as f32;
                let budget = if rank > self.k { toll_within(steps_per_row) } else { AT_HORIZON };
                (rank.saturating_add(list.saturating_sub(k)), budget)
            }
        };
        let is_hopeless = rank >= self.finds.most_steps || budget > HOPELESS_BUDGET;
        if !is_hopeless {
            self.finds.budget =
                if rank > FEW_ROWS && self.layout.is_coded() { budget } else { budget.max(AT_HORIZON) };
            self.finds.horizon.widen(rank)?;
            let mut seeker = Seeker { finds: &mut self.finds, query, zero: query.gauge.score(0.0) };
            self.walk.run(graph, query, &mut seeker)?;
        }
        self.gave_up = is_hopeless || self.walk.steps >= self.finds.most_steps || self.walk.is_exhausted();
        // Only damaged tolls stop a walk that has yet to find `rank` nodes.
        self.gave_up |= self.finds.horizon.score() == f32::INFINITY;
        Ok(())
    }
}

impl Candidates for Search {
    fn next(&mut self, store: &dyn Store, query: &Query, want: Want) -> Result<Option<Tid>> {
        let graph = Graph { store, layout: self.layout };
        while !self.gave_up {
            let best = self.finds.waiting.peek().map(|best| best.0).filter(|best| best.score() <= want.limit);
            let falls_short = self.rank == 0 || want.limit > self.finds.horizon.score();
            if falls_short && (self.rank < want.rank || best.is_none()) {
                let most = if want.limit.is_finite() { FIRST_RANK.max(2 * self.rank) } else { usize::MAX };
                self.walk_to(&graph, query, want.rank.min(most).max(self.rank + self.rank / 8 + 1))?;
                continue;
            }
            let Some(best) = best else { break };
            self.finds.waiting.pop();
            self.last = best.score();
            match best.1 {
                Waiting::Row(tid) => return Ok(Some(tid)),
                Waiting::Bucket { owner, bucket } => {
                    let (bucket, least) = (self.buckets.to(&graph, bucket)?, best.score());
                    match read_bucket(&graph, owner, bucket, |tid| self.finds.keep(least, Waiting::Row(tid)))?
                    {
                        NO_NODE => {}
                        bucket => self.finds.keep(least, Waiting::Bucket { owner, bucket })?,
                    }
                }
            }
        }
        Ok(None)
    }

    fn known_distance(&self) -> Option<f64> {
        // The bound on a count is the count, or under zero by a trifle.
        (self.layout.space == Space::Hamming).then(|| self.last.round().abs() as f64)
    }

    fn gave_up(&self) -> bool {
        self.gave_up
    }

    fn work(&self) -> Vec<(&'static str, usize)> {
        vec![("Nodes Read", self.walk.steps)]
    }
}
