//! Sets of nodes.

use super::node::{NO_NODE, NodeId};
use crate::Result;
use crate::error::filled;
use vector_ann_kernels::select::{GROUP, at_home, home};

/// A hash set, for the few nodes that one walk meets. It always holds [`NO_NODE`].
pub struct Visited {
    table: Vec<NodeId>,
    len: usize,
}

impl Visited {
    /// `room` is a power of two.
    pub fn new(room: usize) -> Visited {
        Visited { table: vec![NO_NODE; 4 * room], len: 0 }
    }

    /// A bit for each member. It needs no branch, and overlooks the few members that another displaced.
    #[inline]
    pub fn surely_contains(&self, ids: &[NodeId; GROUP]) -> u32 {
        at_home(&self.table, ids)
    }

    #[inline]
    fn place(&self, id: NodeId) -> usize {
        let mut at = home(id, self.table.len());
        while self.table[at] != id && self.table[at] != NO_NODE {
            at = (at + 1) & (self.table.len() - 1);
        }
        at
    }

    /// Returns whether `id` is new.
    #[inline]
    pub fn insert(&mut self, id: NodeId) -> Result<bool> {
        let at = self.place(id);
        if std::mem::replace(&mut self.table[at], id) == id {
            return Ok(false);
        }
        self.len += 1;
        if self.len > self.table.len() / 4 {
            let larger = filled(NO_NODE, 4 * self.table.len())?;
            for id in std::mem::replace(&mut self.table, larger).into_iter().filter(|id| *id != NO_NODE) {
                let at = self.place(id);
                self.table[at] = id;
            }
        }
        Ok(true)
    }
}

/// A bit for every number, for jobs on the whole graph.
#[derive(Default)]
pub struct Bitmap(pub Vec<u64>);

impl Bitmap {
    #[inline]
    pub fn contains(&self, number: u32) -> bool {
        self.0.get(number as usize / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }

    /// Returns whether `number` is new.
    #[inline]
    pub fn insert(&mut self, number: u32) -> Result<bool> {
        let (word, is_new) = (number as usize / 64, !self.contains(number));
        if word >= self.0.len() {
            self.0.try_reserve(word + 1 - self.0.len())?;
            self.0.resize(word + 1, 0);
        }
        self.0[word] |= 1 << (number % 64);
        Ok(is_new)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let halves = self.0.iter().flat_map(|word| [*word as u32, (word >> 32) as u32]).enumerate();
        halves
            .flat_map(|(at, half)| vector_ann_kernels::set_bits(half).map(move |bit| (32 * at + bit) as u32))
    }
}
