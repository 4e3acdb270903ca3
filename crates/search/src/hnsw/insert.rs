//! Adds a row: finds its neighbours, writes its node together with a pinned edge to it, and offers the
//! neighbours edges back.

use super::graph::{Graph, Root};
use super::node::{Edge, Link, NO_NODE, Node, NodeId, pointing_at, state};
use super::prune::{Pruner, choose_by_codes};
use super::search::Horizon;
use super::walk::{Guide, Walk};
use super::{LAYER_RATIO, copies};
use crate::query::{Query, Scored};
use crate::rows::{Row, Rows};
use crate::store::fixed;
use crate::{Result, Tid};
use vector_ann_kernels::rotation::mix;

#[derive(Clone, Copy)]
pub enum Seek {
    /// A node with the same code ends the walk.
    Twin,
    AllBut(NodeId),
}

/// The nodes nearest to a record, and their own records.
pub struct Neighbourhood<'a> {
    record: &'a [u8],
    horizon: Horizon,
    most_steps: usize,
    seek: Seek,
    twin: Option<NodeId>,
    /// Each with its place in `rows`. The nearest come first once the walk is over.
    nodes: Vec<Scored<(NodeId, usize)>>,
    rows: Rows,
}

impl Guide for Neighbourhood<'_> {
    #[inline]
    fn wants(&mut self, estimate: f32, steps: usize) -> bool {
        let horizon = self.horizon.score();
        self.twin.is_none() && estimate <= horizon && (steps < self.most_steps || horizon.is_infinite())
    }

    #[inline]
    fn spurns(&self, score: f32, _: usize) -> bool {
        score > self.horizon.score()
    }

    fn found(&mut self, id: NodeId, node: Node, score: f32) -> Result<()> {
        match self.seek {
            Seek::Twin if node.record()[Tid::BYTES..] == self.record[Tid::BYTES..] => self.twin = Some(id),
            Seek::AllBut(other) if other == id => return Ok(()),
            _ => {}
        }
        if score < self.horizon.score() {
            self.nodes.push(Scored::new(score, (id, self.rows.len())));
            self.rows.extend(node.record())?;
        }
        self.horizon.add(score)
    }
}

impl<'a> Neighbourhood<'a> {
    pub fn find(graph: &Graph, mut walk: Walk, record: &'a [u8], count: usize, seek: Seek) -> Result<Self> {
        let mut rows = Rows::from_records(record.len(), Vec::new());
        rows.reserve(2 * count)?;
        let (horizon, nodes) = (Horizon::new(count), Vec::with_capacity(2 * count));
        // Where thousands of nodes tie, any of them will do.
        let most_steps = count * if graph.layout.is_coded() { 8 } else { graph.layout.degree };
        let mut found = Neighbourhood { record, horizon, most_steps, seek, twin: None, nodes, rows };
        walk.run(graph, &Query::for_linking(graph.layout.space, Row::parse(record)), &mut found)?;
        found.nodes.sort_unstable();
        found.nodes.truncate(2 * count);
        Ok(found)
    }

    /// The link to each node, and its row.
    pub fn iter(&self) -> impl Iterator<Item = (Link, Row<'_>)> {
        let link =
            |node: &Scored<(NodeId, usize)>| Link { target: node.1.0, length: node.score(), pinned: false };
        self.nodes.iter().map(move |node| (link(node), self.rows.get(node.1.1)))
    }

    /// The record's edges, the essential ones first, each with its target's row.
    pub fn edges(&self, graph: &Graph, pruner: &mut Pruner) -> Vec<(Edge, Row<'_>)> {
        let (own, (links, rows)): (_, (Vec<_>, Vec<_>)) = (Row::parse(self.record), self.iter().unzip());
        let edge = |at: usize| (graph.layout.edge(own, rows[at], links[at]), rows[at]);
        pruner.choose(&graph.layout, &links, &rows).into_iter().map(edge).collect()
    }
}

