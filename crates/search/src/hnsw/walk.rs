//! The best-first walk that searches, inserts, repairs and the calibration all make.
//!
//! Reading a node gives its own score, and each edge's code an estimate for that neighbour. A neighbour waits
//! in the frontier once for each estimate. The step to the layer below waits there too, so a walk goes down
//! when nothing better is in sight, and can come back up. Plain links all have their node's score, so they
//! wait as one, and are then fetched together. Most of the nodes that they lead to are too far to be of use,
//! and only their scores are kept, in case the walk goes on later.

use super::graph::{Graph, Root};
use super::node::{NO_NODE, Node, NodeId, state};
use super::sets::Visited;
use crate::Result;
use crate::query::{Query, Scored};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use vector_ann_kernels::edges::{self, Residual};
use vector_ann_kernels::select::{GROUP, Smallest};
use vector_ann_kernels::set_bits;

/// Decides how far a walk goes, and keeps what it finds.
pub trait Guide {
    /// Whether to load the second-best node while the best is being read.
    const LOOKS_AHEAD: bool = true;
    /// Whether the best estimate left is worth reading, after `steps` nodes.
    fn wants(&mut self, estimate: f32, steps: usize) -> bool;
    /// Whether a node with this score is of no use, nor are its links, for the rest of this run.
    fn spurns(&self, _score: f32, _steps: usize) -> bool {
        false
    }
    /// Takes a live node of the walk's layer.
    fn found(&mut self, id: NodeId, node: Node, score: f32) -> Result<()>;
}

pub struct Walk {
    level: u8,
    frontier: Smallest,
    targets: Vec<[NodeId; GROUP]>,
    /// Plain links, the places in `links` that have not been opened, and the nodes of the last one opened.
    links: Vec<[NodeId; GROUP]>,
    unopened: BinaryHeap<Reverse<Scored<u32>>>,
    opened: Vec<NodeId>,
    spurned: Vec<Reverse<Scored<NodeId>>>,
    visited: Visited,
    estimates: Vec<f32>,
    pub steps: usize,
}

impl Walk {
    /// A walk among the nodes of one layer, yet to be given a start.
    pub fn new(graph: &Graph, level: u8) -> Walk {
        Walk {
            level,
            frontier: Smallest::with_capacity(128),
            targets: Vec::with_capacity(128),
            links: Vec::new(),
            unopened: BinaryHeap::new(),
            opened: Vec::new(),
            spurned: Vec::new(),
            visited: Visited::new(if graph.layout.is_coded() { 128 } else { 1024 }),
            estimates: vec![f32::NAN; graph.layout.degree.next_multiple_of(GROUP)],
            steps: 0,
        }
    }

    pub fn from_top(graph: &Graph, root: &Root, level: u8) -> Result<Walk> {
        let mut walk = Walk::new(graph, level);
        let entrances =
            root.entrances.iter().take_while(|each| each.id != NO_NODE && each.level >= level as u32);
        for entrance in entrances {
            let is_top = entrance.level == root.entrances[0].level;
            walk.queue(entrance.id, if is_top { f32::MIN } else { f32::MAX })?;
        }
        Ok(walk)
    }

    pub fn queue(&mut self, id: NodeId, estimate: f32) -> Result<()> {
        let mut estimates = [f32::NAN; GROUP];
        estimates[0] = estimate;
        self.frontier.try_reserve(1)?;
        self.frontier.push(&estimates, 0.0);
        crate::error::push(&mut self.targets, [id; GROUP])
    }

    /// Keeps the walk away from a node.
    pub fn avoid(&mut self, id: NodeId) -> Result<()> {
        self.visited.insert(id).map(drop)
    }

    pub fn is_exhausted(&self) -> bool {
        self.frontier.peek().is_none() && self.unopened.is_empty() && self.spurned.is_empty()
    }

    #[inline]
    fn take(&mut self, graph: &Graph, guide: &mut impl Guide) -> Result<Option<NodeId>> {
        let id = loop {
            if let Some(id) = self.opened.pop() {
                break id;
            }
            let estimate = self.frontier.peek();
            // The frontier rounds down, and a node's links go before its step to the layer below.
            let goes_first =
                |links: &Scored<u32>| estimate.is_none_or(|best| links.score() <= best + 1e-5 * best.abs());
            if let Some(links) = self.unopened.peek().map(|links| links.0).filter(goes_first) {
                if !guide.wants(links.score(), self.steps) {
                    return Ok(None);
                }
                self.unopened.pop();
                self.open(graph, self.links[links.1 as usize])?;
            } else if estimate.is_some_and(|estimate| guide.wants(estimate, self.steps))
                && let Some(at) = self.frontier.pop()
            {
                let id = self.targets.as_flattened()[at];
                if id != NO_NODE && self.visited.insert(id)? {
                    graph.foresee(id);
                    break id;
                }
            } else {
                return Ok(None);
            }
        };
        self.steps += 1;
        Ok(Some(id))
    }

