//! The centroids and where their lists are.
//!
//! It is stored as a panel of the centroids' codes, then their scales, their squared norms and the list
//! entries. A search multiplies the panel where it lies, so a connection keeps nothing between queries.

use super::Model;
use super::list::{List, ListEntry};
use super::route::{Route, Router};
use crate::codec::Codec;
use crate::error::filled;
use crate::query::Query;
use crate::rows::{HEAD_BYTES, Row, Rows};
use crate::store::{Extent, Store};
use crate::{Result, Tid};
use vector_ann_kernels::select::{GROUP, Smallest};
use vector_ann_kernels::{LANES, exact, panel};
use zerocopy::IntoBytes;

#[derive(Clone)]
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

    pub fn contents(&self, store: &dyn Store) -> Result<Lists> {
        let panel = self.model.directory.read(store, 0..Directory::panel_bytes(self.len(), self.width))?;
        let mut code = vec![0; self.width];
        let mut centroids = Rows::new(self.width);
        for (at, scale) in self.scales.iter().enumerate() {
            panel::unpack_row(&panel, at, &mut code);
            let centroid = Row { tid: Tid::DEAD, error: 0.0, scale: *scale, norm_squared: 0.0, code: &code };
            centroids.push(Tid::DEAD, &centroid.decode())?;
        }
        Ok(Lists { centroids, entries: self.entries.clone() })
    }

    /// Every centroid's score against `row`, less the row's own term, padded with NaN to whole groups.
    fn scores(&self, store: &dyn Store, row: Row, is_product: bool) -> Result<Vec<f32>> {
        let mut dots = filled([0; LANES], self.len().div_ceil(LANES))?;
        self.model.directory.pieces(
            store,
            0..Directory::panel_bytes(self.len(), self.width),
            |offset, piece| {
                panel::add_dots(row.code, piece, offset, &mut dots);
                Ok(())
            },
        )?;
        let (weight, scale) = (if is_product { 0.0 } else { 1.0 }, 2.0 * row.scale);
        let centroids = self.scales.iter().zip(&self.norms_squared).zip(dots.as_flattened());
        let mut scores = Vec::with_capacity(self.len().next_multiple_of(GROUP));
        // A damaged centroid must not hide its list, and `min` replaces NaN.
        scores.extend(centroids.map(|((own_scale, norm_squared), dot)| {
            (weight * norm_squared - scale * (own_scale * *dot as f32)).min(f32::MAX)
        }));
        scores.resize(self.len().next_multiple_of(GROUP), f32::NAN);
        Ok(scores)
    }

    /// The list that `row` belongs in.
    pub fn nearest(&self, store: &dyn Store, row: Row) -> Result<usize> {
        Ok(Smallest::of(self.scores(store, row, false)?.as_chunks().0).pop().unwrap_or(0))
    }

    pub fn route(&self, store: &dyn Store, query: &Query) -> Result<Route<'static>> {
        let scores = self.scores(store, query.row(), query.gauge.is_product())?;
        Ok(Route::new(scores.into(), query, self.model.reach))
    }

    /// For routing many queries.
    pub fn router(&self, store: &dyn Store, is_product: bool) -> Result<Router> {
        Ok(Router::new(&self.contents(store)?.centroids, is_product, self.model.reach))
    }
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
