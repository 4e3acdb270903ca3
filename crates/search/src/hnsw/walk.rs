//! The best-first walk that searches, inserts, repairs and the calibration all make.
//!
//! Reading a node gives its own score, and each edge's code an estimate for that neighbour. A neighbour waits
//! in the frontier once for each estimate. The step to the layer below waits there too, so a walk goes down
//! when nothing better is in sight, and can come back up. Plain links have no codes, so a glance at each
//! neighbour's record gives its score. It waits in the frontier once, and few are then read whole.

use super::graph::{Graph, Root};
use super::node::{NO_NODE, Node, NodeId, state};
use super::sets::Visited;
use crate::Result;
use crate::query::Query;
use crate::rows::Row;
use vector_ann_kernels::edges::{self, Residual};
use vector_ann_kernels::select::{GROUP, Smallest};
use vector_ann_kernels::set_bits;

/// Decides how far a walk goes, and keeps what it finds.
pub trait Guide {
    /// Whether to load the second-best node while the best is being read.
    const LOOKS_AHEAD: bool = true;
    /// Whether the best estimate left is worth reading, after `steps` nodes.
    fn wants(&mut self, estimate: f32, steps: usize) -> bool;
    /// Takes a live node of the walk's layer.
    fn found(&mut self, id: NodeId, node: Node, score: f32) -> Result<()>;
}

pub struct Walk {
    level: u8,
    is_coded: bool,
    frontier: Smallest,
    targets: Vec<[NodeId; GROUP]>,
    /// The plain links of the node last read, and room for the record of one.
    links: Vec<[NodeId; GROUP]>,
    record: Vec<u8>,
    /// The sparse nodes that the guide has been given, some of them out of turn.
    reported: Visited,
    /// The nodes that have been read or, over plain links, queued.
    visited: Visited,
    estimates: Vec<f32>,
    /// The nodes that have been scored.
    pub steps: usize,
}

