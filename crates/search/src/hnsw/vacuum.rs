//! Takes out the nodes that have lost their rows: dooms them, links around them, and frees their slots.
//!
//! Every step can be done again, and the root says that there are doomed nodes until the last is freed.

use super::build;
use super::copies::{Steps, read_bucket};
use super::graph::{Graph, Root};
use super::insert::insert_in_layer;
use super::neighbourhood::{Neighbourhood, Seek};
use super::node::{Edge, Link, NO_NODE, Node, NodeId, pointing_at, state};
use super::prune::Pruner;
use super::ruler::Ruler;
use super::sets::Bitmap;
use super::walk::Walk;
use crate::codec::Codec;
use crate::error::push;
use crate::job::Job;
use crate::store::records::Reaper;
use crate::store::{Block, Writers, fixed};
use crate::{Result, Tid};

/// A node with coded edges looks for new ones once this share of its places is empty.
const EMPTY_SHARE: usize = 8;
/// With more than this share of the nodes doomed, linking all anew is quicker than repairing each, and better.
const RELINK_SHARE: usize = 12;
/// The same where edges rank by products, and a repair takes a longer walk.
const PRODUCT_RELINK_SHARE: usize = 32;

/// Removes dead rows' pointers, and dooms the nodes that have none left.
pub fn delete(graph: &Graph, reaper: &mut Reaper) -> Result<()> {
    let (mut announced, mut with_buckets) = (false, Vec::new());
    for block in graph.blocks() {
        let mut dead = Vec::new();
        graph.read_block(block, |id, slot| {
            for tid in slot.tids() {
                if (reaper.is_dead)(tid) { dead.push((id, tid)) } else { reaper.tally.live += 1 }
            }
            let has_buckets =
                slot.head().state == state::LIVE && slot.head().level == 0 && slot.head().next != NO_NODE;
            if has_buckets { push(&mut with_buckets, id) } else { Ok(()) }
        })?;
        if dead.is_empty() {
            continue;
        }
        if !std::mem::replace(&mut announced, true) {
            graph.edit_root(|root| root.has_doomed = 1)?;
        }
        reaper.tally.removed += dead.len();
        dead.sort_unstable();
        graph.edit(&[block], |locked| {
            for id in graph.layout.ids(block) {
                let mut slot = locked.node(id);
                let places = slot.places_mut().iter_mut();
                places
                    .filter(|place| dead.binary_search(&(id, Tid::read(*place))).is_ok())
                    .for_each(|place| place.fill(0));
                let head = slot.head();
                if head.state == state::LIVE
                    && head.level == 0
                    && head.next == NO_NODE
                    && slot.tids().next().is_none()
                {
                    slot.head_mut().state = state::DOOMED;
                }
            }
            Some(())
        })?;
    }
    with_buckets.into_iter().filter(|_| announced).try_for_each(|id| review_buckets(graph, id))
}

/// Dooms a node whose buckets are all empty, or lets inserts fill their gaps.
fn review_buckets(graph: &Graph, id: NodeId) -> Result<()> {
    let (before, mut rows) = graph.read(id, |node| Ok((node.head(), node.tids().count())))?;
    let (mut bucket, mut steps) = (before.next.get(), Steps::default());
    while bucket != NO_NODE && rows == 0 {
        bucket = read_bucket(graph, id, steps.to(graph, bucket)?, |_| {
            rows += 1;
            Ok(())
        })?;
    }
    let change = |node: &mut Node<&mut [u8]>| {
        let head = node.head_mut();
        if rows == 0 && head.stamp == before.stamp {
            head.state = state::DOOMED;
        }
        head.partner = head.next;
        (head.state != before.state || head.partner != before.partner).then_some(())
    };
    graph.edit(&[graph.block_of(id)], |locked| change(&mut locked.node(id))).map(drop)
}

pub fn remove_doomed(graph: &Graph, codec: &Codec, job: &Job) -> Result<()> {
    let doomed = doom_upper_layers(graph)?;
    let (ruler, mut pruner) = (Ruler::new(codec), Pruner::default());
    let share = if ruler.is_by_product() { PRODUCT_RELINK_SHARE } else { RELINK_SHARE };
    if doomed.iter().count() > Root::read(graph.store)?.nodes as usize / share {
        build::relink(graph, codec, &doomed, job)?;
    }
    graph.blocks().try_for_each(|block| repair(graph, &ruler, block, &doomed, &mut pruner))?;
    let nodes = anchor(graph, &ruler, &doomed)?;
    // Buckets first: they are known by their nodes.
    let mut buckets = Bitmap::default();
    graph.for_each_slot(|id, slot| match slot.head() {
        head if head.state == state::BUCKET && doomed.contains(head.partner.get()) => {
            buckets.insert(id).map(drop)
        }
        _ => Ok(()),
    })?;
    free(graph, &buckets)?;
    let freed = free(graph, &doomed)?;
    graph.edit_root(|root| {
        (root.has_doomed, root.nodes, root.changed) = (0, nodes, root.changed.saturating_add(freed))
    })
}

