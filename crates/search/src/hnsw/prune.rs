//! Which of a node's candidates become its edges.
//!
//! A candidate is *crowded* by an essential edge of a lower rank whose target is nearer to it than the node is.
//! Those that nothing crowds are the *essential* edges, as in the HNSW paper. Coded edges then fill the places left.

use super::node::{Layout, Link, Node};
use super::sketch;
use crate::rows::Row;
use crate::space::Space;
use vector_ann_kernels::LANES;
use vector_ann_kernels::edges::{self, Code};
use vector_ann_kernels::panel::{Panel, add_dots};

/// How much crowding each round of choosing accepts, as a ratio of squared distances.
const ROUNDS: [f32; 3] = [1.0, 1.1, f32::INFINITY];

/// Returns positions in `links`, the essential ones first.
///
/// `links` are sorted by rank. `measure` gives the separation of one from each of those after it.
fn choose(layout: &Layout, links: &[Link], mut measure: impl FnMut(usize, &mut [f32])) -> Vec<usize> {
    let mut kept = Vec::with_capacity(layout.degree);
    let lengths: Vec<f32> = links.iter().map(|link| link.length).collect();
    let (mut crowding, mut apart) = (vec![0.0f32; links.len()], vec![0.0; links.len()]);
    let mut taken = vec![false; links.len()];
    let mut room = layout.degree.saturating_sub(links.iter().filter(|link| link.pinned).count());
    for (round, allowed) in ROUNDS.iter().enumerate().take(if layout.is_coded() { ROUNDS.len() } else { 1 }) {
        for (at, link) in links.iter().enumerate() {
            if taken[at] || !link.pinned && (room == 0 || crowding[at] > *allowed) {
                continue;
            }
            room -= !link.pinned as usize;
            taken[at] = true;
            kept.push(at);
            if room > 0 && round == 0 {
                measure(at, &mut apart[at + 1..]);
                edges::crowd(&mut crowding[at + 1..], &lengths[at + 1..], &apart[at + 1..]);
            }
        }
    }
    kept
}

/// Chooses by the candidates' own records. It keeps its memory from one node to the next.
#[derive(Default)]
pub struct Pruner(Option<Panel>);

impl Pruner {
    pub fn choose(&mut self, layout: &Layout, links: &[Link], rows: &[Row]) -> Vec<usize> {
        if rows.is_empty() || layout.space != Space::Rotated {
            return choose(layout, links, |at, apart| {
                for (apart, other) in apart.iter_mut().zip(&rows[at + 1..]) {
                    *apart = layout.space.separation(rows[at], *other);
                }
            });
        }
        let width = sketch::width(rows[0].code.len());
        let rows: Vec<Row> = rows.iter().map(|row| sketch::of(*row, width)).collect();
        let panel = self.0.get_or_insert_with(|| Panel::new(width, rows.len()));
        panel.clear();
        panel.extend(rows.iter().map(|row| (row.code, 0.0, 0.0)));
        let (scales, norms): (Vec<f32>, Vec<f32>) =
            rows.iter().map(|row| (row.scale, row.norm_squared)).unzip();
        let mut dots = vec![[0; LANES]; rows.len().div_ceil(LANES)];
        choose(layout, links, |at, apart| {
            let (row, skipped) = (rows[at], (at + 1) / LANES * LANES * width);
            dots.fill([0; LANES]);
            add_dots(row.code, &panel.bytes()[skipped..], skipped, &mut dots);
            let others = dots.as_flattened()[at + 1..].iter().zip(&scales[at + 1..]).zip(&norms[at + 1..]);
            for (apart, ((dot, scale), norm)) in apart.iter_mut().zip(others) {
                *apart = row.norm_squared + norm - 2.0 * row.scale * (scale * *dot as f32);
            }
        })
    }
}

/// Chooses among a node's coded edges and a new one, from the angles between their codes alone.
///
/// `links` are sorted by rank, and `places` has the place of each in the node, or `degree` for the new one.
pub fn choose_by_codes(node: Node, links: &[Link], places: &[usize], new: &Code) -> Vec<usize> {
    let Layout { degree, words, stride, .. } = *node.layout;
    let per_bit = std::f32::consts::PI / (32 * words).min(stride - crate::rows::HEAD_BYTES) as f32;
    let roots: Vec<f32> = links.iter().map(|link| link.length.sqrt()).collect();
    let (mut counts, mut sorted) = (vec![0; degree + 1], vec![0.0; links.len()]);
    choose(node.layout, links, |at, apart| {
        let code = if places[at] == degree { *new } else { node.code(places[at]) };
        edges::differences(&code[..words], node.codes(), &mut counts);
        counts[degree] = code.iter().zip(new).map(|(a, b)| (a ^ b).count_ones()).sum();
        sorted.iter_mut().zip(&places[at + 1..]).for_each(|(sorted, place)| *sorted = counts[*place] as f32);
        for ((apart, count), root) in apart.iter_mut().zip(&sorted).zip(&roots[at + 1..]) {
            // The cosine of the angle, as a short series for the sine of its complement.
            let lean = std::f32::consts::FRAC_PI_2 - per_bit * count;
            let cosine = lean * (1.0 - 0.148 * lean * lean);
            *apart = links[at].length + root * root - 2.0 * roots[at] * root * cosine;
        }
    })
}
