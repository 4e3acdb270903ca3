//! Keeps the least few of many scores, for each of many seekers, without a branch for each score.

use crate::LANES;
use crate::lanes::Lanes;
use crate::select::sortable;
use std::array::from_fn;
use zerocopy::transmute;

/// Past this many guesses at a limit, the scores must tie.
const MOST_GUESSES: usize = 12;

/// Each seeker gathers twice the scores that it wants, and then drops the worse half.
pub struct Least {
    count: usize,
    /// For each seeker, its scores' bits and then their numbers.
    words: Vec<u32>,
    tallies: Vec<Tally>,
}

#[derive(Clone, Copy)]
struct Tally {
    len: usize,
    limit: f32,
}

/// With this many scores a seeker drops some.
const fn full(count: usize) -> usize {
    (2 * count).next_multiple_of(LANES)
}

impl Least {
    pub fn new(seekers: usize, count: usize) -> Least {
        let tallies = vec![Tally { len: 0, limit: f32::INFINITY }; seekers];
        Least { count, words: vec![0; seekers * Least::bytes_per_seeker(count) / 4], tallies }
    }

    pub const fn bytes_per_seeker(count: usize) -> usize {
        8 * (full(count) + LANES)
    }

    #[inline]
    fn parts(&mut self, seeker: usize) -> (&mut [u32], &mut [u32], &mut Tally) {
        let room = full(self.count) + LANES;
        let (scores, numbers) = self.words[2 * seeker * room..][..2 * room].split_at_mut(room);
        (scores, numbers, &mut self.tallies[seeker])
    }

    /// The scores are numbered from `first`. NaN is never kept.
    #[inline]
    pub fn offer(&mut self, seeker: usize, first: u32, offered: &[[f32; LANES]]) {
        let (count, (scores, numbers, tally)) = (self.count, self.parts(seeker));
        gather(offered, first, count, scores, numbers, tally);
    }

    /// The numbers and scores of a seeker's `count` least, and of up to an eighth more, in no order.
    pub fn roughly(&mut self, seeker: usize) -> impl Iterator<Item = (u32, f32)> {
        let (count, (scores, numbers, tally)) = (self.count, self.parts(seeker));
        if tally.len > count + count / 8 {
            *tally = shrink(scores, numbers, tally.len, count);
        }
        numbers[..tally.len].iter().zip(&*scores).map(|(number, score)| (*number, f32::from_bits(*score)))
    }

    /// The numbers and scores of a seeker's `count` least, in order.
    pub fn sorted(&mut self, seeker: usize) -> impl Iterator<Item = (u32, f32)> + use<> {
        let mut keys: Vec<i64> =
            self.roughly(seeker).map(|(number, score)| key(score.to_bits(), number)).collect();
        keys.sort_unstable();
        keys.into_iter().take(self.count).map(|key| (key as u32, f32::from_bits(score_bits(key))))
    }
}

#[inline]
fn key(score: u32, number: u32) -> i64 {
    (sortable(score as i32) as i64) << 32 | number as i64
}

#[inline]
fn score_bits(key: i64) -> u32 {
    sortable((key >> 32) as i32) as u32
}

/// Adds the pairs whose scores are within `limit` at `len`, and returns how many there were.
#[inline(always)]
fn append<L: Lanes>(
    pairs: [[u32; LANES]; 2],
    limit: f32,
    scores: &mut [u32],
    numbers: &mut [u32],
    len: usize,
) -> usize {
    let mask = L::at_most(&transmute!(pairs[0]), limit);
    L::compress(&pairs[0], mask, scores[len..].first_chunk_mut().expect("there is room for a group"));
    L::compress(&pairs[1], mask, numbers[len..].first_chunk_mut().expect("there is room for a group"));
    mask.count_ones() as usize
}

dispatch! {
    fn gather<L>(
        offered: &[[f32; LANES]],
        first: u32,
        count: usize,
        scores: &mut [u32],
        numbers: &mut [u32],
        tally: &mut Tally,
    ) {
        let Tally { mut len, mut limit } = *tally;
        for (at, group) in offered.iter().enumerate() {
            let pairs = [transmute!(*group), from_fn(|lane| first + (at * LANES + lane) as u32)];
            len += append::<L>(pairs, limit, scores, numbers, len);
            if len >= full(count) {
                Tally { len, limit } = shrink(scores, numbers, len, count);
            }
        }
        *tally = Tally { len, limit };
    }
}

