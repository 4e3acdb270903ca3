//! The graph's pages: the root, reading and changing nodes, and finding a free slot.

use super::node::{Edge, Layout, Link, NO_NODE, Node, NodeId, state};
use super::{EF_CONSTRUCTION, M};
use crate::calibration::Tolls;
use crate::codec::Codec;
use crate::store::allocator;
use crate::store::{BODY_BYTES, Block, NO_BLOCK, Page, Store, fixed};
use crate::{Error, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// These pages are never freed, so they need no tags of their own.
const NODES_TAG: u32 = fixed::tag(0x100);
const TAILS_TAG: u32 = fixed::tag(0x101);
const ROOT_TAG: u32 = fixed::tag(fixed::ROOT);
/// The word of a page's `Page::extra` that tells how many free slots it brought to the free list.
/// It is zero just when the page is not on the list.
const OFFERED: usize = 0;
/// Any more of the record of each of a node's neighbours would only queue up for memory.
const FORESEEN_BYTES: usize = 512;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Entrance {
    pub id: NodeId,
    pub level: u32,
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Root {
    pub m: u32,
    pub ef_construction: u32,
    /// The top of the list of pages that have free slots.
    pub free: Block,
    /// About how many nodes there are, and how many have come or gone since the calibration.
    pub nodes: u32,
    pub changed: u32,
    /// How many there were at the calibration, or zero without one.
    pub calibrated: u32,
    /// Not zero while some nodes may be doomed.
    pub has_doomed: u32,
    pub tolls: Tolls,
    /// The nodes that no other keeps reachable, the highest layer first.
    pub entrances: [Entrance; 32],
}

impl Root {
    pub fn read(store: &dyn Store) -> Result<Root> {
        let root = store.read(fixed::ROOT, ROOT_TAG, |page| Ok(Root::read_from_bytes(page.bytes()).ok()))?;
        root.filter(|root| M.contains(&root.m) && EF_CONSTRUCTION.contains(&root.ef_construction))
            .filter(|root| root.has_doomed <= 1)
            .ok_or(Error::Damaged(fixed::ROOT, "it does not describe a graph"))
    }

    pub fn write(&self, store: &dyn Store) {
        store.put(fixed::ROOT, &Page::new(ROOT_TAG, self.as_bytes()));
    }

    /// With no place left the last one drops out, and only a sweep finds it until VACUUM anchors it again.
    pub fn add_entrance(&mut self, id: NodeId, level: u8) {
        let mut all = self.entrances.to_vec();
        all.push(Entrance { id, level: level as u32 });
        all.sort_by_key(|each| (each.id == NO_NODE, std::cmp::Reverse(each.level)));
        self.entrances = std::array::from_fn(|at| all[at]);
    }
}

#[derive(Clone, Copy)]
pub struct Graph<'a> {
    pub store: &'a dyn Store,
    pub layout: Layout,
}

/// Pages that are locked for one change.
pub struct Locked<'a, 'b> {
    layout: &'a Layout,
    blocks: &'a [(Block, u32)],
    pages: &'a mut [&'b mut Page],
}

impl Locked<'_, '_> {
    fn page(&mut self, block: Block) -> &mut Page {
        self.pages[self.blocks.iter().position(|each| each.0 == block).expect("the page was asked for")]
    }

    pub fn root(&mut self) -> &mut Root {
        Root::mut_from_prefix(&mut self.page(fixed::ROOT).body).expect("the root fits in its page").0
    }

    pub fn node(&mut self, id: NodeId) -> Node<'_, &mut [u8]> {
        let (layout, (block, bytes)) = (self.layout, self.layout.locate(id));
        Node { layout, bytes: &mut self.page(block).body[bytes] }
    }

    /// Puts a page on the free list unless it is there. The root must be locked too.
    pub fn offer(&mut self, block: Block) {
        let free = self.layout.ids(block).filter(|id| self.node(*id).head().state == state::FREE).count();
        // A page that has filled up may still be on the list, and must go on saying so.
        if free > 0 && std::mem::replace(&mut self.page(block).extra[OFFERED], free as u32) == 0 {
            self.page(block).next = std::mem::replace(&mut self.root().free, block);
        }
    }
}

