//! Builds the graph in bulk, a layer at a time, within the job's memory.
//!
//! 1. `clusters::lists` sorts the rows into small lists of similar ones. That gives each its number
//!    and its slot.
//! 2. `nearest` compares each row with those of its nearest lists.
//! 3. `link` prunes those candidates, adds the edges back, and prunes again.
//!
//! Each node also picks a parent among its nearest that has a lower hash than its own, so parents form a
//! forest. Its roots are spread evenly, with one at least in every tight cluster. They make the next layer.

mod gather;
mod link;
mod nearest;

use super::copies::add_rows;
use super::graph::{Graph, Root};
use super::node::{Edge, Link, NodeId, pointing_at};
use super::ruler::Ruler;
use super::sets::Bitmap;
use super::{DEFAULT_EF_CONSTRUCTION, DEFAULT_M, LAYER_RATIO, calibration};
use crate::clusters::lists::{COPY_BYTES, Lists, parse_copy};
use crate::codec::Codec;
use crate::index::Options;
use crate::job::Job;
use crate::spool::Spool;
use crate::store::{BODY_BYTES, Store};
use crate::{Result, Tid};
use gather::{Gathered, Task};
use link::edges_of;
use zerocopy::FromZeros;

/// One layer in the making. Its nodes are known by their positions in `lists.rows`.
struct Layer<'a> {
    graph: &'a Graph<'a>,
    job: &'a Job<'a>,
    lists: Lists<'a>,
    /// How many candidates each node considers.
    candidates: usize,
    ruler: Ruler,
    /// The memory that the rows leave.
    memory: usize,
}

impl<'a> Layer<'a> {
    fn new(
        graph: &'a Graph,
        codec: &Codec,
        lists: Lists<'a>,
        ef_construction: u32,
        job: &'a Job,
    ) -> Layer<'a> {
        let held = if lists.rows.is_in_memory() { lists.rows.len() * lists.rows.stride() } else { 0 };
        let candidates = (ef_construction as usize).max(graph.layout.degree).max(LAYER_RATIO);
        Layer {
            graph,
            job,
            lists,
            candidates,
            ruler: Ruler::new(codec),
            memory: job.memory.saturating_sub(held).max(job.memory / 2),
        }
    }

    /// Writes the nodes on new pages. Returns the records of the next layer, each pointing at its node here.
    fn write(&self, level: u8, copies: &Spool) -> Result<Spool<'a>> {
        let (graph, layout, count) = (self.graph, self.graph.layout, self.lists.rows.len());
        let first = layout.ids(graph.allocate(count)?).start;
        let id = |number: u32| first + number * layout.span as u32;
        let ruler = &self.ruler;
        let pages_of = |task: Task, gathered: &Gathered| {
            let mut bytes = vec![0; task.links.len().div_ceil(layout.per_page) * layout.span * BODY_BYTES];
            let start = layout.locate(id(task.first as u32)).0;
            for (node, edges) in edges_of(&layout, ruler, task, gathered, id) {
                let (block, slot) = layout.locate(id(node));
                let offset = (block - start) as usize * BODY_BYTES + slot.start;
                layout.write(&mut bytes[offset..], level, gathered.record(node), edges);
            }
            (start, bytes)
        };
        let roots = self.link(true, pages_of, |(block, bytes)| {
            graph.put(block, &bytes);
            Ok(())
        })?;
        graph.offer(graph.block_of(id(count as u32 - 1)))?;
        graph.edit_root(|root| root.nodes += count as u32)?;

        for range in copies.ranges(1 << 18) {
            let mut copies: Vec<_> = copies.read(range)?.chunks_exact(COPY_BYTES).map(parse_copy).collect();
            copies.sort_unstable();
            for same in copies.chunk_by(|a, b| a.0 == b.0) {
                add_rows(graph, id(same[0].0), &same.iter().map(|copy| copy.1).collect::<Vec<_>>())?;
            }
        }
        let mut above = Spool::new(self.job.host, layout.stride, self.memory / 4);
        for root in roots {
            let record = self.lists.rows.read(root as usize..root as usize + 1)?;
            above.extend(&pointing_at(id(root), &record))?;
        }
        Ok(above)
    }
}

pub fn build(store: &dyn Store, codec: &Codec, rows: Spool, options: &Options, job: &Job) -> Result<()> {
    let m = options.m.unwrap_or(DEFAULT_M);
    let ef_construction = options.ef_construction.unwrap_or(DEFAULT_EF_CONSTRUCTION);
    Root { m, ef_construction, ..Root::new_zeroed() }.write(store);
    let graph = &Graph::open(store, codec)?.0;
    let (mut rows, mut level): (Spool, u8) = (rows, 0);
    while !rows.is_empty() {
        let (lists, copies) = Lists::small(codec, rows, level == 0, job)?;
        rows = Layer::new(graph, codec, lists, ef_construction, job).write(level, &copies)?;
        if rows.len() == 1 {
            let top = Tid::read(&rows.read(0..1)?).0 as NodeId;
            graph.edit_root(|root| root.add_entrance(top, level))?;
            break;
        }
        level += 1;
    }
    calibration::calibrate(graph, codec, job)
}

/// Gives the bottom layer's live nodes the edges that a build would, where they lie.
///
/// They keep their pinned edges, and those to nodes that were inserted meanwhile.
pub fn relink(graph: &Graph, codec: &Codec, doomed: &Bitmap, job: &Job) -> Result<()> {
    let (layout, mut members) = (graph.layout, Bitmap::default());
    let (mut rows, mut records) = (Spool::new(job.host, layout.stride, job.memory / 2), Vec::new());
    for block in graph.blocks() {
        graph.read_block(block, |id, node| {
            if node.holds_rows() && members.insert(id)? {
                records.push(pointing_at(id, node.record()));
            }
            Ok(())
        })?;
        records.drain(..).try_for_each(|record| rows.extend(&record))?;
    }
    if rows.is_empty() {
        return Ok(());
    }
    let (lists, ruler) = (Lists::small(codec, rows, false, job)?.0, Ruler::new(codec));
    let work = |task: Task, gathered: &Gathered| {
        let id = |number| Tid::read(gathered.record(number)).0 as NodeId;
        let mut nodes: Vec<_> =
            edges_of(&layout, &ruler, task, gathered, id).map(|(node, edges)| (id(node), edges)).collect();
        nodes.sort_unstable_by_key(|node| node.0);
        nodes
    };
    let finish = |nodes: Vec<(NodeId, Vec<Edge>)>| {
        nodes.chunk_by(|a, b| graph.block_of(a.0) == graph.block_of(b.0)).try_for_each(|nodes| {
            let is_unwanted = |link: Link, edges: &[Edge]| {
                let is_chosen = || edges.iter().any(|edge| edge.link.target == link.target);
                doomed.contains(link.target) || !link.pinned && members.contains(link.target) && !is_chosen()
            };
            graph.replace_edges(nodes, is_unwanted)
        })
    };
    Layer::new(graph, codec, lists, Root::read(graph.store)?.ef_construction, job)
        .link(false, work, finish)
        .map(drop)
}
