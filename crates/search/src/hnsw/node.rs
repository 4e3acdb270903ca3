//! What a node looks like, and where it lies.
//!
//! A slot holds a [`Head`], the edges' targets, their lengths, under inner product their ranks, their codes, and
//! last the node's own record.

use crate::Tid;
use crate::codec::{Codec, Metric};
use crate::rows::Row;
use crate::space::Space;
use crate::store::{BODY_BYTES, Block};
use std::ops::Range;
use vector_ann_kernels::LANES;
use vector_ann_kernels::edges::{self, Code, MAX_WORDS, pack_length, unpack_length, word_offset};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// A slot's page times the slots in a page, plus its place.
pub type NodeId = u32;
pub const NO_NODE: NodeId = 0;

/// What a slot holds.
pub mod state {
    pub const FREE: u8 = 0;
    pub const LIVE: u8 = 1;
    /// A node without rows that VACUUM is taking out. Searches still pass through it.
    pub const DOOMED: u8 = 2;
    /// More row pointers of a node.
    pub const BUCKET: u8 = 3;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    /// In an upper layer, the same point one layer down. Otherwise the next bucket.
    pub next: U32,
    /// In a node, the first bucket that may have room. In a bucket, its node.
    pub partner: U32,
    /// Changes whenever the node gains a row.
    pub stamp: U32,
    pub state: u8,
    pub level: u8,
}

const INLINE_ROWS: usize = 3;
const EDGES_START: usize = size_of::<Head>() + INLINE_ROWS * Tid::BYTES;
/// Codes may shrink to this share of their best length, if one more node then fits in a page.
const LEAST_CODE_SHARE: f32 = 0.8;
/// Ranks take their room from the codes too.
const LEAST_RANKED_CODE_SHARE: f32 = 0.7;

#[derive(Clone, Copy)]
pub struct Layout {
    pub space: Space,
    /// The places for edges, a multiple of 16.
    pub degree: usize,
    /// The length of an edge's code. Plain links have none.
    pub words: usize,
    /// Whether edges keep their ranks, which are otherwise their lengths.
    is_ranked: bool,
    pub stride: usize,
    pub per_page: usize,
    /// A node wider than a page has this many adjacent ones. Only its record runs past the first.
    pub span: usize,
    /// A slot's share of its first page.
    pub slot_bytes: usize,
}

impl Layout {
    pub fn new(codec: &Codec, m: usize) -> Layout {
        let (space, degree, stride) = (codec.space(), (2 * m).next_multiple_of(LANES), codec.stride());
        let is_ranked = space == Space::Rotated && codec.metric == Metric::Ip;
        let (links, word_bytes) = (EDGES_START + if is_ranked { 8 } else { 6 } * degree, 4 * degree);
        let best = codec.width().div_ceil(32).min(MAX_WORDS).min((BODY_BYTES - links) / word_bytes);
        let best = if space == Space::Rotated { best } else { 0 };
        let least_share = if is_ranked { LEAST_RANKED_CODE_SHARE } else { LEAST_CODE_SHARE };
        let least = (best as f32 * least_share).ceil() as usize;
        let least_bytes = links + least * word_bytes + stride;
        let (per_page, span) = ((BODY_BYTES / least_bytes).max(1), least_bytes.div_ceil(BODY_BYTES));
        let slot_bytes = BODY_BYTES / per_page / 16 * 16;
        let words = best.min((slot_bytes * span - links - stride) / word_bytes);
        Layout { space, degree, words, is_ranked, stride, per_page, span, slot_bytes }
    }

    /// Whether edges have codes. Then a search pays little for them, and nodes keep every place filled.
    #[inline]
    pub fn is_coded(&self) -> bool {
        self.words > 0
    }

    /// How many of a node's edges may be pinned.
    pub fn max_pinned(&self) -> usize {
        self.degree / 2
    }

    /// The node's page, and its bytes there.
    #[inline]
    pub fn locate(&self, id: NodeId) -> (Block, Range<usize>) {
        let (block, place) = (id / self.per_page as u32, (id % self.per_page as u32) as usize);
        (block, place * self.slot_bytes..(place + 1) * self.slot_bytes)
    }

    pub fn ids(&self, block: Block) -> Range<NodeId> {
        block * self.per_page as u32..(block + 1) * self.per_page as u32
    }