    fn open(&mut self, graph: &Graph, links: [NodeId; GROUP]) -> Result<()> {
        for at in set_bits(!self.visited.surely_contains(&links)) {
            if self.visited.insert(links[at])? {
                graph.foresee(links[at]);
                self.opened.push(links[at]);
            }
        }
        self.opened.reverse();
        Ok(())
    }

    /// Goes on until the guide has had enough or the frontier is empty.
    pub fn run<G: Guide>(&mut self, graph: &Graph, query: &Query, guide: &mut G) -> Result<()> {
        let mut spurned = BinaryHeap::from(std::mem::take(&mut self.spurned));
        while let Some(best) =
            spurned.peek().map(|best| best.0).filter(|best| !guide.spurns(best.score(), self.steps))
        {
            spurned.pop();
            spurned.peek().inspect(|next| graph.foresee(next.0.1));
            graph.read(best.1, |node| self.visit::<false>(best.1, node, query, guide))?;
        }
        self.spurned = spurned.into_vec();
        // On the way down, each node changes which is best, so looking ahead would be wasted.
        let (mut ahead, mut has_arrived) = (None, false);
        loop {
            let next = match ahead.take() {
                None => self.take(graph, guide)?,
                ahead => ahead,
            };
            let Some(id) = next else { return Ok(()) };
            if G::LOOKS_AHEAD && has_arrived {
                ahead = self.take(graph, guide)?;
            }
            has_arrived |= graph.read(id, |node| self.visit::<true>(id, node, query, guide))?;
        }
    }

    /// Returns whether the node is in the walk's layer.
    #[inline]
    fn visit<const MAY_SPURN: bool>(
        &mut self,
        id: NodeId,
        node: Node,
        query: &Query,
        guide: &mut impl Guide,
    ) -> Result<bool> {
        let (head, layout) = (node.head(), node.layout);
        // The slot may have been freed, and used again, since the edge to it was read.
        if !matches!(head.state, state::LIVE | state::DOOMED) || head.level < self.level {
            return Ok(false);
        }
        let row = node.row();
        let score = query.score(row);
        // A sparse row that was cut short may be much nearer than it seems.
        let is_known = !layout.space.is_sparse() || row.error == 0.0;
        if MAY_SPURN && !layout.is_coded() && is_known && guide.spurns(score, self.steps) {
            crate::error::push(&mut self.spurned, Reverse(Scored::new(score, id)))?;
            return Ok(head.level == self.level);
        }
        self.expand(node, query, score)?;
        if head.level > self.level {
            self.queue(head.next.get(), score)?;
        } else if head.state == state::LIVE {
            guide.found(id, node, score)?;
        }
        Ok(head.level == self.level)
    }

    #[inline]
    fn expand(&mut self, node: Node, query: &Query, score: f32) -> Result<()> {
        let groups = node.targets().chunks(GROUP).map(|stored| {
            let mut targets = [NO_NODE.to_le_bytes(); GROUP];
            targets[..stored.len()].copy_from_slice(stored);
            targets.map(u32::from_le_bytes)
        });
        if !node.layout.is_coded() {
            for links in groups.filter(|_| !score.is_nan()) {
                self.unopened.try_reserve(1)?;
                self.unopened.push(Reverse(Scored::new(score, self.links.len() as u32)));
                crate::error::push(&mut self.links, links)?;
            }
            return Ok(());
        }
        let row = node.row();
        // A product changes along an edge by the edge's own product with the query's direction.
        let (scale, distance, weight) =
            if query.gauge.is_product() { (0.0, 1.0, 0.0) } else { (row.scale, score, 1.0) };
        let residual = Residual { point: &query.point, node: (row.code, scale), distance };
        edges::estimate(&residual, score, weight, node.lengths(), node.codes(), &mut self.estimates);
        for (targets, estimates) in groups.zip(self.estimates.as_chunks().0) {
            self.frontier.try_reserve(1)?;
            self.frontier.push_but(estimates, 0.0, self.visited.surely_contains(&targets));
            crate::error::push(&mut self.targets, targets)?;
        }
        Ok(())
    }
}
