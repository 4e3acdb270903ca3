//! The few operations that compilers do not vectorize by themselves, written out for each level.
//!
//! A level's type is named only by `dispatch!`, inside a function that runs once the CPU is known to
//! support that level. That is why its methods may use the level's instructions.

#[cfg(target_arch = "aarch64")]
pub mod arm;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::array::from_fn;

/// Four coordinates of each of 16 rows, with 128 added to make them unsigned.
pub type Line = [u8; 64];

pub trait Lanes {
    /// The queries and the groups of 16 rows whose running sums fit in registers together.
    const TILE: (usize, usize);
    /// What `add_products` leaves added to each coordinate of a line.
    const LINE_OFFSET: i32 = 0;
    type Sums: Copy;
    type Rows: Copy;

    fn sums(start: i32) -> Self::Sums;
    fn rows(line: &Line) -> Self::Rows;
    /// One bit of each byte, as coordinates of 0 and 1 to which `LINE_OFFSET` does not apply.
    fn plane(line: &Line, bit: u32) -> Self::Rows;
    /// Adds to each row's sum its dot product with four coordinates in -127..=127.
    fn add_products(sums: Self::Sums, rows: Self::Rows, query: [i8; 4]) -> Self::Sums;
    fn totals(sums: Self::Sums) -> [i32; 16];
    /// A bit for each score that is no more than `limit`.
    fn at_most(scores: &[f32; 16], limit: f32) -> u16;
    /// Copies the values whose bits are set to the start of `packed`, and may overwrite the rest of it.
    #[inline(always)]
    fn compress(values: &[u32; 16], mask: u16, packed: &mut [u32; 16]) {
        crate::set_bits(mask as u32).zip(packed).for_each(|(at, place)| *place = values[at]);
    }
    /// Sums the table entries that each of a block's 32 rows selects; see [`crate::fastscan`].
    fn look_up(codes: &[[u8; 64]], tables: &[[u8; 64]]) -> [[u16; 16]; 2];
    /// Makes a line of each of the four words that each of 16 rows has.
    #[inline(always)]
    fn transpose(row: impl Fn(usize) -> [u8; 16]) -> [Line; 4] {
        let mut lines = [[0; 64]; 4];
        for (word, line) in lines.iter_mut().enumerate() {
            for (at, place) in line.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                *place = row(at).as_chunks::<4>().0[word];
            }
        }
        lines
    }
    /// Spelled out so that a loop over arrays is vectorized along each array, and not across them.
    #[inline(always)]
    fn add(a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
        from_fn(|at| a[at] + b[at])
    }
    /// Likewise. Where `a` is NaN, it takes `b`.
    #[inline(always)]
    fn min(a: [f32; 16], b: [f32; 16]) -> [f32; 16] {
        from_fn(|at| if a[at] < b[at] { a[at] } else { b[at] })
    }
    /// Adds the two halves of `values` until one number is left.
    #[inline(always)]
    fn add_across(values: [f32; 16]) -> f32 {
        let eight: [f32; 8] = from_fn(|at| values[at] + values[at + 8]);
        let four: [f32; 4] = from_fn(|at| eight[at] + eight[at + 4]);
        (four[0] + four[2]) + (four[1] + four[3])
    }
}

pub struct Scalar;

impl Lanes for Scalar {
    const TILE: (usize, usize) = (2, 1);
    type Sums = [i32; 16];
    type Rows = [i8; 64];

    #[inline(always)]
    fn sums(start: i32) -> Self::Sums {
        [start; 16]
    }

    #[inline(always)]
    fn rows(line: &Line) -> Self::Rows {
        line.map(|byte| (byte ^ 0x80) as i8)
    }

    #[inline(always)]
    fn plane(line: &Line, bit: u32) -> Self::Rows {
        line.map(|byte| (byte >> bit & 1) as i8)
    }

    #[inline(always)]
    fn add_products(sums: Self::Sums, rows: Self::Rows, query: [i8; 4]) -> Self::Sums {
        from_fn(|row| sums[row] + (0..4).map(|at| rows[4 * row + at] as i32 * query[at] as i32).sum::<i32>())
    }

    #[inline(always)]
    fn totals(sums: Self::Sums) -> [i32; 16] {
        sums
    }

    #[inline(always)]
    fn at_most(scores: &[f32; 16], limit: f32) -> u16 {
        (0..16).map(|at| ((scores[at] <= limit) as u16) << at).sum()
    }

    #[inline(always)]
    fn look_up(codes: &[[u8; 64]], tables: &[[u8; 64]]) -> [[u16; 16]; 2] {
        let mut sums = [[0u16; 16]; 2];
        let (columns, tables) =
            (codes.as_flattened().chunks_exact(32), tables.as_flattened().chunks_exact(32));
        for (column, table) in columns.zip(tables) {
            for (at, &code) in column.iter().enumerate() {
                let entry = table[code as usize & 15].wrapping_add(table[16 + (code as usize >> 4)]);
                sums[at % 2][at / 2] = sums[at % 2][at / 2].wrapping_add(entry as u16);
            }
        }
        sums
    }
}

/// Sums each of the `N` terms of every pair of coordinates, in an order that vectorizes at any width.
#[inline(always)]
pub fn sum_terms<L: Lanes, const N: usize, A: Copy, B: Copy>(
    a: &[A],
    b: &[B],
    terms: impl Fn(A, B) -> [f32; N],
) -> [f32; N] {
    assert_eq!(a.len(), b.len());
    let ((a_long, a_rest), (b_long, b_rest)) = (a.as_chunks::<32>(), b.as_chunks::<32>());
    let mut long = [[0.0f32; 32]; N];
    for (a, b) in a_long.iter().zip(b_long) {
        add_terms(&mut long, a, b, &terms);
    }
    let mut short = [[0.0f32; 16]; N];
    for term in 0..N {
        for at in 0..16 {
            short[term][at] = long[term][at] + long[term][at + 16];
        }
    }
    let ((a_short, a_rest), (b_short, b_rest)) = (a_rest.as_chunks::<16>(), b_rest.as_chunks::<16>());
    if let (Some(a), Some(b)) = (a_short.first(), b_short.first()) {
        add_terms(&mut short, a, b, &terms);
    }
    let mut sums = [[0.0f32; 1]; N];
    for term in 0..N {
        sums[term][0] = L::add_across(short[term]);
    }
    for (a, b) in a_rest.iter().zip(b_rest) {
        add_terms(&mut sums, &[*a], &[*b], &terms);
    }
    from_fn(|term| sums[term][0])
}

#[inline(always)]
fn add_terms<const N: usize, const W: usize, A: Copy, B: Copy>(
    sums: &mut [[f32; W]; N],
    a: &[A; W],
    b: &[B; W],
    terms: &impl Fn(A, B) -> [f32; N],
) {
    for (term, sums) in sums.iter_mut().enumerate() {
        for at in 0..W {
            sums[at] += terms(a[at], b[at])[term];
        }
    }
}
