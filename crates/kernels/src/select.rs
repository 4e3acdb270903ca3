//! Hands out the smallest of many scores, in order, without sorting the rest.

use crate::lanes::Lanes;
use crate::{LANES, set_bits};
use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, TryReserveError};

pub const GROUP: usize = 32;
const TAKEN: i32 = i32::MAX;

/// Scores arrive in groups of [`GROUP`] and are numbered in the order of arrival. NaN is never handed out.
#[derive(Default)]
pub struct Smallest {
    /// Each score as an integer that sorts alike, with its place in the group in the low bits.
    keys: Vec<[i32; GROUP]>,
    /// Each group's least key above its number.
    minima: BinaryHeap<Reverse<i64>>,
}

impl Smallest {
    pub fn with_capacity(groups: usize) -> Smallest {
        Smallest { keys: Vec::with_capacity(groups), minima: BinaryHeap::with_capacity(groups) }
    }

    /// The same as pushing each group, and quicker.
    pub fn of(groups: &[[f32; GROUP]]) -> Smallest {
        let (mut keys, mut minima) = (Vec::with_capacity(groups.len()), Vec::with_capacity(groups.len()));
        for (group, scores) in groups.iter().enumerate() {
            minima.extend(entry(push_keys(scores, 0.0, 0, &mut keys), group));
        }
        Smallest { keys, minima: minima.into() }
    }

    pub fn try_reserve(&mut self, groups: usize) -> Result<(), TryReserveError> {
        self.keys.try_reserve(groups)?;
        self.minima.try_reserve(groups)
    }

    /// Adds `scores`, each raised by `offset`.
    pub fn push(&mut self, scores: &[f32; GROUP], offset: f32) {
        self.push_but(scores, offset, 0);
    }

    /// Leaves out the scores whose bits are set in `skipped`.
    #[inline]
    pub fn push_but(&mut self, scores: &[f32; GROUP], offset: f32, skipped: u32) {
        let group = self.keys.len();
        if let Some(entry) = entry(push_keys(scores, offset, skipped, &mut self.keys), group) {
            self.minima.push(entry);
        }
    }

    /// The least score left, rounded down in its last five bits.
    pub fn peek(&self) -> Option<f32> {
        let key = (self.minima.peek()?.0 >> 32) as i32 & !(GROUP as i32 - 1);
        Some(f32::from_bits(sortable(key) as u32))
    }

    /// The number of the least score left.
    pub fn pop(&mut self) -> Option<usize> {
        let mut top = self.minima.peek_mut()?;
        let (group, place) = (top.0 as u32 as usize, (top.0 >> 32) as usize % GROUP);
        match entry(take(&mut self.keys[group], place as u32), group) {
            None => drop(PeekMut::pop(top)),
            Some(entry) => *top = entry,
        }
        Some(group * GROUP + place)
    }
}

#[inline]
fn entry(least: i32, group: usize) -> Option<Reverse<i64>> {
    (least != TAKEN).then_some(Reverse((least as i64) << 32 | group as i64))
}

/// Turns a float's bits into an integer of the same order, and back.
#[inline(always)]
pub fn sortable(bits: i32) -> i32 {
    bits ^ ((bits >> 31) as u32 >> 1) as i32
}

dispatch! {
    /// The first group that has scores within `limit`, and a bit for each of those.
    pub fn first_within(groups: &[[f32; GROUP]], limit: f32) -> Option<(usize, u32)> {
        for (at, group) in groups.iter().enumerate() {
            let mut within = 0;
            for (place, score) in group.iter().enumerate() {
                within |= u32::from(*score <= limit) << place;
            }
            if within != 0 {
                return Some((at, within));
            }
        }
        None
    }
}

dispatch! {
    /// A number that `count` of the scores are within, or else infinity. `None` if no score is within `limit`.
    ///
    /// It ranks each lane's least score, which for a small `count` comes near the best such number.
    pub fn ceiling<L>(groups: &[[f32; GROUP]], count: usize, limit: f32) -> Option<f32> {
        let mut least = [[f32::INFINITY; LANES]; 2];
        for group in groups {
            let pair = group.as_chunks().0;
            least = [L::min(pair[0], least[0]), L::min(pair[1], least[1])];
        }
        let least = L::min(least[0], least[1]);
        if L::at_most(&least, limit) == 0 {
            return None;
        }
        let mut lowest = f32::INFINITY;
        for score in least {
            let is_enough = L::at_most(&least, score).count_ones() as usize >= count;
            lowest = if is_enough & (score < lowest) { score } else { lowest };
        }
        Some(lowest)
    }
}

dispatch! {
    fn push_keys(scores: &[f32; GROUP], offset: f32, skipped: u32, keys: &mut Vec<[i32; GROUP]>) -> i32 {
        let (mut group, mut least) = ([0; GROUP], TAKEN);
        for (place, (key, score)) in group.iter_mut().zip(scores).enumerate() {
            let score = score + offset;
            let placed = sortable(score.to_bits() as i32) & !(GROUP as i32 - 1) | place as i32;
            *key = if score.is_nan() | (skipped & 1 << place != 0) { TAKEN } else { placed };
            least = least.min(*key);
        }
        keys.push(group);
        least
    }
}

