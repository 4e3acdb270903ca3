//! Which of a node's candidates become its edges.
//!
//! A candidate is *crowded* by an essential edge of a lower rank whose target is nearer to it than the node is.
//! Those that nothing crowds are the *essential* edges, as in the HNSW paper. Coded edges then fill the places left.

use super::node::{Layout, Link, Node};
use crate::clusters::sketch;
use crate::rows::Row;
use crate::space::Space;
use vector_ann_kernels::LANES;
use vector_ann_kernels::edges::{self, Code};
use vector_ann_kernels::panel::{Panel, add_dots};

/// Candidates that are crowded no more than this, as a ratio of squared distances, fill the places first.
const LITTLE_CROWDING: f32 = 1.1;

type Groups = Vec<[f32; LANES]>;

/// Refills `groups` with `len` values, and zeros up to a whole group.
fn fill(groups: &mut Groups, len: usize, values: impl Iterator<Item = f32>) {
    groups.clear();
    groups.resize(len.div_ceil(LANES), [0.0; LANES]);
    groups.as_flattened_mut().iter_mut().zip(values).for_each(|(place, value)| *place = value);
}

#[derive(Default)]
struct Crowd {
    lengths: Groups,
    /// NaN once a candidate has been taken.
    crowding: Groups,
    apart: Groups,
}

impl Crowd {
    /// Returns positions in `links`, the essential ones first.
    ///
    /// `links` are sorted by rank. `measure` gives the separation of one from each of those after it.
    fn choose(
        &mut self,
        layout: &Layout,
        links: &[Link],
        mut measure: impl FnMut(usize, &mut [[f32; LANES]]),
    ) -> Vec<usize> {
        let Crowd { lengths, crowding, apart } = self;
        fill(lengths, links.len(), links.iter().map(|link| link.length));
        fill(crowding, links.len(), std::iter::empty());
        fill(apart, links.len(), std::iter::empty());
        let mut kept = Vec::with_capacity(layout.degree + 1);
        let mut room = layout.degree.saturating_sub(links.iter().filter(|link| link.pinned).count());
        for (at, link) in links.iter().enumerate() {
            if link.pinned || room > 0 && crowding.as_flattened()[at] <= 1.0 {
                room -= !link.pinned as usize;
                crowding.as_flattened_mut()[at] = f32::NAN;
                kept.push(at);
                if room > 0 {
                    measure(at, apart);
                    edges::crowd(crowding, lengths, apart, at);
                }
            }
        }
        let (mut len, most) = (kept.len(), kept.len() + if layout.is_coded() { room } else { 0 });
        // Without branches, which would be taken at random.
        kept.resize(most + 1, 0);
        for (over, within) in [(f32::NEG_INFINITY, LITTLE_CROWDING), (LITTLE_CROWDING, f32::INFINITY)] {
            for (at, crowding) in crowding.as_flattened()[..links.len()].iter().enumerate() {
                kept[len] = at;
                len += ((*crowding > over) & (*crowding <= within) & (len < most)) as usize;
            }
        }
        kept.truncate(len);
        kept
    }
}

/// Chooses by the candidates' own records. It keeps its memory from one node to the next.
#[derive(Default)]
pub struct Pruner {
    crowd: Crowd,
    panel: Option<Panel>,
    scales: Groups,
    norms: Groups,
    dots: Vec<[i32; LANES]>,
}

impl Pruner {
    pub fn choose(&mut self, layout: &Layout, links: &[Link], rows: &[Row]) -> Vec<usize> {
        let Pruner { crowd, panel, scales, norms, dots } = self;
        if rows.is_empty() || layout.space != Space::Rotated {
            return crowd.choose(layout, links, |at, apart| {
                for (apart, other) in apart.as_flattened_mut().iter_mut().zip(rows).skip(at + 1) {
                    *apart = layout.space.separation(rows[at], *other);
                }
            });
        }
        let width = sketch::width(rows[0].code.len());
        let panel = panel.get_or_insert_with(|| Panel::new(width, rows.len()));
        panel.clear();
        panel.extend(rows.iter().map(|row| (&row.code[..width], 0.0, 0.0)));
        fill(scales, rows.len(), rows.iter().map(|row| sketch::cut(*row, width).scale));
        fill(norms, rows.len(), rows.iter().map(|row| sketch::of(*row, width).norm_squared));
        dots.resize(scales.len(), [0; LANES]);
        crowd.choose(layout, links, |at, apart| {
            let skipped = (at + 1) / LANES * LANES * width;
            dots.fill([0; LANES]);
            add_dots(&rows[at].code[..width], &panel.bytes()[skipped..], skipped, dots);
            edges::separate(
                [scales.as_flattened()[at], norms.as_flattened()[at]],
                [scales, norms],
                dots,
                apart,
            );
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
    Crowd::default().choose(node.layout, links, |at, apart| {
        let apart = &mut apart.as_flattened_mut()[at + 1..];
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