/// Dooms the copies of doomed nodes, and returns them all once no insert can link to any.
fn doom_upper_layers(graph: &Graph) -> Result<Bitmap> {
    // An insert under way may yet add a copy of a doomed node, or an edge to one.
    let wait_for_inserts = || drop(graph.store.writers(Writers::Exclusive));
    wait_for_inserts();
    let (mut doomed, mut upper) = (Bitmap::default(), Vec::new());
    graph.for_each_slot(|id, slot| match slot.head() {
        head if head.state == state::DOOMED => doomed.insert(id).map(drop),
        head if head.state == state::LIVE && head.level > 0 => {
            push(&mut upper, (head.level, id, head.next.get()))
        }
        _ => Ok(()),
    })?;
    upper.sort_unstable();
    for (_, id, below) in upper {
        if doomed.contains(below) && doomed.insert(id)? {
            graph.edit(&[graph.block_of(id)], |locked| {
                locked.node(id).head_mut().state = state::DOOMED;
                Some(())
            })?;
        }
    }
    wait_for_inserts();
    Ok(doomed)
}

/// Replaces the edges from one page to doomed nodes, by a short walk from each node that has some.
fn repair(graph: &Graph, ruler: &Ruler, block: Block, doomed: &Bitmap, pruner: &mut Pruner) -> Result<()> {
    let (degree, mut hurt) = (graph.layout.degree, Vec::new());
    graph.read_block(block, |id, node| {
        if node.head().state == state::LIVE && node.links().any(|(_, link)| doomed.contains(link.target)) {
            let left = node.links().filter(|(_, link)| !doomed.contains(link.target)).count();
            let is_weak = !graph.layout.is_coded() || left <= degree - degree / EMPTY_SHARE;
            hurt.push((id, node.head().level, is_weak.then(|| node.record().to_vec())));
        }
        Ok(())
    })?;
    let mut changes: Vec<(NodeId, Vec<Edge>)> = Vec::new();
    for (id, level, record) in hurt {
        let mut edges = Vec::new();
        if let Some(record) = record {
            let (mut walk, others) = (Walk::new(graph, level), Seek::AllBut(id));
            walk.queue(id, 0.0)?;
            // The best products of a row are less often each other's than its nearest are.
            let count = if ruler.is_by_product() { 2 * degree } else { degree };
            let near = Neighbourhood::find(graph, ruler, walk, &record, count, others)?;
            edges.extend(near.edges(graph, pruner).into_iter().map(|(edge, _)| edge));
        }
        changes.push((id, edges));
    }
    graph.replace_edges(&changes, |link, _| doomed.contains(link.target))
}

/// Makes every live node reachable again by pinned edges alone. Returns how many there are.
fn anchor(graph: &Graph, ruler: &Ruler, doomed: &Bitmap) -> Result<u32> {
    let (mut live, mut held, mut count) = (Vec::<Bitmap>::new(), Bitmap::default(), 0);
    graph.for_each_slot(|id, node| {
        let head = node.head();
        if head.state != state::LIVE {
            return Ok(());
        }
        live.resize_with(live.len().max(head.level as usize + 1), Bitmap::default);
        count += live[head.level as usize].insert(id)? as u32;
        children(node).try_for_each(|child| held.insert(child).map(drop))
    })?;
    let mut tree = Tree { graph, ruler, held, reached: Bitmap::default() };
    let entrances = Root::read(graph.store)?.entrances.map(|entrance| entrance.id);
    entrances
        .into_iter()
        .filter(|id| *id != NO_NODE && !doomed.contains(*id))
        .try_for_each(|id| tree.grow(id))?;
    let top = live
        .last()
        .and_then(|top| top.iter().next().filter(|_| !top.iter().any(|id| tree.reached.contains(id))));
    // The starts of the loose branches first, so that the rest come with them.
    for starts_only in [true, false] {
        for id in live.iter().rev().flat_map(Bitmap::iter) {
            let is_top = Some(id) == top;
            if !(tree.reached.contains(id) || starts_only && !is_top && tree.held.contains(id)) {
                tree.graft(id, is_top)?;
                tree.grow(id)?;
            }
        }
    }
    graph.edit_root(|root| {
        let old = std::mem::take(&mut root.entrances);
        let kept = old.into_iter().filter(|each| each.id != NO_NODE && !doomed.contains(each.id));
        kept.for_each(|each| root.add_entrance(each.id, each.level as u8));
    })?;
    Ok(count)
}

