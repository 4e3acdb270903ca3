//! The centroids and where their lists are, and the order in which a query takes them.
//!
//! It is stored as a panel of the centroids' codes, then their scales, their squared norms and the list
//! entries. A search multiplies the panel where it lies, so a connection keeps nothing between queries.

use super::Model;
use super::list::{List, ListEntry};
use crate::codec::Codec;
use crate::error::filled;
use crate::query::Query;
use crate::rows::{HEAD_BYTES, Row, Rows};
use crate::store::{Extent, Store};
use crate::{Result, Tid};
use vector_ann_kernels::select::{GROUP, Smallest};
use vector_ann_kernels::{LANES, exact, panel};
use zerocopy::IntoBytes;

pub struct Directory {
    pub model: Model,
    width: usize,
    scales: Vec<f32>,
    norms_squared: Vec<f32>,
    entries: Vec<ListEntry>,
}

impl Directory {
    fn panel_bytes(lists: usize, width: usize) -> usize {
        lists.next_multiple_of(LANES) * width
    }

    pub fn stored_bytes(lists: usize, width: usize) -> usize {
        Directory::panel_bytes(lists, width) + lists * (8 + size_of::<ListEntry>())
    }

    /// Writes a directory and makes `model` point at it. No one sees it until `model` is written.
    pub fn write(store: &dyn Store, codec: &Codec, mut model: Model, lists: &Lists) -> Result<Directory> {
        let (scales, norms_squared): (Vec<f32>, Vec<f32>) =
            lists.centroids.iter().map(|centroid| (centroid.scale, centroid.norm_squared)).unzip();
        let panel = lists.centroids.panel();
        let bytes =
            [panel.bytes(), scales.as_bytes(), norms_squared.as_bytes(), lists.entries.as_bytes()].concat();
        model.directory = Extent::write(store, &bytes)?;
        model.lists = lists.entries.len() as u32;
        let origin = codec.origin().unwrap_or_else(|| vec![0.0; codec.width()]);
        let distances = lists.centroids.iter().map(|centroid| exact::l2_squared(&centroid.decode(), &origin));
        model.reach = distances.fold(0.0, f64::max).sqrt() as f32;
        Ok(Directory { model, width: codec.width(), scales, norms_squared, entries: lists.entries.clone() })
    }

    /// The current version.
    pub fn read(store: &dyn Store, codec: &Codec) -> Result<Directory> {
        let (model, width) = (Model::read(store, codec)?, codec.width());
        let lists = model.lists as usize;
        let (mut scales, mut norms_squared) = (filled(0.0f32, lists)?, filled(0.0f32, lists)?);
        let mut entries = filled(ListEntry::default(), lists)?;
        let mut start = Directory::panel_bytes(lists, width);
        for bytes in [scales.as_mut_bytes(), norms_squared.as_mut_bytes(), entries.as_mut_bytes()] {
            model.directory.pieces(store, start..start + bytes.len(), |offset, piece| {
                bytes[offset - start..][..piece.len()].copy_from_slice(piece);
                Ok(())
            })?;
            start += bytes.len();
        }
        Ok(Directory { model, width, scales, norms_squared, entries })
    }

