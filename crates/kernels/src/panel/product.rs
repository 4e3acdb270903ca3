//! The matrix product, in tiles whose sums stay in registers.

use super::{Hit, Panel, Probe};
use crate::lanes::Lanes;
use crate::{LANES, set_bits};
use zerocopy::IntoBytes;

pub enum Sink<'a> {
    Hits(Hit<'a>),
    All { scores: &'a mut [[f32; LANES]], stride: usize },
}

dispatch! {
    pub fn scan<L>(panel: &Panel, probes: &mut [Probe], sink: &mut Sink) {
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
