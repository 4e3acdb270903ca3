//! The code of a sparse vector: a count, that many indices, and their values.
//!
//! Every code of an index has the same room. A vector with more entries keeps its largest, and the length of
//! the rest is its row's error, so that bounds stay true.

use crate::Tid;
use crate::codec::{MAX_NORM_SQUARED, Metric, Uncoded, normalize};
use crate::index::MAX_DIMENSIONS;
use crate::rows::{HEAD_BYTES, Row};
use vector_ann_kernels::sparse::Entries;
use vector_ann_kernels::{LANES, exact};
use zerocopy::{FromBytes, IntoBytes};

/// With fewer vectors to go by, a code has room for `ROOM_UNSEEN` entries at least.
const TELLING_SAMPLE: usize = 50;
const ROOM_UNSEEN: usize = 255;

/// The length of a code with room for `entries`.
pub fn width(entries: usize) -> usize {
    (4 + 8 * entries).next_multiple_of(LANES)
}

/// The length of a code that suits vectors with these numbers of entries.
pub fn fitting_width(dimensions: usize, counts: &[usize]) -> usize {
    let most = counts.iter().copied().max().unwrap_or(0);
    let room = if counts.len() < TELLING_SAMPLE { ROOM_UNSEEN.max(2 * most) } else { most + most / 4 + 8 };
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