impl<'a> Graph<'a> {
    pub fn open(store: &'a dyn Store, codec: &Codec) -> Result<(Graph<'a>, Root)> {
        let root = Root::read(store)?;
        Ok((Graph { store, layout: Layout::new(codec, root.m as usize) }, root))
    }

    pub fn block_of(&self, id: NodeId) -> Block {
        self.layout.locate(id).0
    }

    /// The node's page, and the bytes of it that the node uses.
    #[inline]
    fn extent(&self, id: NodeId) -> (Block, std::ops::Range<usize>) {
        let (block, bytes) = self.layout.locate(id);
        (block, bytes.start..bytes.end.min(bytes.start + self.layout.record().end))
    }

    /// Starts loading a node.
    #[inline]
    pub fn foresee(&self, id: NodeId) {
        let (block, bytes) = self.extent(id);
        self.store.foresee(block, bytes);
    }

    /// The node's page, and the bytes of it that hold its record or the start of that.
    #[inline]
    fn record_extent(&self, id: NodeId) -> (Block, std::ops::Range<usize>) {
        let (block, bytes) = self.extent(id);
        (block, bytes.start + self.layout.record().start..bytes.end)
    }

    #[inline]
    pub fn foresee_record(&self, id: NodeId) {
        let (block, bytes) = self.record_extent(id);
        self.store.foresee(block, bytes.start..bytes.end.min(bytes.start + FORESEEN_BYTES));
    }

    /// Copies a node's record, which never changes, without a lock if it can. Other slots give any bytes.
    #[inline]
    pub fn glance(&self, id: NodeId, record: &mut [u8]) -> Result<()> {
        let (block, bytes) = self.record_extent(id);
        if self.layout.span == 1 && self.store.glance(block, bytes.start, record.as_chunks_mut().0) {
            return Ok(());
        }
        self.read(id, |node| {
            record.copy_from_slice(node.record());
            Ok(())
        })
    }

    #[inline]
    pub fn read<T>(&self, id: NodeId, read: impl FnOnce(Node) -> Result<T>) -> Result<T> {
        let (layout, (block, bytes)) = (&self.layout, self.layout.locate(id));
        let pin = self.store.pin(block);
        // The store may not have known where the page was.
        pin.prefetch(self.extent(id).1);
        if layout.span == 1 {
            return pin.read(NODES_TAG, |page| read(Node { layout, bytes: &page.body[bytes] }));
        }
        let mut bytes = pin.read(NODES_TAG, |page| Ok(page.body.to_vec()))?;
        for tail in (block..).take(layout.span).skip(1) {
            self.store.read(tail, TAILS_TAG, |page| {
                bytes.extend_from_slice(&page.body);
                Ok(())
            })?;
        }
        read(Node { layout, bytes: &bytes })
    }

    /// Every page of the file that may hold nodes.
    pub fn blocks(&self) -> std::ops::Range<Block> {
        fixed::COUNT..self.store.page_count()
    }

    /// Shows `visit` each slot of a page, whole. Returns whether it is a page of nodes.
    pub fn read_block(
        &self,
        block: Block,
        mut visit: impl FnMut(NodeId, Node) -> Result<()>,
    ) -> Result<bool> {
        let layout = &self.layout;
        self.store.foresee(block.saturating_add(1), 0..0);
        let read = self.store.read(block, NODES_TAG, |page| {
            let mut slots = layout.ids(block).zip(page.body.chunks_exact(layout.slot_bytes));
            if layout.span > 1 {
                Ok(())
            } else {
                slots.try_for_each(|(id, bytes)| visit(id, Node { layout, bytes }))
            }
        });
        match read {
            Err(Error::Reused(_)) => Ok(false),
            Ok(()) if layout.span > 1 => self.read(block, |node| visit(block, node)).map(|()| true),
            read => read.map(|()| true),
        }
    }

