//! The int8 matrix product, fused with the test that picks out near pairs.

use crate::lanes::{Lanes, Line};
use crate::{LANES, int8, set_bits};
use std::array::from_fn;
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

enum Sink<'a> {
    Hits(Hit<'a>),
    All { scores: &'a mut [[f32; LANES]], stride: usize },
}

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

/// Reads row `at` back out of [`Panel::bytes`].
pub fn unpack_row(bytes: &[u8], at: usize, code: &mut [i8]) {
    let lines = &bytes.as_chunks::<64>().0[at / LANES * code.len() / 4..];
    for (word, line) in code.as_chunks_mut::<4>().0.iter_mut().zip(lines) {
        *word = line.as_chunks::<4>().0[at % LANES].map(|byte| (byte ^ 0x80) as i8);
    }
}

dispatch! {
    fn scan<L>(panel: &Panel, probes: &mut [Probe], sink: &mut Sink) {
        let (groups, mut group) = (panel.scales.len(), 0);
        while group < groups {
            group += match (groups - group).min(L::TILE.1) {
                4 if L::TILE.1 >= 4 => strip::<L, 4>(panel, group, probes, sink),
                2.. if L::TILE.1 >= 2 => strip::<L, 2>(panel, group, probes, sink),
                _ => strip::<L, 1>(panel, group, probes, sink),
            };
        }
    }
}

/// Runs all the probes past `G` groups, which stay in the first-level cache meanwhile.
#[inline(always)]
fn strip<L: Lanes, const G: usize>(
    panel: &Panel,
    group: usize,
    probes: &mut [Probe],
    sink: &mut Sink,
) -> usize {
    let mut at = 0;
    while at < probes.len() {
        at += match (probes.len() - at).min(L::TILE.0) {
            6 if L::TILE.0 >= 6 => tile::<L, 6, G>(panel, group, probes, at, sink),
            4.. if L::TILE.0 >= 4 => tile::<L, 4, G>(panel, group, probes, at, sink),
            2.. => tile::<L, 2, G>(panel, group, probes, at, sink),
            _ => tile::<L, 1, G>(panel, group, probes, at, sink),
        };
    }
    G
}

/// A loop over a tile's queries, unrolled by hand: as a loop it would move the sums through memory.
macro_rules! for_each_query {
    ($q:ident < $count:ident, $body:expr) => {
        for_each_query!($q < $count, $body, 0 1 2 3 4 5)
    };
    ($q:ident < $count:ident, $body:expr, $($value:literal)*) => {
        $(if $value < $count {
            let $q = $value % $count;
            $body;
        })*
    };
}

#[inline(always)]
fn scores_of<L: Lanes>(
    sums: L::Sums,
    scale: f32,
    scales: &[f32; LANES],
    biases: &[f32; LANES],
) -> [f32; LANES] {
    let (dots, mut scores) = (L::totals(sums), [0.0; LANES]);
    for lane in 0..LANES {
        scores[lane] = biases[lane] - scale * (scales[lane] * dots[lane] as f32);
    }
    scores
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain counted loops unroll into registers")]
fn tile<L: Lanes, const Q: usize, const G: usize>(
    panel: &Panel,
    group: usize,
    probes: &mut [Probe],
    first: usize,
    sink: &mut Sink,
) -> usize {
    let depth = panel.lines_per_group;
    // Knowing that the loop runs, the compiler keeps the sums in registers from the start.
    assert!(depth > 0);
    if group == 0 {
        // The probes of a join lie all over memory.
        probes.iter().skip(first + Q).take(Q).for_each(|next| crate::prefetch(next.code.as_bytes()));
    }
    let probes: &mut [Probe; Q] = probes[first..].first_chunk_mut().expect("the tile fits");
    let lines = &panel.lines[group * depth..(group + G) * depth];
    let mut sums = [[L::sums(0); G]; Q];
    for q in 0..Q {
        sums[q] = [L::sums(-L::LINE_OFFSET * probes[q].sum); G];
    }
    for step in 0..depth {
        let mut rows = [L::rows(&[0; 64]); G];
        for g in 0..G {
            // SAFETY: `lines` holds G groups of `depth` lines.
            rows[g] = L::rows(unsafe { &lines.get_unchecked(g * depth + step).0 });
        }
        for q in 0..Q {
            // SAFETY: `Panel::run` checked that every probe has `depth` words.
            let word = unsafe { *probes[q].code.get_unchecked(step) };
            for g in 0..G {
                sums[q][g] = L::add_products(sums[q][g], rows[g], word);
            }
        }
    }

    let (scales, biases) = (&panel.scales[group..group + G], &panel.biases[group..group + G]);
    let mut scores = [[[0.0; LANES]; G]; Q];
    let hit = match sink {
        Sink::Hits(hit) => hit,
        Sink::All { scores: all, stride } => {
            let (all, stride) = (&mut all[first * *stride + group..], *stride);
            assert!(all.len() >= (Q - 1) * stride + G);
            for_each_query!(
                q < Q,
                for g in 0..G {
                    let scores = scores_of::<L>(sums[q][g], probes[q].scale, &scales[g], &biases[g]);
                    // SAFETY: the assertion covers the last of these places.
                    unsafe { *all.get_unchecked_mut(q * stride + g) = scores };
                }
            );
            return Q;
        }
    };
    let mut masks = [0u16; Q];
    for_each_query!(
        q < Q,
        for g in 0..G {
            scores[q][g] = scores_of::<L>(sums[q][g], probes[q].scale, &scales[g], &biases[g]);
            masks[q] |= L::at_most(&scores[q][g], probes[q].limit);
        }
    );
    if masks.iter().fold(0, |any, mask| any | mask) != 0 {
        for q in (0..Q).filter(|q| masks[*q] != 0) {
            for (g, scores) in scores[q].iter().enumerate() {
                for lane in set_bits(L::at_most(scores, probes[q].limit) as u32) {
                    if scores[lane] <= probes[q].limit {
                        probes[q].limit = hit(first + q, (group + g) * LANES + lane, scores[lane]);
                    }
                }
            }
        }
    }
    Q
}

dispatch! {
    /// Adds to `dots` the products of one code with a piece of [`Panel::bytes`] that starts `offset`
    /// bytes in, so that a panel can be read where it lies, page by page. Pieces are cut at multiples of 64.
    pub fn add_dots<L>(code: &[i8], piece: &[u8], offset: usize, dots: &mut [[i32; LANES]]) {
        let words: &[[i8; 4]] = code.as_chunks().0;
        let (mut lines, mut step) = (piece.as_chunks::<64>().0, offset / 64 % words.len());
        let whole = L::LINE_OFFSET * code.iter().fold(0i32, |sum, code| sum.wrapping_add(*code as i32));
        for dots in &mut dots[offset / 64 / words.len()..] {
            let Some(group) = lines.split_off(..lines.len().min(words.len() - step)).filter(|group| !group.is_empty())
            else {
                break;
            };
            // Four running sums hide the latency of the product.
            let mut sums = [L::sums(if step == 0 { -whole } else { 0 }), L::sums(0), L::sums(0), L::sums(0)];
            let (quads, rest) = group.as_chunks::<4>();
            let (word_quads, word_rest) = words[step..step + group.len()].as_chunks::<4>();
            for (quad, words) in quads.iter().zip(word_quads) {
                for at in 0..4 {
                    sums[at] = L::add_products(sums[at], L::rows(&quad[at]), words[at]);
                }
            }
            for (line, word) in rest.iter().zip(word_rest) {
                sums[0] = L::add_products(sums[0], L::rows(line), *word);
            }
            for sums in sums {
                let totals = L::totals(sums);
                *dots = from_fn(|lane| dots[lane].wrapping_add(totals[lane]));
            }
            step = 0;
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