dispatch! {
    fn shrink<L>(scores: &mut [u32], numbers: &mut [u32], len: usize, count: usize) -> Tally {
        let end = len.next_multiple_of(LANES);
        // A copy of a score changes neither end of their range.
        let filler = scores[0];
        scores[len..end].fill(filler);
        let (mut lows, mut highs) = ([f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]);
        for group in scores[..end].as_chunks::<LANES>().0 {
            let group: [f32; LANES] = transmute!(*group);
            lows = from_fn(|lane| if group[lane] < lows[lane] { group[lane] } else { lows[lane] });
            highs = from_fn(|lane| if group[lane] > highs[lane] { group[lane] } else { highs[lane] });
        }
        scores[len..end].fill(f32::NAN.to_bits());
        let mut low = lows.into_iter().fold(lows[0], |a, b| if a < b { a } else { b });
        let mut high = highs.into_iter().fold(highs[0], |a, b| if a > b { a } else { b });
        let (mut under_low, mut under_high) = (0, len);
        for guess in 0..MOST_GUESSES {
            // Most guesses take the scores to be spread evenly.
            let share = (count + count / 16 - under_low) as f32 / (under_high - under_low) as f32;
            let limit = low + (high - low) * if guess % 3 == 2 { 0.5 } else { share };
            let mut within = 0;
            for group in scores[..end].as_chunks::<LANES>().0 {
                within += L::at_most(&transmute!(*group), limit).count_ones() as usize;
            }
            if (count..=count + count / 8).contains(&within) {
                let mut len = 0;
                for at in (0..end).step_by(LANES) {
                    let pairs = [scores[at..].as_chunks().0[0], numbers[at..].as_chunks().0[0]];
                    len += append::<L>(pairs, limit, scores, numbers, len);
                }
                return Tally { len, limit };
            }
            if within < count { (low, under_low) = (limit, within) } else { (high, under_high) = (limit, within) }
        }
        break_ties(&mut scores[..len], numbers, count)
    }
}

#[cold]
fn break_ties(scores: &mut [u32], numbers: &mut [u32], count: usize) -> Tally {
    let mut keys: Vec<i64> =
        scores.iter().zip(&*numbers).map(|(score, number)| key(*score, *number)).collect();
    let last = *keys.select_nth_unstable(count - 1).1;
    for ((score, number), key) in scores.iter_mut().zip(numbers).zip(keys) {
        (*score, *number) = (score_bits(key), key as u32);
    }
    Tally { len: count, limit: f32::from_bits(score_bits(last)).next_down() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{floats, on_every_level};

    #[test]
    fn keeps_the_least_of_any_scores() {
        let shapes: [fn(f32) -> f32; 4] =
            [|score| score, |score| (3.0 * score).round(), |score| (200.0 * score).exp(), |_| 1.0];
        for (shape, count) in shapes.into_iter().flat_map(|shape| [1, 7, 65, 900].map(|count| (shape, count)))
        {
            let mut scores: Vec<f32> = floats(count as u64, 50 * LANES).into_iter().map(shape).collect();
            scores[20..40].fill(f32::NAN);
            let kept = on_every_level(|| {
                let mut least = Least::new(2, count);
                for (at, groups) in scores.as_chunks().0.chunks(7).enumerate() {
                    least.offer(1, (7 * at * LANES) as u32, groups);
                }
                assert_eq!(least.sorted(0).count(), 0);
                least.sorted(1).collect::<Vec<_>>()
            });
            assert!(kept.iter().all(|(number, score)| scores[*number as usize] == *score));
            assert!(kept.windows(2).all(|pair| pair[0].0 != pair[1].0));
            scores.retain(|score| !score.is_nan());
            scores.sort_by(f32::total_cmp);
            assert!(kept.iter().map(|each| each.1).eq(scores.into_iter().take(count)));
        }
    }
}
