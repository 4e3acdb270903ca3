//! The first coordinates of a wide row, which stand in for it where edges are chosen.
//!
//! The rotation spreads every difference evenly, so they give each squared distance within about 4%.

use crate::rows::Row;
use vector_ann_kernels::{LANES, int8};

const LEAST_WIDTH: usize = 512;
const MOST_WIDTH: usize = 1024;

/// How many of a code's coordinates its sketch has.
#[inline]
pub fn width(whole: usize) -> usize {
    (whole / 2).next_multiple_of(LANES).clamp(LEAST_WIDTH, MOST_WIDTH).min(whole)
}

/// What makes up for the coordinates that are left out.
#[inline]
fn gain(whole: usize, width: usize) -> f32 {
    (whole as f32 / width as f32).sqrt()
}

/// A sketch that is only good for a probe, since its norm is still the row's.
#[inline]
pub fn cut(row: Row<'_>, width: usize) -> Row<'_> {
    Row { code: &row.code[..width], scale: row.scale * gain(row.code.len(), width), ..row }
}

#[inline]
pub fn of(row: Row<'_>, width: usize) -> Row<'_> {
    if row.code.len() == width {
        return row;
    }
    let Row { code, scale, .. } = cut(row, width);
    Row { code, scale, norm_squared: scale * (scale * int8::dot_codes(code, code) as f32), ..row }
}