/// How many live nodes the entrances lead to by pinned edges.
pub fn count_reachable(graph: &Graph, root: &Root) -> Result<usize> {
    Ok(reachable(graph, root)?.iter().count())
}

pub fn reachable(graph: &Graph, root: &Root) -> Result<Bitmap> {
    let (mut stack, mut seen, mut live) =
        (root.entrances.map(|each| each.id).to_vec(), Bitmap::default(), Bitmap::default());
    while let Some(id) = stack.pop() {
        if id != NO_NODE && !seen.contains(id) {
            graph.read(id, |node| {
                seen.insert(id)?;
                if node.head().state == state::LIVE {
                    live.insert(id)?;
                }
                let is_node = matches!(node.head().state, state::LIVE | state::DOOMED);
                children(node).filter(|_| is_node).try_for_each(|child| push(&mut stack, child))
            })?;
        }
    }
    Ok(live)
}

/// The nodes that a node keeps reachable.
fn children(node: Node) -> impl Iterator<Item = NodeId> {
    let below = (node.head().level > 0).then(|| node.head().next.get());
    node.links()
        .filter(|(_, link)| link.pinned)
        .map(|(_, link)| link.target)
        .chain(below)
        .collect::<Vec<_>>()
        .into_iter()
}

struct Tree<'a> {
    graph: &'a Graph<'a>,
    ruler: &'a Ruler,
    /// The nodes that some live node has a pinned edge to, and those that an entrance leads to by such edges.
    held: Bitmap,
    reached: Bitmap,
}

impl Tree<'_> {
    /// Follows the pinned edges from a node, and pins the first edge that it meets to each node without one.
    fn grow(&mut self, from: NodeId) -> Result<()> {
        let (graph, mut stack) = (self.graph, vec![from]);
        self.reached.insert(from)?;
        while let Some(id) = stack.pop() {
            let (mut next, loose): (Vec<NodeId>, Vec<NodeId>) = graph.read(id, |node| {
                let targets = node.links().map(|(_, link)| link.target);
                let loose =
                    targets.filter(|target| !self.held.contains(*target) && !self.reached.contains(*target));
                Ok((children(node).collect(), loose.collect()))
            })?;
            if !loose.is_empty() {
                graph.edit(&[graph.block_of(id)], |locked| {
                    let (mut node, before) = (locked.node(id), next.len());
                    for (at, link) in node.links().collect::<Vec<_>>() {
                        if loose.contains(&link.target) && node.can_pin() {
                            node.set_link(at, Link { pinned: true, ..link });
                            next.push(link.target);
                        }
                    }
                    (next.len() > before).then_some(())
                })?;
            }
            for child in next {
                if self.reached.insert(child)? {
                    push(&mut stack, child)?;
                }
            }
        }
        Ok(())
    }

    /// Gives a node that no edge leads to a copy in the layer above, as a build would, or an entrance.
    fn graft(&mut self, id: NodeId, is_top: bool) -> Result<()> {
        let graph = self.graph;
        let (level, record) =
            graph.read(id, |node| Ok((node.head().level, pointing_at(id, node.record()))))?;
        if is_top {
            return graph.edit_root(|root| root.add_entrance(id, level));
        }
        insert_in_layer(graph, self.ruler, &Root::read(graph.store)?, &record, level + 1).map(drop)
    }
}

/// Empties slots and offers their pages to inserts. Returns how many there were.
fn free(graph: &Graph, slots: &Bitmap) -> Result<u32> {
    let (mut slots, mut count) = (slots.iter().peekable(), 0);
    while let Some(block) = slots.peek().map(|id| graph.block_of(*id)) {
        graph.edit(&[fixed::ROOT, block], |locked| {
            while let Some(id) = slots.next_if(|id| graph.block_of(*id) == block) {
                locked.node(id).bytes.fill(0);
                count += 1;
            }
            locked.offer(block);
            Some(())
        })?;
    }
    Ok(count)
}