    #[inline]
    fn lengths(&self) -> Range<usize> {
        EDGES_START + 4 * self.degree..EDGES_START + 6 * self.degree
    }

    #[inline]
    fn ranks(&self) -> Range<usize> {
        self.lengths().end..self.lengths().end + 2 * self.degree * self.is_ranked as usize
    }

    #[inline]
    fn codes(&self) -> Range<usize> {
        self.ranks().end..self.ranks().end + 4 * self.words * self.degree
    }

    #[inline]
    pub fn record(&self) -> Range<usize> {
        self.codes().end..self.codes().end + self.stride
    }

    pub fn edge(&self, from: Row, to: Row, link: Link) -> Edge {
        let encode = || edges::encode((from.code, from.scale), (to.code, to.scale), self.words);
        let code = if self.is_coded() { encode() } else { Code::default() };
        Edge { link, code }
    }

    /// Fills `bytes`, which are zeros and long enough for the whole record, with a new node.
    pub fn write(&self, bytes: &mut [u8], level: u8, record: &[u8], edges: impl IntoIterator<Item = Edge>) {
        bytes[self.record()][Tid::BYTES..].copy_from_slice(&record[Tid::BYTES..]);
        let mut node = Node { layout: self, bytes };
        // In an upper layer, a record's pointer is the node below.
        let (tid, below) = if level == 0 { (Tid::read(record), 0) } else { (Tid::DEAD, Tid::read(record).0) };
        *node.head_mut() = Head { next: (below as u32).into(), state: state::LIVE, level, ..Head::default() };
        node.places_mut()[0] = tid.to_bytes();
        let mut edges = edges.into_iter();
        for at in 0..self.degree {
            match edges.next() {
                Some(edge) => node.set_edge(at, &edge),
                None => node.set_link(at, Link::EMPTY),
            }
        }
    }
}

/// A copy of a record with a node in the place of its row pointer.
pub fn pointing_at(id: NodeId, record: &[u8]) -> Vec<u8> {
    [&Tid(id as u64).to_bytes(), &record[Tid::BYTES..]].concat()
}

#[derive(Clone, Copy)]
pub struct Link {
    pub target: NodeId,
    /// [`Space::separation`].
    pub length: f32,
    /// See [`Ruler`](super::ruler::Ruler).
    pub rank: f32,
    /// It is what keeps its target reachable, so pruning spares it.
    pub pinned: bool,
}

impl Link {
    pub const EMPTY: Link = Link::of_length(NO_NODE, f32::NAN);

    pub const fn of_length(target: NodeId, length: f32) -> Link {
        Link { target, length, rank: length, pinned: false }
    }

    /// The link from this one's target to `source`.
    pub fn back_to(self, source: NodeId) -> Link {
        Link { target: source, rank: 2.0 * self.length - self.rank, ..self }
    }
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub link: Link,
    pub code: Code,
}

/// A slot's bytes.
#[derive(Clone, Copy)]
pub struct Node<'a, B = &'a [u8]> {
    pub layout: &'a Layout,
    pub bytes: B,
}

