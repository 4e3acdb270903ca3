//! A learned rotation: optimized product quantization, in its parametric form (Ge, He, Ke and Sun, 2013).
//!
//! The axes are the residuals' principal components, in *tiers* of one axis for each part of a code. So every
//! part gets one strong coordinate and weaker ones, and spends its bits on the strong. Each tier is turned at
//! random within itself, which makes the parts alike again. The weakest tiers may be left out.
//!
//! Axes are int8 rows. Estimates are right for whatever is stored, so they need be only roughly orthogonal.

use crate::codec::normalize;
use crate::error::filled;
use crate::job::Job;
use crate::rows::{Row, Rows};
use crate::spool::ranges;
use crate::store::{Extent, Store};
use crate::{Result, Tid};
use vector_ann_kernels::panel::{self, Panel, Probe};
use vector_ann_kernels::{LANES, int8};
use zerocopy::IntoBytes;

/// As many rows as make good use of one pass over the axes.
pub const BATCH: usize = 48;
/// Rounds of subspace iteration. Only the tiers have to part, and not the axes within one.
const ROUNDS: usize = 6;
const MIXING_ROUNDS: usize = 12;

/// Each row's inner products with the axes, which are a panel without biases.
pub fn turn<'a>(axes: &Panel, rows: impl IntoIterator<Item = Row<'a>>) -> Vec<Vec<f32>> {
    let mut probes: Vec<_> = rows.into_iter().map(|row| Probe::new(row.code, -row.scale, f32::NAN)).collect();
    let groups = axes.len().div_ceil(LANES);
    let mut products = vec![[0.0; LANES]; groups * probes.len()];
    axes.score_all(&mut probes, &mut products);
    products.chunks(groups).map(|products| products.as_flattened()[..axes.len()].to_vec()).collect()
}

/// Finds `count` axes, in tiers of `parts`, for `directions`. Their number is a multiple of [`LANES`].
pub fn learn(directions: Rows, count: usize, parts: usize, job: &Job) -> Result<Rows> {
    let (width, len) = (directions.width(), directions.len());
    let (by_row, mut by_column) = (directions.panel_for(true), Panel::new(len, width));
    let (mut columns, mut code) = (filled(0.0, LANES * len)?, vec![0; len]);
    for first in (0..width).step_by(LANES) {
        job.host.poll();
        for (at, row) in directions.iter().enumerate() {
            (0..LANES).for_each(|lane| columns[lane * len + at] = row.scale * row.code[first + lane] as f32);
        }
        for column in columns.chunks(len) {
            let scale = int8::quantize(column, &mut code);
            by_column.push(&code, scale, 0.0);
        }
    }
    drop(directions);

    let (mut rng, mut axes) = (fastrand::Rng::with_seed(0), Rows::new(width));
    for _ in 0..count {
        axes.push(Tid::DEAD, &(0..width).map(|_| rng.f32() - 0.5).collect::<Vec<_>>())?;
    }
    for _ in 0..ROUNDS {
        let times_covariance = |some: std::ops::Range<usize>| {
            let (mut weights, mut images) = (Rows::new(len), Rows::new(width));
            turn(&by_row, some.map(|at| axes.get(at)))
                .iter()
                .try_for_each(|each| weights.push(Tid::DEAD, each))?;
            turn(&by_column, weights.iter()).iter().try_for_each(|each| images.push(Tid::DEAD, each))?;
            Ok(images)
        };
        let images = job.map(ranges(count, BATCH / 2), times_covariance)?;
        axes = orthonormal(width, images.iter().flat_map(Rows::iter).map(Row::decode), job)?;
    }
    let mut mixed = Rows::new(width);
    for tier in ranges(count, parts) {
        job.host.poll();
        let mut tier: Vec<Vec<f32>> = tier.map(|at| axes.get(at).decode()).collect();
        (0..MIXING_ROUNDS).for_each(|_| mix(&mut tier, &mut rng));
        tier.iter().try_for_each(|axis| mixed.push(Tid::DEAD, axis))?;
    }
    Ok(mixed)
}

/// Gram-Schmidt.
fn orthonormal(width: usize, vectors: impl Iterator<Item = Vec<f32>>, job: &Job) -> Result<Rows> {
    let mut axes = Rows::new(width);
    for mut vector in vectors {
        job.host.poll();
        normalize(&mut vector);
        // Where most of a vector cancels, rounding has put back a part of what was taken out.
        for _ in 0..3 {
            for axis in axes.iter() {
                let along = axis.scale * int8::dot(&vector, axis.code);
                int8::add_scaled(&mut vector, axis.code, -along * axis.scale);
            }
            if normalize(&mut vector) > 0.5 {
                break;
            }
        }
        axes.push(Tid::DEAD, &vector)?;
    }
    Ok(axes)
}

/// Turns random pairs of axes by 45 degrees.
fn mix(tier: &mut [Vec<f32>], rng: &mut fastrand::Rng) {
    rng.shuffle(tier);
    for [first, second] in tier.as_chunks_mut().0 {
        for (a, b) in first.iter_mut().zip(second) {
            (*a, *b) =
                ((*a + *b) * std::f32::consts::FRAC_1_SQRT_2, (*a - *b) * std::f32::consts::FRAC_1_SQRT_2);
        }
    }
}

/// They are stored as a panel of their codes, and then their scales.
pub fn stored_bytes(count: usize, width: usize) -> usize {
    count.next_multiple_of(LANES) * width + 4 * count
}

pub fn write(store: &dyn Store, axes: &Rows) -> Result<Extent> {
    let scales: Vec<f32> = axes.iter().map(|axis| axis.scale).collect();
    Extent::write(store, &[axes.panel().bytes(), scales.as_bytes()].concat())
}

fn read_scales(store: &dyn Store, stored: Extent, count: usize) -> Result<Vec<f32>> {
    let bytes = stored.read(store, stored.len - 4 * count..stored.len)?;
    Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
}

pub fn read(store: &dyn Store, stored: Extent, count: usize, width: usize) -> Result<Panel> {
    let (bytes, mut code) = (stored.read(store, 0..stored.len)?, vec![0; width]);
    let mut axes = Panel::new(width, count);
    for (at, scale) in read_scales(store, stored, count)?.into_iter().enumerate() {
        panel::unpack_row(&bytes, at, &mut code);
        axes.push(&code, scale, 0.0);
    }
    Ok(axes)
}

/// As [`turn`] for one row, with nothing copied out of the pages but the scales.
pub fn turn_stored(store: &dyn Store, stored: Extent, count: usize, row: Row) -> Result<Vec<f32>> {
    let mut dots = vec![[0; LANES]; count.div_ceil(LANES)];
    stored.pieces(store, 0..stored.len - 4 * count, |offset, piece| {
        panel::add_dots(row.code, piece, offset, &mut dots);
        Ok(())
    })?;
    let mut products = read_scales(store, stored, count)?;
    products.iter_mut().zip(dots.as_flattened()).for_each(|(scale, dot)| *scale *= row.scale * *dot as f32);
    Ok(products)
}
