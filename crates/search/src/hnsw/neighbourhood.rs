//! The nodes that a row's edges are chosen from, found by a walk.

use super::graph::Graph;
use super::node::{Edge, Link, Node, NodeId, state};
use super::prune::Pruner;
use super::ruler::Ruler;
use super::search::Horizon;
use super::walk::{Guide, Walk};
use crate::clusters::lists::hash;
use crate::query::Scored;
use crate::rows::{Row, Rows};
use crate::{Result, Tid};
use vector_ann_kernels::edges::pack_length;
use vector_ann_kernels::rotation::mix;

/// How far down a parent is looked for. Pinned edges may form a loop.
const MOST_GENERATIONS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Seek {
    /// A node with the same code ends the walk.
    Twin,
    AllBut(NodeId),
}

#[derive(Clone, Copy)]
struct Neighbour {
    link: Link,
    /// Its place in [`Neighbourhood::rows`].
    row: usize,
    can_pin: bool,
}

/// The nodes that rank best for a record, and their own records.
pub struct Neighbourhood<'a> {
    pub record: &'a [u8],
    pub twin: Option<NodeId>,
    ruler: &'a Ruler,
    horizon: Horizon,
    most_steps: usize,
    seek: Seek,
    /// A node that seems to be the twin, from the edge to it.
    likely_twin: Option<NodeId>,
    /// The best come first once the walk is over.
    nodes: Vec<Neighbour>,
    rows: Rows,
}

impl Guide for Neighbourhood<'_> {
    #[inline]
    fn wants(&mut self, estimate: f32, steps: usize) -> bool {
        let horizon = self.horizon.score();
        self.twin.or(self.likely_twin).is_none()
            && estimate <= horizon
            && (steps < self.most_steps || horizon.is_infinite())
    }

    fn found(&mut self, id: NodeId, node: Node, score: f32) -> Result<()> {
        if self.seek == Seek::AllBut(id) {
            return Ok(());
        }
        self.note_twin(id, node);
        if score < self.horizon.score() {
            let link = match self.ruler.is_by_product() {
                true => self.measure(id, node),
                false => Link::of_length(id, score),
            };
            self.keep(link, node)?;
        }
        self.horizon.add(score)
    }
}

impl<'a> Neighbourhood<'a> {
    pub fn find(
        graph: &Graph,
        ruler: &'a Ruler,
        mut walk: Walk,
        record: &'a [u8],
        count: usize,
        seek: Seek,
    ) -> Result<Self> {
        let mut rows = Rows::from_records(record.len(), Vec::new());
        rows.reserve(2 * count)?;
        let (horizon, nodes) = (Horizon::new(count), Vec::with_capacity(2 * count));
        // Where thousands of nodes tie, any of them will do.
        let most_steps = count * if graph.layout.is_coded() { 8 } else { graph.layout.degree };
        let (twin, likely_twin, query) = (None, None, ruler.query(Row::parse(record)));
        let mut found =
            Neighbourhood { record, twin, ruler, horizon, most_steps, seek, likely_twin, nodes, rows };
        walk.run(graph, &query, &mut found)?;
        while found.check_likely_twin(graph)? {
            walk.run(graph, &query, &mut found)?;
        }
        found.nodes.sort_unstable_by_key(|node| Scored::new(node.link.rank, node.link.target));
        found.nodes.truncate(2 * count);
        Ok(found)
    }

    fn keep(&mut self, link: Link, node: Node) -> Result<()> {
        self.nodes.push(Neighbour { link, row: self.rows.len(), can_pin: node.can_pin() });
        self.rows.extend(node.record())
    }

    fn note_twin(&mut self, id: NodeId, node: Node) {
        if self.seek == Seek::Twin && node.record()[Tid::BYTES..] == self.record[Tid::BYTES..] {
            self.twin = Some(id);
        }
    }

    /// A short row is not among its own best products, so a walk meets only the edges to its twin.
    fn measure(&mut self, id: NodeId, node: Node) -> Link {
        let own = Row::parse(self.record);
        let link = self.ruler.links_from(own)(id, node.row());
        if self.seek == Seek::Twin {
            let (length, mut code) = (pack_length(link.length, false), None);
            let mut alike = node.links().filter(|(_, other)| pack_length(other.length, false) == length);
            let mut code = || *code.get_or_insert_with(|| node.layout.edge(node.row(), own, link).code);
            let likely = alike.find(|(place, _)| node.code(*place) == code());
            self.likely_twin = likely.map(|(_, link)| link.target).or(self.likely_twin);
        }
        link
    }

    /// Returns whether there was one.
    fn check_likely_twin(&mut self, graph: &Graph) -> Result<bool> {
        let Some(id) = self.likely_twin.take() else { return Ok(false) };
        graph.read(id, |node| {
            if node.holds_rows() {
                self.note_twin(id, node);
            }
            Ok(true)
        })
    }

    /// The record's edges, the essential ones first, each with its target's row.
    pub fn edges(&self, graph: &Graph, pruner: &mut Pruner) -> Vec<(Edge, Row<'_>)> {
        let (links, rows): (Vec<_>, Vec<_>) =
            self.nodes.iter().map(|node| (node.link, self.rows.get(node.row))).unzip();
        let edge = |at: usize| (graph.layout.edge(Row::parse(self.record), rows[at], links[at]), rows[at]);
        pruner.choose(&graph.layout, &links, &rows).into_iter().map(edge).collect()
    }

    /// The link to each node that had room for a pinned edge, and its row, the nearest first.
    pub fn parents(&self) -> impl Iterator<Item = (Link, Row<'_>)> {
        let mut parents: Vec<_> = self.nodes.iter().filter(|node| node.can_pin).collect();
        parents.sort_by(|a, b| a.link.length.total_cmp(&b.link.length));
        parents.into_iter().map(|node| (node.link, self.rows.get(node.row)))
    }

    /// Where all the nodes are full, as hubs are, adds one of their descendants that has room. The way down
    /// depends on the record's code alone, so it may find the twin instead.
    pub fn find_parent(&mut self, graph: &Graph) -> Result<()> {
        let nearest = self.nodes.iter().map(|node| Scored::new(node.link.length, node.link.target)).min();
        let is_needed = self.twin.is_none() && !self.nodes.iter().any(|node| node.can_pin);
        let mut next = nearest.filter(|_| is_needed).map(|nearest| nearest.1);
        let seed = hash(&self.record[Tid::BYTES..]);
        for _ in 0..MOST_GENERATIONS {
            let Some(id) = next.filter(|_| self.twin.is_none()) else { break };
            next = graph.read(id, |node| {
                let link = self.measure(id, node);
                if node.head().state == state::LIVE && node.can_pin() {
                    return self.keep(link, node).map(|()| None);
                }
                let children = node.links().filter(|(_, link)| link.pinned).map(|(_, link)| link.target);
                Ok(children.min_by_key(|child| mix(seed, *child as u64)))
            })?;
            self.check_likely_twin(graph)?;
        }
        Ok(())
    }
}