impl<B: AsRef<[u8]>> Node<'_, B> {
    #[inline]
    pub fn head(&self) -> Head {
        Head::read_from_prefix(self.bytes.as_ref()).expect("a slot starts with its head").0
    }

    /// Whether it is a live node of the bottom layer.
    #[inline]
    pub fn holds_rows(&self) -> bool {
        self.head().state == state::LIVE && self.head().level == 0
    }

    #[inline]
    fn places(&self) -> Range<usize> {
        size_of::<Head>()..if self.head().state == state::BUCKET {
            self.layout.slot_bytes
        } else {
            EDGES_START
        }
    }

    /// The row pointers in this slot.
    #[inline]
    pub fn tids(&self) -> impl Iterator<Item = Tid> {
        let places = self.bytes.as_ref()[self.places()].chunks_exact(Tid::BYTES);
        places.map(Tid::read).filter(|tid| *tid != Tid::DEAD)
    }

    #[inline]
    pub fn targets(&self) -> &[[u8; 4]] {
        self.bytes.as_ref()[EDGES_START..self.layout.lengths().start].as_chunks().0
    }

    #[inline]
    pub fn lengths(&self) -> &[[u8; 2]] {
        self.bytes.as_ref()[self.layout.lengths()].as_chunks().0
    }

    #[inline]
    pub fn codes(&self) -> &[u8] {
        &self.bytes.as_ref()[self.layout.codes()]
    }

    pub fn code(&self, edge: usize) -> Code {
        let (mut code, codes, words) = (Code::default(), self.codes(), self.layout.words);
        for (word, bits) in code[..words].iter_mut().enumerate() {
            *bits = u32::from_le_bytes(codes[word_offset(edge, word, words)..].as_chunks().0[0]);
        }
        code
    }

    /// The edges, each with its place.
    pub fn links(&self) -> impl Iterator<Item = (usize, Link)> {
        let ranks = self.bytes.as_ref()[self.layout.ranks()].as_chunks().0;
        let link = |(at, (target, length)): (usize, (&[u8; 4], &[u8; 2]))| {
            let (length, pinned) = unpack_length(*length);
            let rank = ranks.get(at).map_or(length, |rank| match unpack_length(*rank) {
                (size, true) => -size,
                (size, false) => size,
            });
            (at, Link { target: u32::from_le_bytes(*target), length, rank, pinned })
        };
        self.targets()
            .iter()
            .zip(self.lengths())
            .enumerate()
            .map(link)
            .filter(|(_, link)| link.target != NO_NODE)
    }

    pub fn can_pin(&self) -> bool {
        self.lengths().iter().filter(|length| unpack_length(**length).1).count() < self.layout.max_pinned()
    }

    fn place_of(&self, target: NodeId) -> Option<usize> {
        self.targets().iter().position(|each| *each == target.to_le_bytes())
    }
}

impl<'a> Node<'a> {
    /// Only for a node that was read whole.
    #[inline]
    pub fn record(&self) -> &'a [u8] {
        &self.bytes[self.layout.record()]
    }

    #[inline(always)]
    pub fn row(&self) -> Row<'a> {
        Row::parse(self.record())
    }
}

impl Node<'_, &mut [u8]> {
    pub fn head_mut(&mut self) -> &mut Head {
        Head::mut_from_prefix(self.bytes).expect("a slot starts with its head").0
    }

    /// The places for row pointers. An empty one is zeros.
    pub fn places_mut(&mut self) -> &mut [[u8; Tid::BYTES]] {
        let places = self.places();
        self.bytes[places].as_chunks_mut().0
    }

    pub fn set_link(&mut self, at: usize, link: Link) {
        self.bytes[EDGES_START..].as_chunks_mut().0[at] = link.target.to_le_bytes();
        self.bytes[self.layout.lengths()].as_chunks_mut().0[at] = pack_length(link.length, link.pinned);
        if let Some(rank) = self.bytes[self.layout.ranks()].as_chunks_mut().0.get_mut(at) {
            *rank = pack_length(link.rank, link.rank < 0.0);
        }
    }

    fn set_edge(&mut self, at: usize, edge: &Edge) {
        self.set_link(at, edge.link);
        let (words, codes) = (self.layout.words, &mut self.bytes[self.layout.codes()]);
        for (word, bits) in edge.code[..words].iter().enumerate() {
            codes[word_offset(at, word, words)..][..4].copy_from_slice(&bits.to_le_bytes());
        }
    }

    pub fn remove_edges(&mut self, unwanted: impl Fn(Link) -> bool) {
        let places: Vec<usize> = self.links().filter(|(_, link)| unwanted(*link)).map(|(at, _)| at).collect();
        places.into_iter().for_each(|at| self.set_link(at, Link::EMPTY));
    }

    /// Adds an edge if there is room. A pinned one makes room, unless too many are pinned already.
    pub fn add_edge(&mut self, edge: &Edge) -> bool {
        let worst = || {
            let loose = self.links().filter(|(_, link)| !link.pinned);
            loose.max_by(|a, b| a.1.rank.total_cmp(&b.1.rank)).map(|(at, _)| at)
        };
        let place = match (edge.link.pinned, self.place_of(edge.link.target)) {
            (true, _) if !self.can_pin() => None,
            (true, known) => known.or_else(|| self.place_of(NO_NODE)).or_else(worst),
            (false, Some(_)) => None,
            (false, None) => self.place_of(NO_NODE),
        };
        place.map(|at| self.set_edge(at, edge)).is_some()
    }
}
