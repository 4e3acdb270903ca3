//! The code of a sparse vector: a count, that many indices, and their values.
//!
//! Beside posting lists a code has all its vector's entries. In a graph every code has the same room: a vector
//! with more entries keeps its largest, and the length of the rest is its row's error, so that bounds stay true.

use crate::Tid;
use crate::codec::{MAX_NORM_SQUARED, Metric, Uncoded, normalize};
use crate::index::MAX_DIMENSIONS;
use crate::rows::{HEAD_BYTES, Row};
use std::collections::BTreeMap;
use vector_ann_kernels::rotation::mix;
use vector_ann_kernels::sparse::Entries;
use vector_ann_kernels::{LANES, exact};
use zerocopy::{FromBytes, IntoBytes};

/// With more, a search would read much of every posting list, and a graph is quicker.
const MOST_OVERLAP: f64 = 0.2;
/// With fewer vectors to go by, a code has room for `ROOM_UNSEEN` entries at least.
const TELLING_SAMPLE: usize = 50;
const ROOM_UNSEEN: usize = 255;

/// The length of a code with room for `entries`.
pub fn width(entries: usize) -> usize {
    (4 + 8 * entries).next_multiple_of(LANES)
}

/// The share of a vector that another of the sample has too, by count or by weight, whichever is less.
fn overlap(dimensions: usize, sample: &[Entries]) -> f64 {
    let mean_cosine = |weight: fn(f32) -> f32| {
        let (mut sums, mut count) = (BTreeMap::<u32, f64>::new(), 0.0);
        for (indices, values) in sample {
            let mut weights: Vec<f32> = values.iter().copied().map(weight).collect();
            count += f64::from(normalize(&mut weights) > 0.0);
            indices
                .iter()
                .zip(weights)
                .for_each(|(index, weight)| *sums.entry(*index).or_default() += weight as f64);
        }
        let pairs = sums.values().map(|sum| sum * sum).sum::<f64>() - count;
        if count < 2.0 { sums.len() as f64 / dimensions as f64 } else { pairs / (count * (count - 1.0)) }
    };
    mean_cosine(|_| 1.0).min(mean_cosine(f32::abs))
}

/// The length of a code that suits vectors like the sample's, or zero if posting lists suit them better.
pub fn fitting_width(dimensions: usize, sample: &[Entries]) -> usize {
    if overlap(dimensions, sample) <= MOST_OVERLAP {
        return 0;
    }
    let most = sample.iter().map(|(indices, _)| indices.len()).max().unwrap_or(0);
    let room = if sample.len() < TELLING_SAMPLE { ROOM_UNSEEN.max(2 * most) } else { most + most / 4 + 8 };
    width(room.min(dimensions)).min(MAX_DIMENSIONS)
}

/// A damaged code has none.
#[inline]
pub fn entries(row: Row<'_>) -> Entries<'_> {
    let parse = || {
        let (count, rest) = u32::read_from_prefix(row.code.as_bytes()).ok()?;
        let (indices, rest) = <[u32]>::ref_from_prefix_with_elems(rest, count as usize).ok()?;
        Some((indices, <[f32]>::ref_from_prefix_with_elems(rest, count as usize).ok()?.0))
    };
    parse().unwrap_or_default()
}

pub fn encode(
    metric: Metric,
    tid: Tid,
    (indices, values): Entries,
    record: &mut [u8],
) -> Result<(), Uncoded> {
    let (mut indices, mut values) = (indices.to_vec(), values.to_vec());
    if metric == Metric::Cosine && normalize(&mut values) == 0.0 {
        return Err(Uncoded::Zero);
    }
    let norm_squared = exact::dot(&values, &values);
    if norm_squared > MAX_NORM_SQUARED {
        return Err(Uncoded::Remote);
    }
    let (room, mut error) = ((record.len() - HEAD_BYTES - 4) / 8, 0.0);
    if values.len() > room {
        let mut all: Vec<(u32, f32)> = indices.into_iter().zip(values).collect();
        all.select_nth_unstable_by(room, |a, b| b.1.abs().total_cmp(&a.1.abs()));
        let rest = all.drain(room..).map(|(_, value)| value.abs() as f64);
        error = if metric == Metric::L1 {
            rest.sum()
        } else {
            rest.map(|value| value * value).sum::<f64>().sqrt()
        };
        all.sort_unstable_by_key(|(index, _)| *index);
        (indices, values) = all.into_iter().unzip();
    }
    let code = [(values.len() as u32).as_bytes(), indices.as_bytes(), values.as_bytes()].concat();
    Row::encode_plain(tid, &code, (1.001 * error) as f32, norm_squared as f32, record);
    Ok(())
}

/// A short query's entries in a hash table without collisions, so that a product needs no branch.
pub struct Lookup {
    multiplier: u32,
    shift: u32,
    slots: Vec<(u32, f32)>,
}

impl Lookup {
    /// The table grows as the square of the entries.
    const MOST_ENTRIES: usize = 128;

    pub fn new((indices, values): Entries) -> Option<Lookup> {
        let len = Some(indices.len())
            .filter(|count| *count <= Lookup::MOST_ENTRIES)?
            .pow(2)
            .max(2)
            .next_power_of_two();
        // More than half of all multipliers fit.
        (0..20).find_map(|attempt| {
            let (multiplier, shift) = (mix(0, attempt) as u32 | 1, 32 - len.ilog2());
            let mut lookup = Lookup { multiplier, shift, slots: vec![(u32::MAX, 0.0); len] };
            let fits = indices.iter().zip(values).all(|(index, value)| {
                let at = lookup.place(*index);
                std::mem::replace(&mut lookup.slots[at], (*index, *value)).0 == u32::MAX
            });
            fits.then_some(lookup)
        })
    }

    #[inline]
    fn place(&self, index: u32) -> usize {
        (index.wrapping_mul(self.multiplier) >> self.shift) as usize
    }

    #[inline]
    pub fn dot(&self, (indices, values): Entries) -> f64 {
        let term = |(index, value): (&u32, &f32)| {
            let (key, own) = self.slots[self.place(*index)];
            f32::from_bits(own.to_bits() * u32::from(key == *index)) as f64 * *value as f64
        };
        indices.iter().zip(values).map(term).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_gives_the_product() {
        for count in 0..=Lookup::MOST_ENTRIES as u32 {
            let entries = |step: u32| -> (Vec<u32>, Vec<f32>) {
                (0..count).map(|at| (at * step * 4096, (mix(0, at as u64) % 19) as f32 - step as f32)).unzip()
            };
            let (query, row) = (entries(2), entries(3));
            let (query, row) = ((&query.0[..], &query.1[..]), (&row.0[..], &row.1[..]));
            assert_eq!(Lookup::new(query).unwrap().dot(row), vector_ann_kernels::sparse::dot(query, row));
        }
    }
}