    pub fn for_each_slot(&self, mut visit: impl FnMut(NodeId, Node) -> Result<()>) -> Result<()> {
        self.blocks().try_for_each(|block| self.read_block(block, &mut visit).map(drop))
    }

    /// Fails if one of `skipped`, the pages where a sweep met no nodes, has lost some. A crash may leave a
    /// blank page too, but no edge leads to that.
    pub fn account_for(&self, mut skipped: Vec<Block>) -> Result<()> {
        let is_owned = |tag| tag == TAILS_TAG || fixed::is_tag(tag) || (1..1 << 24).contains(&tag);
        skipped.retain(|block| !is_owned(self.store.tag_of(*block)));
        if skipped.is_empty() {
            return Ok(());
        }
        let mut wanted = std::collections::BTreeSet::new();
        let mut note = |id: NodeId| wanted.extend(skipped.binary_search(&self.block_of(id)));
        Root::read(self.store)?.entrances.iter().for_each(|entrance| note(entrance.id));
        self.for_each_slot(|_, slot| {
            if slot.head().state == state::LIVE {
                slot.links().map(|(_, link)| link.target).chain([slot.head().next.get()]).for_each(&mut note);
            }
            Ok(())
        })?;
        // An insert may have written it since.
        wanted.into_iter().try_for_each(|at| self.store.read(skipped[at], NODES_TAG, |_| Ok(())))
    }

    /// Changes pages of nodes, or the root, in one WAL record. Nothing is written if `change` returns `None`.
    pub fn edit<T>(
        &self,
        blocks: &[Block],
        change: impl FnOnce(&mut Locked) -> Option<T>,
    ) -> Result<Option<T>> {
        self.edit_with_tails(blocks, 0..0, change)
    }

    fn edit_with_tails<T>(
        &self,
        blocks: &[Block],
        tails: std::ops::Range<Block>,
        change: impl FnOnce(&mut Locked) -> Option<T>,
    ) -> Result<Option<T>> {
        let tagged = |block: &Block| (*block, if *block == fixed::ROOT { ROOT_TAG } else { NODES_TAG });
        let mut blocks: Vec<_> =
            blocks.iter().map(tagged).chain(tails.map(|tail| (tail, TAILS_TAG))).collect();
        blocks.sort_unstable();
        blocks.dedup_by_key(|(block, _)| *block);
        let (mut change, mut outcome) = (Some(change), Ok(None));
        self.store.update_pages(&blocks.iter().map(|(block, _)| *block).collect::<Vec<_>>(), &mut |pages| {
            outcome = match blocks.iter().zip(pages.iter()).find(|((_, tag), page)| page.tag != *tag) {
                Some(((block, _), _)) => Err(Error::Damaged(*block, "it is not the graph's")),
                None => {
                    let mut locked = Locked { layout: &self.layout, blocks: &blocks, pages };
                    Ok(change.take().and_then(|change| change(&mut locked)))
                }
            };
            matches!(outcome, Ok(Some(_)))
        });
        outcome
    }

    /// Removes the unwanted edges of some nodes of one page, and adds theirs while there is room.
    pub fn replace_edges(
        &self,
        nodes: &[(NodeId, Vec<Edge>)],
        is_unwanted: impl Fn(Link, &[Edge]) -> bool,
    ) -> Result<()> {
        let Some((first, _)) = nodes.first() else { return Ok(()) };
        let replace = |locked: &mut Locked| {
            for (id, edges) in nodes {
                let mut node = locked.node(*id);
                node.remove_edges(|link| is_unwanted(link, edges));
                edges.iter().for_each(|edge| _ = node.add_edge(edge));
            }
            Some(())
        };
        self.edit(&[self.block_of(*first)], replace).map(drop)
    }

    pub fn edit_root(&self, change: impl FnOnce(&mut Root)) -> Result<()> {
        let change = |locked: &mut Locked| {
            change(locked.root());
            Some(())
        };
        self.edit(&[fixed::ROOT], change).map(drop)
    }

