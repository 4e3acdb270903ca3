//! Random-hyperplane LSH (Charikar), with multi-probe (Lv et al.).
//!
//! The hyperplanes are the rows of seeded rotations. A key is `bits << 56 | table << 40 | sides`, so
//! keys of different tables, or made with different `bits`, never meet.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use vector_ann_kernels::rotation::{Rotation, mix};

pub const MAX_BITS: usize = 40;
pub const MAX_TABLES: usize = 1024;

const SEED: u64 = u64::from_be_bytes(*b"lsh_keys");
/// The rows of a narrower rotation depend on each other too much for the collision formula.
const MIN_WIDTH: usize = 256;
/// What a table costs in look-ups and upkeep, in rows fetched and compared.
const TABLE_COST: f64 = 100.0;

/// At least 1 of each, and at most [`MAX_BITS`] and [`MAX_TABLES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub bits: usize,
    pub tables: usize,
}

impl Shape {
    /// The chance that two vectors of this cosine similarity share a key.
    pub fn probability(self, similarity: f64) -> f64 {
        let same_side = 1.0 - similarity.acos() / std::f64::consts::PI;
        -(self.tables as f64 * (-same_side.powi(self.bits as i32)).ln_1p()).exp_m1()
    }

    /// The shape that reaches `probability` at `similarity` with the least work among `rows` unrelated vectors.
    pub fn choose(similarity: f64, probability: f64, rows: f64) -> Option<Shape> {
        let table_counts: Vec<usize> = (1..=MAX_TABLES).collect();
        let fewest_tables = |bits| {
            let short = |&tables: &usize| Shape { bits, tables }.probability(similarity) < probability;
            table_counts.get(table_counts.partition_point(short)).map(|&tables| Shape { bits, tables })
        };
        let work = |shape: &Shape| shape.tables as f64 * TABLE_COST + rows * shape.probability(0.0);
        (1..=MAX_BITS).filter_map(fewest_tables).min_by(|a, b| work(a).total_cmp(&work(b)))
    }

    /// A key for each table. `vector` is finite.
    pub fn keys(self, vector: &[f32]) -> Vec<u64> {
        self.keys_of(&self.project(vector))
    }

    /// The `count` buckets likeliest to hold the neighbours of `vector`, its own first; fewer if that is all.
    pub fn probes(self, vector: &[f32], count: usize) -> Vec<u64> {
        let projections = self.project(vector);
        let mut probes = self.keys_of(&projections);
        // The log-odds against a neighbour's lying across a plane grow about as the distance to it.
        let mut flips: Vec<(u64, u64)> = (projections.iter().zip((0..self.bits).cycle()))
            .map(|(projection, bit)| ((projection.abs() * 2f32.powi(32)) as u64, 1 << bit))
            .collect();
        flips.chunks_mut(self.bits).for_each(<[_]>::sort_unstable);

        // Each set of flips is reached once: from the set without its last flip, or with the one before it.
        let add = |cost: u64, key: u64, at: usize| Reverse((cost + flips[at].0, key ^ flips[at].1, at));
        let mut queue: BinaryHeap<_> =
            probes.iter().enumerate().map(|(table, &key)| add(0, key, table * self.bits)).collect();
        while probes.len() < count
            && let Some(Reverse((cost, key, last))) = queue.pop()
        {
            probes.push(key);
            if !(last + 1).is_multiple_of(self.bits) {
                queue.push(add(cost, key, last + 1));
                queue.push(add(cost - flips[last].0, key ^ flips[last].1, last + 1));
            }
        }
        probes.truncate(count);
        probes
    }

    /// The signed distance to each plane, table after table, up to a common factor.
    fn project(self, vector: &[f32]) -> Vec<f32> {
        let (planes, width) = (self.bits * self.tables, vector.len().next_power_of_two().max(MIN_WIDTH));
        // Scaled so that the rotation neither overflows nor underflows.
        let largest = f32::from_bits(vector.iter().fold(1, |most, value| value.abs().to_bits().max(most)));
        let mut projections = vec![0.0; planes.next_multiple_of(width)];
        for (at, block) in projections.chunks_mut(width).enumerate() {
            block.iter_mut().zip(vector).for_each(|(scaled, value)| *scaled = value / largest);
            Rotation::new(width, mix(SEED, at as u64)).apply(block);
        }
        projections.truncate(planes);
        projections
    }

    fn keys_of(self, projections: &[f32]) -> Vec<u64> {
        let key = |(planes, table): (&[f32], u64)| {
            let sides =
                planes.iter().rev().fold(0, |sides, projection| sides << 1 | u64::from(*projection > 0.0));
            (self.bits as u64) << 56 | table << MAX_BITS | sides
        };
        projections.chunks(self.bits).zip(0..).map(key).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_rate, on_every_level};

    fn ramp(len: usize) -> Vec<f32> {
        (0..len).map(|at| (at * 37 % 101) as f32 / 7.0 - 7.0).collect()
    }

    #[test]
    fn keys_never_change() {
        let digest = |keys: Vec<u64>| keys.into_iter().fold(0, mix);
        on_every_level(|| {
            let shape = Shape { bits: 13, tables: 200 };
            let found = [1, 3, 256, 384, 1536, 16_000].map(|len| digest(shape.keys(&ramp(len))));
            let pinned = [
                2918882201043484587,
                16806521828918041793,
                15696391346990166028,
                3910728679791850450,
                10968443805247905807,
                14814167581137469768,
            ];
            assert_eq!(found, pinned);
        });
    }

    /// The planes are fixed, so the formula has to hold over them for each pair, however regular.
    #[test]
    fn collisions_follow_the_formula() {
        for (len, first, second) in [(2, 0, 1), (3, 2, 0), (256, 0, 128), (384, 383, 1), (1536, 7, 1031)] {
            for (similarity, bits) in [(-0.5, 1), (0.0, 3), (0.5, 4), (0.8, 8), (0.95, 12), (0.99, 40)] {
                let (mut a, mut b) = (vec![0.0; len], vec![0.0; len]);
                (a[first], b[first], b[second]) = (1.0, similarity, f32::sqrt(1.0 - similarity * similarity));
                let shape = Shape { bits, tables: MAX_TABLES };
                let hits = shape.keys(&a).into_iter().zip(shape.keys(&b)).filter(|(a, b)| a == b).count();
                assert_rate(hits, MAX_TABLES, Shape { bits, tables: 1 }.probability(similarity.into()));
            }
        }
    }

    #[test]
    fn probes_are_the_nearest_buckets_in_order() {
        let (shape, vector) = (Shape { bits: 7, tables: 3 }, ramp(50));
        let (projections, keys) = (shape.project(&vector), shape.keys(&vector));
        let distance = |key: &u64| -> f32 {
            let table = (key >> MAX_BITS & 0xffff) as usize;
            let crossed = (0..7).filter(|bit| (key ^ keys[table]) >> bit & 1 == 1);
            crossed.map(|bit| projections[table * 7 + bit].abs()).sum()
        };
        let mut all = shape.probes(&vector, 1000);
        assert_eq!(all[..3], keys);
        assert_eq!(all[..40], shape.probes(&vector, 40));
        assert!(all.is_sorted_by(|a, b| distance(a) <= distance(b) + 1e-5));
        all.sort();
        let buckets = keys.iter().flat_map(|key| (0..128).map(move |sides| key & !127 | sides));
        assert_eq!(all, buckets.collect::<Vec<_>>());
    }
}