/// The edges that a node should give up to take `edge`, whose target has `row`. `None` if it is better without.
fn make_room(graph: &Graph, id: NodeId, edge: &Edge, row: Row) -> Result<Option<Vec<NodeId>>> {
    let layout = &graph.layout;
    let (links, places, choice) = graph.read(id, |node| {
        let mut links: Vec<(usize, Link)> = node.links().chain([(layout.degree, edge.link)]).collect();
        links.sort_unstable_by_key(|(_, link)| link.length.to_bits());
        let (places, links): (Vec<usize>, Vec<Link>) = links.into_iter().unzip();
        let choice = match links.len() > layout.degree {
            true => layout.is_coded().then(|| choose_by_codes(node, &links, &places, &edge.code)),
            false => Some((0..links.len()).collect()),
        };
        Ok((links, places, choice))
    })?;
    let choose_by_records = || -> Result<Vec<usize>> {
        let mut records = Rows::from_records(layout.stride, Vec::new());
        for (link, _) in links.iter().zip(&places).filter(|(_, place)| **place < layout.degree) {
            graph.read(link.target, |node| records.extend(node.record()))?;
        }
        let mut rows: Vec<Row> = records.iter().collect();
        rows.insert(places.iter().take_while(|place| **place < layout.degree).count(), row);
        Ok(Pruner::default().choose(layout, &links, &rows))
    };
    let mut dropped = vec![true; links.len()];
    choice.map_or_else(choose_by_records, Ok)?.into_iter().for_each(|at| dropped[at] = false);
    let dropped = || (0..links.len()).filter(|at| dropped[*at]);
    Ok(dropped().all(|at| places[at] < layout.degree).then(|| dropped().map(|at| links[at].target).collect()))
}

/// The node may have changed since [`make_room`] saw it, which costs a worse choice at most.
fn exchange(mut node: Node<&mut [u8]>, dropped: &[NodeId], edge: &Edge) -> bool {
    node.remove_edges(|link| !link.pinned && dropped.contains(&link.target));
    node.head().state == state::LIVE && node.add_edge(edge)
}

/// Gives node `from` an edge, if that improves it.
pub fn offer_edge(graph: &Graph, from: NodeId, edge: &Edge, row: Row) -> Result<bool> {
    let Some(dropped) = make_room(graph, from, edge, row)? else { return Ok(false) };
    Ok(graph
        .edit(&[graph.block_of(from)], |locked| exchange(locked.node(from), &dropped, edge).then_some(()))?
        .is_some())
}

/// Writes a node and its way in: a pinned edge from the nearest node that can take one, or an entrance.
fn add_node(
    graph: &Graph,
    near: &Neighbourhood,
    bytes: &[u8],
    level: u8,
) -> Result<(NodeId, Option<NodeId>)> {
    let own = Row::parse(near.record);
    for (Link { target: parent, length, .. }, row) in near.iter() {
        let mut edge = graph.layout.edge(row, own, Link { target: NO_NODE, length, pinned: true });
        let dropped = make_room(graph, parent, &edge, own)?.unwrap_or_default();
        let added = graph.add_slot(bytes, &[graph.block_of(parent)], |locked, id| {
            edge.link.target = id;
            exchange(locked.node(parent), &dropped, &edge)
        })?;
        if let Some(id) = added {
            return Ok((id, Some(parent)));
        }
    }
    let added = graph.add_slot(bytes, &[fixed::ROOT], |locked, id| {
        locked.root().add_entrance(id, level);
        true
    })?;
    Ok((added.expect("an entrance is never refused"), None))
}

/// Returns the new node, or `None` if the row has joined an equal one.
pub fn insert_in_layer(graph: &Graph, root: &Root, record: &[u8], level: u8) -> Result<Option<NodeId>> {
    let (layout, own) = (&graph.layout, Row::parse(record));
    let count = (root.ef_construction as usize).max(layout.degree);
    let find = |seek| Neighbourhood::find(graph, Walk::from_top(graph, root, level)?, record, count, seek);
    let mut near = find(if level == 0 { Seek::Twin } else { Seek::AllBut(NO_NODE) })?;
    if let Some(twin) = near.twin {
        if copies::add_rows(graph, twin, &[own.tid])? {
            return Ok(None);
        }
        near = find(Seek::AllBut(twin))?;
    }
    let edges = near.edges(graph, &mut Pruner::default());
    let mut bytes = vec![0; layout.record().end];
    layout.write(&mut bytes, level, record, edges.iter().map(|(edge, _)| *edge));
    let (id, parent) = add_node(graph, &near, &bytes, level)?;
    // Each edge back costs a page of WAL after a checkpoint, so there are fewer than `m`.
    let mut wanted = root.m - root.m / 8 - 1;
    for (Edge { link, .. }, row) in edges.iter().filter(|(edge, _)| Some(edge.link.target) != parent) {
        if wanted > 0
            && offer_edge(graph, link.target, &layout.edge(*row, own, Link { target: id, ..*link }), own)?
        {
            wanted -= 1;
        }
    }
    Ok(Some(id))
}

pub fn insert(graph: &Graph, root: &Root, record: &[u8]) -> Result<()> {
    let top = mix(2, Tid::read(record).0).trailing_zeros() / LAYER_RATIO.ilog2();
    let mut below = insert_in_layer(graph, root, record, 0)?;
    for level in 1..=top as u8 {
        let Some(id) = below else { break };
        below = insert_in_layer(graph, root, &pointing_at(id, record), level)?;
    }
    Ok(())
}
