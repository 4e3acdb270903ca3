//! Row pointers.

use crate::error::{Result, filled};

/// A table row's page above its 16-bit place in the page, so that they sort in table order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tid(pub u64);

impl Tid {
    pub const BYTES: usize = 6;
    /// Stands in the place of a row that VACUUM removed.
    pub const DEAD: Tid = Tid(0);

    pub fn new(page: u32, place: u16) -> Tid {
        Tid((page as u64) << 16 | place as u64)
    }

    pub fn page(self) -> u32 {
        (self.0 >> 16) as u32
    }

    pub fn place(self) -> u16 {
        self.0 as u16
    }

    /// Only a damaged page holds one that is not. PostgreSQL asserts that it is never given one.
    #[inline]
    pub fn is_valid(self) -> bool {
        self.place() != 0
    }

    /// Reads the pointer at the start of `bytes`.
    #[inline]
    pub fn read(bytes: &[u8]) -> Tid {
        let mut word = [0; 8];
        word[..Tid::BYTES].copy_from_slice(&bytes[..Tid::BYTES]);
        Tid(u64::from_le_bytes(word))
    }

    pub fn to_bytes(self) -> [u8; Tid::BYTES] {
        std::array::from_fn(|at| self.0.to_le_bytes()[at])
    }
}

/// A set of row pointers that is quick to ask about rows that are not in it.
pub struct TidSet {
    sorted: Vec<Tid>,
    /// A bit for each member's hash.
    hashes: Vec<u64>,
    /// Where in `sorted` each run of `1 << shift` pages starts.
    starts: Vec<u32>,
    shift: u32,
}

impl TidSet {
    pub const BYTES_PER_MEMBER: usize = 20;

    pub fn new(sorted: Vec<Tid>) -> Result<TidSet> {
        debug_assert!(sorted.is_sorted());
        let pages = sorted.last().map_or(0, |last| last.page() as usize);
        let shift = (pages / (sorted.len() + 1) + 1).next_power_of_two().ilog2();
        let mut set = TidSet {
            hashes: filled(0, (sorted.len() / 2).next_power_of_two())?,
            starts: filled(0, (pages >> shift) + 2)?,
            sorted,
            shift,
        };
        for tid in &set.sorted {
            let (word, bit) = set.hash(*tid);
            set.hashes[word] |= bit;
            set.starts[(tid.page() as usize >> shift) + 1] += 1;
        }
        for at in 1..set.starts.len() {
            set.starts[at] += set.starts[at - 1];
        }
        Ok(set)
    }

    #[inline]
    fn hash(&self, tid: Tid) -> (usize, u64) {
        let hash = tid.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((hash >> 28) as usize & (self.hashes.len() - 1), 1 << (hash >> 58))
    }

    /// Where `tid` stands among [`TidSet::members`].
    #[inline]
    pub fn position(&self, tid: Tid) -> Option<usize> {
        let (word, bit) = self.hash(tid);
        if self.hashes[word] & bit == 0 {
            return None;
        }
        let run = tid.page() as usize >> self.shift;
        let (start, end) = (*self.starts.get(run)? as usize, *self.starts.get(run + 1)? as usize);
        self.sorted[start..end].binary_search(&tid).ok().map(|at| start + at)
    }

    pub fn members(&self) -> &[Tid] {
        &self.sorted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_finds_just_its_members() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (len, pages) in [(0, 9), (1, u32::MAX), (500, 20), (500, 1_000_000)] {
            let mut random = || Tid::new(rng.u32(..pages), rng.u16(1..100));
            let members: std::collections::BTreeSet<Tid> = (0..len).map(|_| random()).collect();
            let set = TidSet::new(members.iter().copied().collect()).unwrap();
            for tid in members.iter().copied().chain((0..2000).map(|_| random())) {
                assert_eq!(set.position(tid), members.iter().position(|member| *member == tid));
                assert_eq!(Tid::read(&tid.to_bytes()), tid);
            }
        }
    }
}
