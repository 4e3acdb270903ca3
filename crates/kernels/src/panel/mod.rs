//! The int8 matrix product, fused with the test that picks out near pairs.

mod product;
mod stored;

pub use stored::{add_dots, unpack_row};

use crate::lanes::{Lanes, Line};
use crate::{LANES, int8};
use product::{Sink, scan};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
struct AlignedLine(Line);

/// Int8 rows, interleaved in groups of 16 so that one instruction advances 16 dot products.
#[derive(Clone)]
pub struct Panel {
    lines_per_group: usize,
    lines: Vec<AlignedLine>,
    scales: Vec<[f32; LANES]>,
    /// NaN in the lanes past the last row, so that they pass no test.
    biases: Vec<[f32; LANES]>,
    len: usize,
}

/// A query of the product. Its score with a row is `row.bias - scale * row.scale * (code . row.code)`.
#[derive(Clone, Copy)]
pub struct Probe<'a> {
    code: &'a [[i8; 4]],
    sum: i32,
    scale: f32,
    /// Only scores up to this are reported.
    pub limit: f32,
}

impl<'a> Probe<'a> {
    pub fn new(code: &'a [i8], scale: f32, limit: f32) -> Probe<'a> {
        Probe::with_sum(code, int8::sum(code), scale, limit)
    }

    /// `sum` is that of `code`, which is then not read until it is needed.
    #[inline]
    pub fn with_sum(code: &'a [i8], sum: i32, scale: f32, limit: f32) -> Probe<'a> {
        Probe { code: code.as_chunks().0, sum, scale, limit }
    }
}

/// Takes a probe's position, a row's position and their score, and returns the probe's new limit.
pub type Hit<'a> = &'a mut dyn FnMut(usize, usize, f32) -> f32;

impl Panel {
    /// `width` is a multiple of [`LANES`]. Room is made for `rows` rows.
    pub fn new(width: usize, rows: usize) -> Panel {
        assert!(width > 0 && width.is_multiple_of(LANES));
        let groups = rows.div_ceil(LANES);
        Panel {
            lines_per_group: width / 4,
            lines: Vec::with_capacity(groups * width / 4),
            scales: Vec::with_capacity(groups),
            biases: Vec::with_capacity(groups),
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets the rows and keeps the memory.
    pub fn clear(&mut self) {
        self.scales.clear();
        self.biases.clear();
        self.len = 0;
    }

    pub fn push(&mut self, code: &[i8], scale: f32, bias: f32) {
        assert_eq!(code.len(), 4 * self.lines_per_group);
        let (group, lane) = (self.len / LANES, self.len % LANES);
        let lines = group * self.lines_per_group..(group + 1) * self.lines_per_group;
        if lane == 0 {
            self.lines.resize(self.lines.len().max(lines.end), AlignedLine([0x80; 64]));
            self.scales.push([0.0; LANES]);
            self.biases.push([f32::NAN; LANES]);
        }
        for (line, word) in self.lines[lines].iter_mut().zip(code.as_bytes().as_chunks::<4>().0) {
            line.0.as_chunks_mut::<4>().0[lane] = (u32::from_ne_bytes(*word) ^ 0x8080_8080).to_ne_bytes();
        }
        self.scales[group][lane] = scale;
        self.biases[group][lane] = bias;
        self.len += 1;
    }

    /// As [`Panel::push`] for each code, with its scale and bias, but several times as fast.
    pub fn extend<'a>(&mut self, rows: impl Iterator<Item = (&'a [i8], f32, f32)>) {
        let mut rows = rows.peekable();
        while let Some((code, scale, bias)) = rows.next_if(|_| !self.len.is_multiple_of(LANES)) {
            self.push(code, scale, bias);
        }
        while let Some((first, ..)) = rows.peek().copied() {
            let (mut codes, mut scales, mut biases) = ([first; LANES], [0.0; LANES], [f32::NAN; LANES]);
            let start = self.scales.len() * self.lines_per_group;
            for (lane, row) in rows.by_ref().take(LANES).enumerate() {
                (codes[lane], scales[lane], biases[lane]) = row;
                self.len += 1;
            }
            self.lines.resize(self.lines.len().max(start + self.lines_per_group), AlignedLine([0; 64]));
            interleave(&codes, &mut self.lines[start..start + self.lines_per_group]);
            self.scales.push(scales);
            self.biases.push(biases);
        }
    }

    /// The interleaved codes, as [`add_dots`] reads them.
    pub fn bytes(&self) -> &[u8] {
        self.lines[..self.scales.len() * self.lines_per_group].as_bytes()
    }

    /// Calls `hit` for each pair whose score is within its probe's limit, each probe's rows in order.
    pub fn scan(&self, probes: &mut [Probe], hit: Hit) {
        self.run(probes, &mut Sink::Hits(hit));
    }

    /// Writes all of each probe's scores into its share of `scores`, up to the last group's end.
    pub fn score_all(&self, probes: &mut [Probe], scores: &mut [[f32; LANES]]) {
        self.run(probes, &mut Sink::All { stride: scores.len() / probes.len().max(1), scores });
    }

    fn run(&self, probes: &mut [Probe], sink: &mut Sink) {
        assert!(probes.iter().all(|probe| probe.code.len() == self.lines_per_group));
        scan(self, probes, sink);
    }
}

dispatch! {
    fn interleave<L>(codes: &[&[i8]; LANES], lines: &mut [AlignedLine]) {
        assert!(codes.iter().all(|code| code.len() == 4 * lines.len()));
        let starts = codes.map(|code| code.as_ptr().cast::<[u8; 16]>());
        for (step, lines) in lines.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            // SAFETY: every code has 16 bytes for each four lines. Checks here would send them through memory.
            let pieces = |row: usize| unsafe { *starts[row].add(step) };
            let mut words: [u32; 64] = zerocopy::transmute!(L::transpose(pieces));
            words.iter_mut().for_each(|word| *word ^= 0x8080_8080);
            *lines = zerocopy::transmute!(words);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{codes, on_every_level};

    fn panel_of(rows: &[i8], width: usize) -> Panel {
        let mut panel = Panel::new(width, 0);
        panel.push(&vec![5; width], 1.0, 0.0);
        panel.clear();
        let mut rows = rows.chunks(width).enumerate().map(|(at, row)| (row, 0.5, at as f32));
        panel.extend(rows.by_ref().take(6));
        panel.extend(rows);
        panel
    }

    #[test]
    fn reports_just_the_pairs_within_the_limit() {
        for (width, row_count, query_count) in [(16, 1, 1), (48, 117, 13), (304, 70, 11), (16_000, 17, 3)] {
            let (rows, queries) = (codes(1, width * row_count), codes(2, width * query_count));
            let found = on_every_level(|| {
                let mut probes: Vec<_> =
                    queries.chunks(width).map(|code| Probe::new(code, 2.0, 9e3)).collect();
                let mut found = Vec::new();
                panel_of(&rows, width).scan(&mut probes, &mut |query, row, score| {
                    found.push((query, row, score));
                    9e3
                });
                found.sort_by_key(|pair| (pair.0, pair.1));
                found
            });
            let expected: Vec<_> = (0..query_count * row_count)
                .map(|pair| (pair / row_count, pair % row_count))
                .map(|(q, r)| {
                    let dot = int8::dot_codes(&queries[q * width..][..width], &rows[r * width..][..width]);
                    (q, r, r as f32 - dot as f32)
                })
                .filter(|pair| pair.2 <= 9e3)
                .collect();
            assert_eq!(found, expected);

            let groups = row_count.div_ceil(LANES);
            let mut all = vec![[0.0; LANES]; query_count * groups];
            let mut probes: Vec<_> = queries.chunks(width).map(|code| Probe::new(code, 2.0, 0.0)).collect();
            panel_of(&rows, width).score_all(&mut probes, &mut all);
            assert!(expected.iter().all(|(q, r, score)| all[q * groups + r / LANES][r % LANES] == *score));
        }
    }

    #[test]
    fn a_falling_limit_finds_the_minimum() {
        let (rows, query) = (codes(3, 32 * 200), codes(4, 32));
        let scores = on_every_level(|| {
            let mut scores = Vec::new();
            panel_of(&rows, 32).scan(&mut [Probe::new(&query, 2.0, f32::INFINITY)], &mut |_, _, score| {
                scores.push(score);
                score
            });
            scores
        });
        let all =
            rows.chunks(32).enumerate().map(|(at, row)| at as f32 - int8::dot_codes(row, &query) as f32);
        assert!(scores.is_sorted_by(|a, b| a >= b));
        assert_eq!(scores.last().copied(), all.reduce(f32::min));
    }

    #[test]
    fn a_stored_panel_is_read_in_pieces() {
        for (width, piece_len) in [(16, 64), (48, 7 * 64), (784, 127 * 64)] {
            let (rows, query) = (codes(5, width * 40), codes(6, width));
            let panel = panel_of(&rows, width);
            let dots = on_every_level(|| {
                let mut dots = [[0; LANES]; 3];
                for (at, piece) in panel.bytes().chunks(piece_len).enumerate() {
                    add_dots(&query, piece, at * piece_len, &mut dots);
                }
                dots
            });
            let mut unpacked = vec![0; width];
            for (at, row) in rows.chunks(width).enumerate() {
                assert_eq!(dots.as_flattened()[at], int8::dot_codes(row, &query));
                unpack_row(panel.bytes(), at, &mut unpacked);
                assert_eq!(unpacked, row);
            }
        }
    }
}
