//! A layered graph whose nodes carry codes of their edges. See `README.md` here.

mod build;
mod calibration;
mod check;
mod copies;
mod graph;
mod insert;
mod neighbourhood;
mod node;
mod peaks;
mod prune;
mod ruler;
mod search;
mod sets;
mod vacuum;
mod walk;

use crate::codec::Codec;
use crate::index::{Audit, Candidates, Effort, Facts, Method, Options, Originals};
use crate::job::Job;
use crate::query::Query;
use crate::rows::Row;
use crate::spool::Spool;
use crate::store::records::Reaper;
use crate::store::{Block, Store};
use crate::{Result, Tid};
use calibration::{MIN_NODES, calibrate};
use graph::{Graph, Root};
use node::{NO_NODE, state};
use ruler::Ruler;
use std::ops::{Range, RangeInclusive};

pub const M: RangeInclusive<u32> = 2..=100;
pub const DEFAULT_M: u32 = 16;
pub const EF_CONSTRUCTION: RangeInclusive<u32> = 4..=1000;
pub const DEFAULT_EF_CONSTRUCTION: u32 = 64;

/// A layer has about this many times as many nodes as the one above.
const LAYER_RATIO: usize = 32;
/// Up to this size, the insert that doubles the graph calibrates it. Past it, that would hold a writer up.
const MOST_PAGES_FOR_INSERT_TO_CALIBRATE: Block = 32_768;
/// VACUUM calibrates once this share of the nodes has come or gone.
const CHANGED_SHARE: u32 = 10;

/// Checks the graph: how many live nodes no path of pinned edges leads to. There are none between VACUUMs.
pub fn count_unanchored(store: &dyn Store, codec: &Codec) -> Result<usize> {
    let ((graph, root), mut live) = (Graph::open(store, codec)?, 0usize);
    graph.for_each_slot(|_, slot| {
        live += (slot.head().state == state::LIVE) as usize;
        Ok(())
    })?;
    Ok(live.saturating_sub(vacuum::count_reachable(&graph, &root)?))
}

pub struct Hnsw;

impl Method for Hnsw {
    fn build(
        &self,
        store: &dyn Store,
        codec: &Codec,
        rows: Spool,
        options: &Options,
        job: &Job,
    ) -> Result<()> {
        build::build(store, codec, rows, options, job)
    }

    fn insert(&self, store: &dyn Store, codec: &Codec, record: &[u8]) -> Result<()> {
        let (graph, root) = Graph::open(store, codec)?;
        insert::insert(&graph, &Ruler::new(codec), &root, record)?;
        let is_due =
            |root: &Root| root.nodes >= MIN_NODES && root.changed > root.calibrated.max(MIN_NODES / 2);
        if is_due(&root) && root.nodes / graph.layout.per_page as u32 <= MOST_PAGES_FOR_INSERT_TO_CALIBRATE {
            // Only one of several inserts does it, and a cancelled one does not make the next try again.
            let mut is_mine = false;
            graph.edit_root(|root| {
                is_mine = is_due(root);
                root.changed = if is_mine { root.calibrated / 2 } else { root.changed };
            })?;
            if is_mine {
                calibrate(&graph, codec, &Job::small())?;
            }
        }
        Ok(())
    }

    fn search(
        &self,
        store: &dyn Store,
        codec: &Codec,
        _: &Query,
        k: usize,
        effort: Effort,
    ) -> Result<Option<Box<dyn Candidates>>> {
        let (graph, root) = Graph::open(store, codec)?;
        if root.calibrated == 0 {
            return Ok(None);
        }
        Ok(Some(Box::new(search::Search::new(&graph, &root, k, effort)?)))
    }

    fn for_each_row(
        &self,
        store: &dyn Store,
        codec: &Codec,
        visit: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let (graph, mut with_buckets, mut skipped) = (Graph::open(store, codec)?.0, Vec::new(), Vec::new());
        for block in graph.blocks() {
            let holds_nodes = graph.read_block(block, |id, node| {
                let head = node.head();
                if head.state != state::LIVE || head.level > 0 {
                    return Ok(());
                }
                with_buckets
                    .extend((head.next != NO_NODE).then(|| (id, head.next.get(), node.record().to_vec())));
                node.tids().try_for_each(|tid| visit(Row { tid, ..node.row() }))
            })?;
            if !holds_nodes {
                crate::error::push(&mut skipped, block)?;
            }
            for (id, mut bucket, record) in with_buckets.drain(..) {
                let (mut visit, mut steps) =
                    (|tid: Tid| visit(Row { tid, ..Row::parse(&record) }), copies::Steps::default());
                while bucket != NO_NODE {
                    bucket = copies::read_bucket(&graph, id, steps.to(&graph, bucket)?, &mut visit)?;
                }
            }
        }
        graph.account_for(skipped)
    }

    fn delete(&self, store: &dyn Store, codec: &Codec, reaper: &mut Reaper, _: &Job) -> Result<()> {
        vacuum::delete(&Graph::open(store, codec)?.0, reaper)
    }

    fn maintain(
        &self,
        store: &dyn Store,
        codec: &Codec,
        _: &Options,
        _: &dyn Originals,
        job: &Job,
    ) -> Result<()> {
        let (graph, root) = Graph::open(store, codec)?;
        if root.has_doomed != 0 {
            vacuum::remove_doomed(&graph, codec, job)?;
        }
        let root = Root::read(store)?;
        let is_due =
            root.changed > root.calibrated / CHANGED_SHARE || root.calibrated == 0 && root.nodes >= MIN_NODES;
        if is_due { calibrate(&graph, codec, job) } else { Ok(()) }
    }

    fn check(&self, store: &dyn Store, codec: &Codec, audit: &mut Audit) -> Result<()> {
        check::check(store, codec, audit)
    }

    fn mark_pages(&self, store: &dyn Store, codec: &Codec, mark: &mut dyn FnMut(Range<Block>)) -> Result<()> {
        let graph = Graph::open(store, codec)?.0;
        for block in graph.blocks() {
            if graph.adopt(block)? {
                mark(block..block + graph.layout.span as Block);
            }
        }
        Ok(())
    }

    fn facts(&self, store: &dyn Store, codec: &Codec) -> Result<Facts> {
        let (graph, root) = Graph::open(store, codec)?;
        let layout = graph.layout;
        let [mut rows, mut slots, mut free, mut nodes, mut upper, mut edges] = [0; 6];
        graph.for_each_slot(|_, slot| {
            let head = slot.head();
            (rows, slots) = (rows + slot.tids().count(), slots + 1);
            free += (head.state == state::FREE) as usize;
            if head.state == state::LIVE {
                *if head.level == 0 { &mut nodes } else { &mut upper } += 1;
                edges += slot.links().count();
            }
            Ok(())
        })?;
        let counts = vec![
            ("m", root.m as usize),
            ("ef_construction", root.ef_construction as usize),
            ("nodes", nodes),
            ("upper nodes", upper),
            ("layers", root.entrances[0].level as usize + 1),
            ("edges", edges),
            ("edge code bits", 32 * layout.words),
            ("free slots", free),
            ("nodes when calibrated", root.calibrated as usize),
        ];
        Ok(Facts { rows, counts, pages: vec![("graph", slots / layout.per_page * layout.span)] })
    }
}
