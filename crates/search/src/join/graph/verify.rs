//! Ranks a batch of rows' candidates by exact distance, in one pass over the rows that were kept.

use super::NOBODY;
use crate::Result;
use crate::codec::Metric;
use crate::error::filled;
use crate::index::Found;
use crate::job::Job;
use crate::join::scratch::{Kept, Piece};
use crate::join::{Key, Queries};
use crate::kmeans::{group_range, sort_by_group};
use crate::spool::ranges;
use vector_ann_kernels::prefetch;
use zerocopy::IntoBytes;

/// Passing over this many bytes costs what one more read does.
const GAP_BYTES: usize = 4096;

/// `candidates` has equally many for each of `rows`.
pub fn rank(
    kept: &Kept,
    rows: &Queries,
    candidates: &[u32],
    metric: Metric,
    job: &Job,
) -> Result<Vec<Vec<Found>>> {
    let (depth, vector_bytes) = (candidates.len() / rows.len(), 4 * rows.dimensions());
    let is_dense = kept.len() * vector_bytes < candidates.len() * GAP_BYTES;
    // The candidates are sorted into pieces of the kept rows, and each piece that has any is read once.
    let shift = if is_dense { ((1 << 18) / vector_bytes).max(1).ilog2() } else { 0 };
    let pieces = ranges(kept.len(), 1 << shift);
    let piece_of = |number: &u32| if *number == NOBODY { pieces.len() as u32 } else { number >> shift };
    let mut groups = filled(0, candidates.len())?;
    groups.iter_mut().zip(candidates).for_each(|(group, number)| *group = piece_of(number));
    let (order, ends) = sort_by_group(&groups, pieces.len() + 1)?;

    let mut found = filled(Found { distance: f64::NAN, tid: Key::default() }, candidates.len())?;
    let read = |submit: &mut dyn FnMut(_)| {
        let mut rest = &mut found[..];
        for (at, numbers) in pieces.enumerate() {
            let pairs = &order[group_range(&ends, at)];
            if let Some(found) = rest.split_off_mut(..pairs.len()).filter(|found| !found.is_empty()) {
                submit((kept.piece(numbers)?, pairs, found));
            }
        }
        Ok(())
    };
    job.feed(read, |(piece, pairs, found): (Piece, &[u32], &mut [Found])| {
        let vector = |pair: u32| rows.get(pair / depth as u32);
        let numbers: Vec<u32> = pairs.iter().map(|pair| candidates[*pair as usize]).collect();
        for (at, (number, found)) in numbers.into_iter().zip(found).enumerate() {
            pairs.get(at + 4).into_iter().for_each(|ahead| prefetch(vector(*ahead).as_bytes()));
            let distance = metric.distance(piece.vector(number as usize), vector(pairs[at]));
            *found = Found { distance, tid: piece.key(number as usize) };
        }
        Ok(())
    })?;

    let mut places = groups;
    order.into_iter().zip(0..).for_each(|(pair, place)| places[pair as usize] = place);
    let sort = |some: std::ops::Range<usize>| {
        let nearest = |row: usize| {
            let mut nearest = Vec::new();
            nearest.try_reserve_exact(depth)?;
            let pairs = (row * depth..(row + 1) * depth).filter(|pair| candidates[*pair] != NOBODY);
            nearest.extend(pairs.map(|pair| found[places[pair] as usize]));
            nearest.sort_unstable();
            Ok(nearest)
        };
        some.map(nearest).collect::<Result<Vec<_>>>()
    };
    Ok(job.map(ranges(rows.len(), 1 + 8192 / depth), sort)?.into_iter().flatten().collect())
}