    /// Returns the first of enough adjacent pages for `slots` slots.
    pub fn allocate(&self, slots: usize) -> Result<Block> {
        let pages = slots.div_ceil(self.layout.per_page) * self.layout.span;
        let first = allocator::allocate(self.store, u32::try_from(pages).map_err(|_| Error::Full)?)?.0;
        u32::try_from((first as usize + pages + 1) * self.layout.per_page)
            .map_or(Err(Error::Full), |_| Ok(first))
    }

    /// Writes whole pages of slots. A wide node's first page comes last, since it is what a sweep finds.
    pub fn put(&self, first: Block, bytes: &[u8]) {
        self.store.grow_to(first + bytes.len().div_ceil(BODY_BYTES) as Block);
        for (group, pages) in bytes.chunks(self.layout.span * BODY_BYTES).enumerate() {
            for (at, body) in pages.chunks(BODY_BYTES).enumerate().rev() {
                let page = Page::new(if at == 0 { NODES_TAG } else { TAILS_TAG }, body);
                self.store.put(first + (group * self.layout.span + at) as Block, &page);
            }
        }
    }

    /// Copies `bytes` into a free slot, if `link` agrees, in the same record as its change to `others`.
    pub fn add_slot(
        &self,
        bytes: &[u8],
        others: &[Block],
        mut link: impl FnMut(&mut Locked, NodeId) -> bool,
    ) -> Result<Option<NodeId>> {
        loop {
            let block = Root::read(self.store)?.free;
            if block == NO_BLOCK {
                let block = self.allocate(1)?;
                self.put(block, &vec![0; self.layout.span * BODY_BYTES]);
                self.offer(block)?;
                continue;
            }
            let (mut full, pages) = (false, bytes.len().div_ceil(BODY_BYTES) as Block);
            let added =
                self.edit_with_tails(&[&[block], others].concat(), block + 1..block + pages, |locked| {
                    let free = self.layout.ids(block).find(|id| locked.node(*id).head().state == state::FREE);
                    full = free.is_none();
                    let start = self.layout.locate(free?).1.start;
                    for (block, piece) in (block..).zip(bytes.chunks(BODY_BYTES)) {
                        locked.page(block).body[start..][..piece.len()].copy_from_slice(piece);
                    }
                    free.filter(|id| link(locked, *id))
                })?;
            if !full {
                return Ok(added);
            }
            self.edit(&[fixed::ROOT, block], |locked| {
                let full = self.layout.ids(block).all(|id| locked.node(id).head().state != state::FREE);
                (full && locked.root().free == block).then(|| {
                    let page = locked.page(block);
                    let (next, taken) =
                        (std::mem::take(&mut page.next), std::mem::take(&mut page.extra[OFFERED]));
                    let root = locked.root();
                    (root.free, root.nodes) = (next, root.nodes.saturating_add(taken));
                    root.changed = root.changed.saturating_add(taken);
                })
            })?;
        }
    }

    /// Returns whether `block` is a page of nodes, and offers it if a crash kept it off the free list.
    pub fn adopt(&self, block: Block) -> Result<bool> {
        let is_lost = self.store.read(block, NODES_TAG, |page| {
            let mut slots = page.body.chunks_exact(self.layout.slot_bytes).take(self.layout.per_page);
            let is_free = |bytes| Node { layout: &self.layout, bytes }.head().state == state::FREE;
            Ok(page.extra[OFFERED] == 0 && slots.any(is_free))
        });
        match is_lost {
            Ok(true) => self.offer(block).map(|()| true),
            is_lost => Ok(is_lost.is_ok()),
        }
    }

    /// Whether a page says that it is on the free list, and the next page there.
    pub fn offered(&self, block: Block) -> Result<(bool, Block)> {
        self.store.read(block, NODES_TAG, |page| Ok((page.extra[OFFERED] != 0, page.next)))
    }

    pub fn offer(&self, block: Block) -> Result<()> {
        let offer = |locked: &mut Locked| {
            locked.offer(block);
            Some(())
        };
        self.edit(&[fixed::ROOT, block], offer).map(drop)
    }
}
