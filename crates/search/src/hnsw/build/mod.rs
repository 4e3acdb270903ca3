//! Builds the graph in bulk, a layer at a time, within the job's memory.
//!
//! 1. `lists` sorts the rows into small lists of similar ones, which gives each its number and its slot.
//! 2. `nearest` compares each row with those of its nearest lists.
//! 3. `link` prunes those candidates, adds the edges back, and writes the pages.
//!
//! Each node also picks a parent among its nearest that has a lower hash than its own, so parents form a
//! forest. Its roots are spread evenly, with one at least in every tight cluster. They make the next layer.

mod gather;
mod link;
mod lists;
mod nearest;

use super::graph::{Graph, Root};
use super::node::{Layout, NodeId};
use super::{DEFAULT_EF_CONSTRUCTION, DEFAULT_M, calibration, copies};
use crate::codec::Codec;
use crate::index::Options;
use crate::job::Job;
use crate::spool::Spool;
use crate::store::{Block, Store};
use crate::{Result, Tid};
use lists::Lists;
use zerocopy::FromZeros;

/// One layer in the making. Its nodes are known by their positions in `lists.rows`.
struct Layer<'a> {
    graph: &'a Graph<'a>,
    job: &'a Job<'a>,
    lists: Lists<'a>,
    level: u8,
    first_block: Block,
    /// How many candidates each node considers.
    candidates: usize,
    /// The memory that the rows leave.
    memory: usize,
}

fn id_of(layout: &Layout, first_block: Block, number: u32) -> NodeId {
    layout.ids(first_block).start + number * layout.span as u32
}

pub fn build(store: &dyn Store, codec: &Codec, rows: Spool, options: &Options, job: &Job) -> Result<()> {
    let m = options.m.unwrap_or(DEFAULT_M);
    let ef_construction = options.ef_construction.unwrap_or(DEFAULT_EF_CONSTRUCTION);
    Root { m, ef_construction, ..Root::new_zeroed() }.write(store);
    let graph = &Graph::open(store, codec)?.0;
    let (mut rows, mut level): (Spool, u8) = (rows, 0);
    while !rows.is_empty() {
        let (lists, copies) = Lists::sort(codec, rows, level == 0, job)?;
        let (count, in_memory) = (lists.rows.len(), lists.rows.is_in_memory() as usize);
        let layer = Layer {
            graph,
            job,
            level,
            first_block: graph.allocate(count)?,
            candidates: (ef_construction as usize).max(graph.layout.degree).max(super::LAYER_RATIO),
            memory: job.memory.saturating_sub(in_memory * count * codec.stride()).max(job.memory / 2),
            lists,
        };
        rows = layer.link()?;
        let id = |number| id_of(&graph.layout, layer.first_block, number);
        graph.offer(graph.block_of(id(count as u32 - 1)))?;
        graph.edit_root(|root| root.nodes += count as u32)?;
        for range in copies.ranges(1 << 18) {
            let mut copies: Vec<(u32, Tid)> =
                copies.read(range)?.chunks_exact(lists::COPY_BYTES).map(lists::parse_copy).collect();
            copies.sort_unstable();
            for same in copies.chunk_by(|a, b| a.0 == b.0) {
                copies::add_rows(graph, id(same[0].0), &same.iter().map(|copy| copy.1).collect::<Vec<_>>())?;
            }
        }
        if rows.len() == 1 {
            let top = Tid::read(&rows.read(0..1)?).0 as NodeId;
            graph.edit_root(|root| root.add_entrance(top, level))?;
            break;
        }
        level += 1;
    }
    calibration::calibrate(graph, codec, job)
}
