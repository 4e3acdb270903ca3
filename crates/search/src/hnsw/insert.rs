//! Adds a row: finds its neighbours, writes its node together with a pinned edge to it, and offers the
//! neighbours edges back.

use super::graph::{Graph, Root};
use super::neighbourhood::{Neighbourhood, Seek};
use super::node::{Edge, Link, NO_NODE, Node, NodeId, pointing_at, state};
use super::prune::{Pruner, choose_by_codes};
use super::ruler::Ruler;
use super::walk::Walk;
use super::{LAYER_RATIO, copies};
use crate::query::Scored;
use crate::rows::{Row, Rows};
use crate::store::fixed;
use crate::{Result, Tid};
use vector_ann_kernels::rotation::mix;

/// The edges that a node should give up to take `edge`, whose target has `row`. `None` if it is better without.
fn make_room(graph: &Graph, id: NodeId, edge: &Edge, row: Row) -> Result<Option<Vec<NodeId>>> {
    let layout = &graph.layout;
    let (links, places, choice) = graph.read(id, |node| {
        let mut links: Vec<(usize, Link)> = node.links().chain([(layout.degree, edge.link)]).collect();
        links.sort_unstable_by_key(|(_, link)| Scored::new(link.rank, ()));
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
    for (link, row) in near.parents() {
        let parent = link.target;
        let mut edge = graph.layout.edge(row, own, Link { pinned: true, ..link.back_to(NO_NODE) });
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
pub fn insert_in_layer(
    graph: &Graph,
    ruler: &Ruler,
    root: &Root,
    record: &[u8],
    level: u8,
) -> Result<Option<NodeId>> {
    let (layout, own) = (&graph.layout, Row::parse(record));
    let count = (root.ef_construction as usize).max(layout.degree);
    let find = |seek| {
        let mut near =
            Neighbourhood::find(graph, ruler, Walk::from_top(graph, root, level)?, record, count, seek)?;
        near.find_parent(graph).map(|()| near)
    };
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
        if wanted > 0 && offer_edge(graph, link.target, &layout.edge(*row, own, link.back_to(id)), own)? {
            wanted -= 1;
        }
    }
    Ok(Some(id))
}

pub fn insert(graph: &Graph, ruler: &Ruler, root: &Root, record: &[u8]) -> Result<()> {
    let top = mix(2, Tid::read(record).0).trailing_zeros() / LAYER_RATIO.ilog2();
    let mut below = insert_in_layer(graph, ruler, root, record, 0)?;
    for level in 1..=top as u8 {
        let Some(id) = below else { break };
        below = insert_in_layer(graph, ruler, root, &pointing_at(id, record), level)?;
    }
    Ok(())
}