    #[expect(clippy::len_without_is_empty, reason = "there is always a list")]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn list(&self, at: usize) -> List {
        List::new(self.entries[at], &self.model.quantizer, HEAD_BYTES + self.width)
    }

    pub fn lists(&self) -> impl ExactSizeIterator<Item = List> {
        (0..self.len()).map(|at| self.list(at))
    }

    /// How many rows have product codes in each list.
    pub fn sizes(&self) -> impl Fn(usize) -> u32 {
        |list| self.entries[list].packed
    }

    /// The centroids' codes, for whoever routes many queries.
    pub fn panel(&self, store: &dyn Store) -> Result<Vec<u8>> {
        self.model.directory.read(store, 0..Directory::panel_bytes(self.len(), self.width))
    }

    pub fn contents(&self, store: &dyn Store) -> Result<Lists> {
        let (panel, mut code) = (self.panel(store)?, vec![0; self.width]);
        let mut centroids = Rows::new(self.width);
        for (at, scale) in self.scales.iter().enumerate() {
            panel::unpack_row(&panel, at, &mut code);
            let centroid = Row { tid: Tid::DEAD, error: 0.0, scale: *scale, norm_squared: 0.0, code: &code };
            centroids.push(Tid::DEAD, &centroid.decode())?;
        }
        Ok(Lists { centroids, entries: self.entries.clone() })
    }

    fn stored_dots(&self, store: &dyn Store, code: &[i8]) -> Result<Vec<[i32; LANES]>> {
        let mut dots = filled([0; LANES], self.len().div_ceil(LANES))?;
        self.model.directory.pieces(
            store,
            0..Directory::panel_bytes(self.len(), self.width),
            |offset, piece| {
                panel::add_dots(code, piece, offset, &mut dots);
                Ok(())
            },
        )?;
        Ok(dots)
    }

    /// Every centroid's score, padded with NaN to whole groups.
    fn scores(&self, dots: &[[i32; LANES]], row: Row, is_product: bool) -> Vec<f32> {
        let (weight, scale) = (if is_product { 0.0 } else { 1.0 }, 2.0 * row.scale);
        let centroids = self.scales.iter().zip(&self.norms_squared).zip(dots.as_flattened());
        let mut scores = Vec::with_capacity(self.len().next_multiple_of(GROUP));
        // A damaged centroid must not hide its list, and `min` replaces NaN.
        scores.extend(centroids.map(|((own_scale, norm_squared), dot)| {
            (weight * (norm_squared + row.norm_squared) - scale * (own_scale * *dot as f32)).min(f32::MAX)
        }));
        scores.resize(self.len().next_multiple_of(GROUP), f32::NAN);
        scores
    }

    /// The list that `row` belongs in.
    pub fn nearest(&self, store: &dyn Store, row: Row) -> Result<usize> {
        let scores = self.scores(&self.stored_dots(store, row.code)?, row, false);
        Ok(smallest_of(&scores).pop().unwrap_or(0))
    }

    pub fn route(&self, store: &dyn Store, query: &Query) -> Result<Route> {
        Ok(self.route_by(&self.stored_dots(store, query.row().code)?, query))
    }

    /// As [`Directory::route`], given [`Directory::panel`].
    pub fn route_in(&self, panel: &[u8], query: &Query) -> Route {
        let mut dots = vec![[0; LANES]; self.len().div_ceil(LANES)];
        panel::add_dots(query.row().code, panel, 0, &mut dots);
        self.route_by(&dots, query)
    }

    fn route_by(&self, dots: &[[i32; LANES]], query: &Query) -> Route {
        let is_product = query.gauge.is_product();
        let scores = self.scores(dots, query.row(), is_product);
        let shift = if is_product { 2.0 * self.model.reach - query.gauge.score_of_origin() } else { 0.0 };
        Route { order: smallest_of(&scores), scores, shift, nearest: None, rows: 0.0, last: (f32::NAN, 0.0) }
    }
}

fn smallest_of(scores: &[f32]) -> Smallest {
    let mut order = Smallest::with_capacity(scores.len() / GROUP);
    scores.as_chunks().0.iter().for_each(|group| order.push(group, 0.0));
    order
}

/// Lists with their centroids, as a build or VACUUM handles them.
pub struct Lists {
    pub centroids: Rows,
    pub entries: Vec<ListEntry>,
}

impl Lists {
    pub fn new(width: usize) -> Lists {
        Lists { centroids: Rows::new(width), entries: Vec::new() }
    }

    pub fn push(&mut self, centroid: &[u8], entry: ListEntry) -> Result<()> {
        self.entries.push(entry);
        self.centroids.extend(centroid)
    }
}

#[derive(Clone, Copy)]
pub struct Stop {
    pub list: usize,
    /// The centroid's score.
    pub score: f32,
    /// The effort that a search must be allowed in order to read this list.
    pub toll: f32,
}

/// The lists in the order of their centroids' scores.
///
/// A list's toll is the rows before it, times the cube of how much farther it is than the nearest list
/// (in squared distance). So a query deep inside a cluster stops early and one between many goes on. At
/// equal recall that reads about a quarter fewer rows than a fixed number of lists does.
pub struct Route {
    order: Smallest,
    scores: Vec<f32>,
    /// Makes inner-product scores positive, as squared distances are.
    shift: f32,
    nearest: Option<f32>,
    rows: f32,
    /// The score and the toll of the last stop.
    last: (f32, f32),
}

impl Route {
    /// The nearest list's squared distance, once that list has been taken.
    pub fn nearest(&self) -> Option<f32> {
        self.nearest
    }

    /// `sizes` gives the rows that count in a list.
    #[inline]
    pub fn next(&mut self, sizes: impl Fn(usize) -> u32) -> Option<Stop> {
        let list = self.order.pop()?;
        let (score, size) = (self.scores[list], sizes(list));
        let distance = score + self.shift;
        // An overlong list is stored as several with one centroid, and they go together.
        if score != self.last.0 {
            self.last = (
                score,
                self.nearest.map_or(0.0, |nearest| self.rows * (distance / nearest).max(1.0).powi(3)),
            );
        }
        if size > 0 && self.nearest.is_none() {
            // A query that sits on a centroid still has neighbours in the next lists.
            let second = self.order.peek().map_or(0.0, |second| second + self.shift);
            self.nearest = Some(distance.max(second / 2.0).max(f32::MIN_POSITIVE));
        }
        self.rows += size as f32;
        Some(Stop { list, score, toll: self.last.1 })
    }
}
