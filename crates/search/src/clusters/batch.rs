//! Compares many rows with many others, and keeps the nearest for each.

use super::sketch;
use crate::rows::{Row, Rows, score_each};
use crate::space::Space;
use vector_ann_kernels::LANES;
use vector_ann_kernels::least::Least;
use vector_ann_kernels::panel::{Panel, Probe};

/// Rows made ready to be compared with many others.
pub enum Batch {
    /// Their sketches.
    Panel(Panel),
    Plain(Space, Rows),
}

impl Batch {
    /// `favour` is taken off a rotated row's scores.
    pub fn new<'a>(
        space: Space,
        stride: usize,
        records: impl ExactSizeIterator<Item = &'a [u8]>,
        favour: impl Fn(Row) -> f32,
    ) -> Batch {
        if space != Space::Rotated {
            return Batch::Plain(space, Rows::from_records(stride, records.collect::<Vec<_>>().concat()));
        }
        let width = sketch::width(stride - crate::rows::HEAD_BYTES);
        let mut panel = Panel::new(width, records.len());
        panel.extend(records.map(Row::parse).map(|row| {
            let sketch = sketch::of(row, width);
            (sketch.code, sketch.scale, sketch.norm_squared - favour(row))
        }));
        Batch::Panel(panel)
    }

    pub fn of(space: Space, rows: &Rows) -> Batch {
        Batch::new(space, rows.stride(), rows.bytes().chunks_exact(rows.stride()), |_| 0.0)
    }

    /// The `count` nearest of the batch's rows to each of `rows`.
    pub fn nearest<'a>(&self, rows: impl Iterator<Item = Row<'a>>, count: usize) -> Least {
        let mut seekers = Seekers::new(rows, count);
        seekers.meet(self, 0, &(0..seekers.rows.len() as u32).collect::<Vec<_>>());
        seekers.nearest
    }
}

/// Rows, and the nearest that each has met. Scores from a [`Batch::Panel`] leave out the seeker's own norm.
pub struct Seekers<'a> {
    pub rows: Vec<Row<'a>>,
    pub nearest: Least,
    probes: Vec<Probe<'a>>,
}

impl<'a> Seekers<'a> {
    pub fn new(rows: impl Iterator<Item = Row<'a>>, count: usize) -> Seekers<'a> {
        let rows: Vec<Row> = rows.collect();
        Seekers { nearest: Least::new(rows.len(), count), rows, probes: Vec::new() }
    }

    pub const fn bytes_per_row(count: usize) -> usize {
        Least::bytes_per_seeker(count) + size_of::<(Row, Probe)>() + 16
    }

    /// Shows the batch's rows, numbered from `first`, to the `chosen` seekers.
    pub fn meet(&mut self, batch: &Batch, first: usize, chosen: &[u32]) {
        let Seekers { rows, nearest, probes } = self;
        match batch {
            Batch::Panel(panel) => {
                let unprobed = rows[probes.len()..].iter();
                probes.extend(
                    unprobed.map(|row| sketch::cut(*row, sketch::width(row.code.len())).probe(f32::NAN)),
                );
                score_each(
                    panel,
                    chosen.iter().map(|at| probes[*at as usize]),
                    &mut Vec::new(),
                    |at, scores| nearest.offer(chosen[at] as usize, first as u32, scores.as_chunks().0),
                );
            }
            Batch::Plain(space, others) => {
                let mut scores = vec![[f32::NAN; LANES]; others.len().div_ceil(LANES)];
                for at in chosen.iter().map(|at| *at as usize) {
                    space.separations(rows[at], others, scores.as_flattened_mut());
                    nearest.offer(at, first as u32, &scores);
                }
            }
        }
    }
}