dispatch! {
    fn take(keys: &mut [i32; GROUP], taken: u32) -> i32 {
        let mut least = TAKEN;
        for (place, key) in keys.iter_mut().enumerate() {
            *key = if place as u32 == taken { TAKEN } else { *key };
            least = least.min(*key);
        }
        least
    }
}

dispatch! {
    /// Fills `near` with the places where a score and `offset` add up to no more than `limit`, or than that
    /// place's own limit. NaN is never near.
    pub fn near_either<L>(scores: &[[f32; LANES]], offset: f32, limit: f32, limits: &[[f32; LANES]], near: &mut Vec<u32>) {
        near.clear();
        for (group, (scores, limits)) in scores.chunks_exact(2).zip(limits.chunks_exact(2)).enumerate() {
            let mut mask = 0;
            for half in 0..2 {
                let mut over = [0.0; LANES];
                for lane in 0..LANES {
                    let higher = if limits[half][lane] > limit { limits[half][lane] } else { limit };
                    over[lane] = scores[half][lane] + offset - higher;
                }
                mask |= (L::at_most(&over, 0.0) as u32) << (LANES * half);
            }
            if mask != 0 {
                near.extend(set_bits(mask).map(|place| (group * GROUP + place) as u32));
            }
        }
    }
}

/// Where a hash table of `len` entries, a power of two, keeps `key` unless another was there first.
#[inline(always)]
pub fn home(key: u32, len: usize) -> usize {
    (key.wrapping_mul(0x9e37_79b1) >> (32 - len.trailing_zeros())) as usize
}

dispatch! {
    /// A bit for each key that is at its [`home`] in `table`.
    pub fn at_home(table: &[u32], keys: &[u32; GROUP]) -> u32 {
        assert!(table.len() > 1 && table.len() <= 1 << 31 && table.len().is_power_of_two());
        let mut found = 0;
        for (place, key) in keys.iter().enumerate() {
            // SAFETY: a home is less than the length, which is a power of two.
            found |= ((unsafe { *table.get_unchecked(home(*key, table.len())) } == *key) as u32) << place;
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{floats, on_every_level};

    #[test]
    fn finds_the_scores_within_either_limit() {
        let (mut scores, mut limits) = (floats(2, 3 * GROUP), floats(3, 3 * GROUP));
        scores[90..].fill(f32::NAN);
        limits[..10].fill(f32::NAN);
        let near = on_every_level(|| {
            let mut near = vec![7];
            near_either(scores.as_chunks().0, 0.25, -0.25, limits.as_chunks().0, &mut near);
            near
        });
        let expected = (0..90).filter(|at| scores[*at as usize] + 0.25 <= limits[*at as usize].max(-0.25));
        assert_eq!(near, expected.collect::<Vec<u32>>());
    }

    #[test]
    fn finds_the_first_group_within_a_limit() {
        let mut groups = [[2.0; GROUP], [f32::NAN; GROUP], [2.0; GROUP], [0.0; GROUP]];
        (groups[2][3], groups[2][31]) = (1.0, -1.0);
        assert_eq!(on_every_level(|| first_within(&groups, 1.0)), Some((2, 1 << 3 | 1 << 31)));
        assert_eq!(on_every_level(|| first_within(&groups, -2.0)), None);
    }

    #[test]
    fn a_ceiling_is_over_enough_scores() {
        let mut scores = floats(4, 5 * GROUP);
        scores[150..].fill(f32::NAN);
        let of = |count, limit| on_every_level(|| ceiling(scores.as_chunks().0, count, limit));
        let within = |limit: Option<f32>| scores.iter().filter(|score| Some(**score) <= limit).count();
        assert_eq!(within(of(1, 0.0)), 1);
        assert!((5..10).contains(&within(of(5, 0.0))));
        assert_eq!((of(17, 0.0), of(5, -9.0)), (Some(f32::INFINITY), None));
    }

    #[test]
    fn hands_out_every_number_in_order() {
        let mut scores = floats(1, 5 * GROUP);
        scores[GROUP..2 * GROUP + 3].fill(f32::NAN);
        let order = on_every_level(|| {
            let mut smallest = Smallest::default();
            scores.as_chunks().0.iter().for_each(|group| smallest.push(group, 0.25));
            std::iter::from_fn(|| smallest.peek().zip(smallest.pop())).collect::<Vec<_>>()
        });
        let mut expected: Vec<usize> = (0..scores.len()).filter(|at| !scores[*at].is_nan()).collect();
        expected.sort_by(|a, b| scores[*a].total_cmp(&scores[*b]));
        assert!(order.iter().map(|(_, at)| *at).eq(expected));
        assert!(order.iter().all(|(score, at)| (0.0..1e-5).contains(&(scores[*at] + 0.25 - score))));
    }
}