impl Walk {
    /// A walk among the nodes of one layer, yet to be given a start.
    pub fn new(graph: &Graph, level: u8) -> Walk {
        Walk {
            level,
            is_coded: graph.layout.is_coded(),
            frontier: Smallest::with_capacity(128),
            targets: Vec::with_capacity(128),
            links: Vec::new(),
            record: vec![0; if graph.layout.is_coded() { 0 } else { graph.layout.stride }],
            reported: Visited::new(1),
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
        if !self.is_coded && !self.visited.insert(id)? {
            return Ok(());
        }
        let mut estimates = [f32::NAN; GROUP];
        estimates[0] = estimate;
        self.queue_group([id; GROUP], &estimates, 0)
    }

    #[inline]
    fn queue_group(&mut self, ids: [NodeId; GROUP], estimates: &[f32; GROUP], skipped: u32) -> Result<()> {
        self.frontier.try_reserve(1)?;
        self.frontier.push_but(estimates, 0.0, skipped);
        crate::error::push(&mut self.targets, ids)
    }

    /// Keeps the walk away from a node.
    pub fn avoid(&mut self, id: NodeId) -> Result<()> {
        self.visited.insert(id).map(drop)
    }

    pub fn is_exhausted(&self) -> bool {
        self.frontier.peek().is_none()
    }

    #[inline]
    fn take(&mut self, graph: &Graph, guide: &mut impl Guide) -> Result<Option<NodeId>> {
        while self.frontier.peek().is_some_and(|estimate| guide.wants(estimate, self.steps))
            && let Some(at) = self.frontier.pop()
        {
            let id = self.targets.as_flattened()[at];
            if !self.is_coded {
                return Ok(Some(id));
            }
            if id != NO_NODE && self.visited.insert(id)? {
                graph.foresee(id);
                self.steps += 1;
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// Scores and queues the new nodes that plain links lead to.
    fn follow(
        &mut self,
        links: [NodeId; GROUP],
        graph: &Graph,
        query: &Query,
        guide: &mut impl Guide,
    ) -> Result<()> {
        let (mut new, mut scores) = (0u32, [f32::NAN; GROUP]);
        for at in set_bits(!self.visited.surely_contains(&links)) {
            if self.visited.insert(links[at])? {
                graph.foresee_record(links[at]);
                new |= 1 << at;
            }
        }
        self.steps += new.count_ones() as usize;
        for at in set_bits(new) {
            graph.glance(links[at], &mut self.record)?;
            let row = Row::parse(&self.record);
            // NaN would never leave the frontier.
            scores[at] = query.score(row).min(f32::MAX);
            // A sparse row that was cut short may be much nearer than it seems.
            if graph.layout.space.is_sparse() && row.error != 0.0 {
                graph.read(links[at], |node| self.report(links[at], node, query.score(node.row()), guide))?;
            }
        }
        self.queue_group(links, &scores, 0)
    }

    /// Goes on until the guide has had enough or the frontier is empty.
    pub fn run<G: Guide>(&mut self, graph: &Graph, query: &Query, guide: &mut G) -> Result<()> {
        // On the way down, each node changes which is best, so looking ahead would be wasted.
        let (mut ahead, mut has_arrived) = (None, false);
        loop {
            let next = match ahead.take() {
                None => self.take(graph, guide)?,
                ahead => ahead,
            };
            let Some(id) = next else { return Ok(()) };
            if G::LOOKS_AHEAD && has_arrived && self.is_coded {
                ahead = self.take(graph, guide)?;
            }
            has_arrived |= graph.read(id, |node| self.visit(id, node, query, guide))?;
            while let Some(links) = self.links.pop() {
                self.follow(links, graph, query, guide)?;
            }
        }
    }

    /// Returns whether the node is in the walk's layer.
    #[inline]
    fn visit(&mut self, id: NodeId, node: Node, query: &Query, guide: &mut impl Guide) -> Result<bool> {
        let head = node.head();
        // The slot may have been freed, and used again, since the edge to it was read.
        if !matches!(head.state, state::LIVE | state::DOOMED) || head.level < self.level {
            return Ok(false);
        }
        let score = query.score(node.row());
        self.expand(node, query, score)?;
        if head.level > self.level {
            self.queue(head.next.get(), score)?;
        }
        self.report(id, node, score, guide)?;
        Ok(head.level == self.level)
    }

    #[inline]
    fn report(&mut self, id: NodeId, node: Node, score: f32, guide: &mut impl Guide) -> Result<()> {
        let is_wanted = node.head().state == state::LIVE && node.head().level == self.level;
        if is_wanted && (!node.layout.space.is_sparse() || self.reported.insert(id)?) {
            guide.found(id, node, score)?;
        }
        Ok(())
    }

    #[inline]
    fn expand(&mut self, node: Node, query: &Query, score: f32) -> Result<()> {
        let groups = node.targets().chunks(GROUP).map(|stored| {
            let mut targets = [NO_NODE.to_le_bytes(); GROUP];
            targets[..stored.len()].copy_from_slice(stored);
            targets.map(u32::from_le_bytes)
        });
        if !self.is_coded {
            self.links.extend(groups);
            return Ok(());
        }
        let row = node.row();
        // A product changes along an edge by the edge's own product with the query's direction.
        let (scale, distance, weight) =
            if query.gauge.is_product() { (0.0, 1.0, 0.0) } else { (row.scale, score, 1.0) };
        let residual = Residual { point: &query.point, node: (row.code, scale), distance };
        edges::estimate(&residual, score, weight, node.lengths(), node.codes(), &mut self.estimates);
        for (at, targets) in groups.enumerate() {
            let estimates = self.estimates.as_chunks().0[at];
            self.queue_group(targets, &estimates, self.visited.surely_contains(&targets))?;
        }
        Ok(())
    }
}
