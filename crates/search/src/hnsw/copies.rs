//! Rows with equal codes share a node. Those that do not fit in its head go in a chain of buckets.
//!
//! A pointer never moves, and a bucket is freed only with its node, so a reader misses no row.

use super::graph::Graph;
use super::node::{Head, NO_NODE, Node, NodeId, state};
use crate::{Error, Result, Tid};

/// Moves as many of `tids` as fit into the slot, and returns the rest.
fn fill<'a>(mut slot: Node<&mut [u8]>, mut tids: &'a [Tid]) -> &'a [Tid] {
    for place in slot.places_mut().iter_mut().filter(|place| Tid::read(*place) == Tid::DEAD) {
        let Some(tid) = tids.split_off_first() else { break };
        *place = tid.to_bytes();
    }
    tids
}

/// Adds rows to a node. Returns false, for a single row, if VACUUM has doomed the node first.
pub fn add_rows(graph: &Graph, id: NodeId, mut tids: &[Tid]) -> Result<bool> {
    // The slot to try: the node, and then its buckets from the first that may have room.
    let (mut at, mut steps) = (id, Steps::default());
    while !tids.is_empty() {
        let blocks = [graph.block_of(id), graph.block_of(at)];
        let (mut is_live, mut next) = (false, NO_NODE);
        let claim = |head: &mut Head, bucket: NodeId| {
            head.stamp = head.stamp.get().wrapping_add(1).into();
            if bucket != id {
                head.partner = bucket.into();
            }
            head.state == state::LIVE
        };
        let left = graph.edit(&blocks, |locked| {
            let head = locked.node(at).head();
            next =
                if at == id && head.partner.get() != NO_NODE { head.partner.get() } else { head.next.get() };
            is_live = claim(locked.node(id).head_mut(), at);
            Some(fill(locked.node(at), tids)).filter(|left| is_live && left.len() < tids.len())
        })?;
        if !is_live {
            return Ok(false);
        } else if let Some(left) = left {
            tids = left;
        } else if next != NO_NODE {
            at = steps.to(graph, next)?;
        } else {
            let mut bytes = vec![0; graph.layout.slot_bytes];
            let mut bucket = Node { layout: &graph.layout, bytes: &mut bytes[..] };
            *bucket.head_mut() = Head { partner: id.into(), state: state::BUCKET, ..Head::default() };
            let left = fill(bucket, tids);
            let added = graph.add_slot(&bytes, &blocks, |locked, bucket| {
                let is_last =
                    std::mem::replace(&mut locked.node(at).head_mut().next, bucket.into()) == NO_NODE;
                is_last && claim(locked.node(id).head_mut(), bucket)
            })?;
            (at, tids) = added.map_or((at, tids), |bucket| (bucket, left));
        }
    }
    Ok(true)
}

/// Shows `visit` the rows in one of a node's buckets, and returns the next bucket.
pub fn read_bucket(
    graph: &Graph,
    owner: NodeId,
    bucket: NodeId,
    mut visit: impl FnMut(Tid) -> Result<()>,
) -> Result<NodeId> {
    graph.read(bucket, |slot| {
        let head = slot.head();
        if head.state != state::BUCKET || head.partner.get() != owner {
            // All of the node's rows have died, and VACUUM has freed it.
            return Ok(NO_NODE);
        }
        slot.tids().try_for_each(&mut visit).map(|()| head.next.get())
    })
}

/// Notices a chain of buckets that has a loop.
#[derive(Default)]
pub struct Steps(usize);

impl Steps {
    pub fn to(&mut self, graph: &Graph, bucket: NodeId) -> Result<NodeId> {
        self.0 += 1;
        if self.0.is_multiple_of(1 << 16)
            && self.0 > graph.store.page_count() as usize * graph.layout.per_page
        {
            return Err(Error::Damaged(graph.block_of(bucket), "its chain of buckets has a loop"));
        }
        Ok(bucket)
    }
}
