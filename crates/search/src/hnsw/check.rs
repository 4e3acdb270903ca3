//! Checks that every edge, entrance and bucket leads where it should, and that every node can be reached.

use super::graph::{Graph, Root};
use super::node::{Head, NO_NODE, NodeId, state};
use super::sets::Bitmap;
use super::vacuum;
use crate::codec::Codec;
use crate::error::{filled, push};
use crate::index::Audit;
use crate::store::{Block, NO_BLOCK, Store, fixed};
use crate::{Error, Result};

/// The layer of each slot that held a node when the check began.
struct Layers<'a>(&'a Graph<'a>, Vec<Option<u8>>);

impl Layers<'_> {
    fn of(head: Head) -> Option<u8> {
        matches!(head.state, state::LIVE | state::DOOMED).then_some(head.level)
    }

    fn holds(&self, id: NodeId, level: u8) -> Result<bool> {
        if self.1.get(id as usize) == Some(&Some(level)) {
            return Ok(true);
        }
        // It may have come since.
        match self.0.read(id, |node| Ok(Layers::of(node.head()) == Some(level))) {
            Err(Error::Reused(_)) => Ok(false),
            holds => holds,
        }
    }
}

pub fn check(store: &dyn Store, codec: &Codec, audit: &mut Audit) -> Result<()> {
    let (graph, root) = Graph::open(store, codec)?;
    let (blocks, mut live) = (graph.blocks(), Bitmap::default());
    let mut layers = Layers(&graph, filled(None, blocks.end as usize * graph.layout.per_page)?);
    for block in blocks.clone() {
        audit.attempt(|audit| {
            let holds_nodes = graph.read_block(block, |id, slot| {
                audit.require(slot.head().state <= state::BUCKET, block, "it has a slot of no known kind");
                layers.1[id as usize] = Layers::of(slot.head());
                if slot.head().state == state::LIVE { live.insert(id).map(drop) } else { Ok(()) }
            })?;
            audit.claim(block..block + holds_nodes as Block * graph.layout.span as Block)
        })?;
    }
    for block in blocks {
        audit.attempt(|audit| check_pointers(&graph, block, &layers, audit))?;
    }
    audit.attempt(|audit| check_free_list(&graph, &root, audit))?;

    // VACUUM takes edges away before it adds others, and may have been interrupted in between.
    let root = Root::read(store)?;
    if root.has_doomed == 0 {
        for entrance in root.entrances.iter().filter(|entrance| entrance.id != NO_NODE) {
            let holds = layers.holds(entrance.id, entrance.level as u8)?;
            audit.require(holds, fixed::ROOT, "it has an entrance that leads to no node of its layer");
        }
        let reached = vacuum::reachable(&graph, &root)?;
        if Root::read(store)?.has_doomed == 0 {
            for id in live.iter() {
                audit.require(
                    reached.contains(id),
                    graph.block_of(id),
                    "it has a node that cannot be reached",
                );
            }
        }
    }
    Ok(())
}

fn check_pointers(graph: &Graph, block: Block, layers: &Layers, audit: &mut Audit) -> Result<()> {
    let mut pointers = Vec::new();
    graph.read_block(block, |_, slot| {
        let head = slot.head();
        if head.state == state::BUCKET {
            push(&mut pointers, (head.partner.get(), 0, "it has a bucket without a node"))?;
        } else if head.state == state::LIVE {
            for (_, link) in slot.links() {
                audit.require(!link.length.is_nan(), block, "it has an edge without a length");
                push(&mut pointers, (link.target, head.level, "it has an edge to no node of its layer"))?;
            }
            if let Some(below) = head.level.checked_sub(1) {
                push(&mut pointers, (head.next.get(), below, "it has a node with none below it"))?;
            }
        }
        Ok(())
    })?;
    for (target, level, problem) in pointers {
        audit.require(layers.holds(target, level)?, block, problem);
    }
    Ok(())
}

fn check_free_list(graph: &Graph, root: &Root, audit: &mut Audit) -> Result<()> {
    let (mut block, mut seen) = (root.free, Bitmap::default());
    while block != NO_BLOCK {
        let (is_offered, next) = graph.offered(block)?;
        let is_sound = is_offered && seen.insert(block)?;
        audit.require(is_sound, block, "it breaks the list of pages with free slots");
        block = if is_sound { next } else { NO_BLOCK };
    }
    Ok(())
}
