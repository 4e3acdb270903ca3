//! An inverted file of product codes, with each row's int8 code for refinement. See `README.md` here.

mod axes;
pub mod blocks;
mod build;
pub mod calibration;
mod check;
mod contest;
pub mod directory;
mod favour;
pub mod list;
mod originals;
pub mod quantizer;
mod remainder;
pub mod route;
mod search;
mod stubs;
mod vacuum;

pub use favour::Traffic;

use crate::codec::Codec;
use crate::index::{Audit, Candidates, Effort, Facts, Method, Options, Originals, VisitBounds};
use crate::job::Job;
use crate::query::{Caution, Query};
use crate::rows::Row;
use crate::spool::Spool;
use crate::store::records::Reaper;
use crate::store::{Block, Extent, Store, fixed};
use crate::{Error, Result, Tid};
use calibration::Calibration;
use directory::Directory;
use originals::Recoder;
use quantizer::Quantizer;
use serde::{Deserialize, Serialize};
use std::ops::Range;

pub const MAX_LISTS: u32 = 32_768;

/// The root page: one version of the index. VACUUM makes a new one by replacing this page.
#[derive(Clone, Serialize, Deserialize)]
pub struct Model {
    pub quantizer: Quantizer,
    directory: Extent,
    pub lists: u32,
    /// The greatest distance from the zero vector to a centroid.
    reach: f32,
    /// How many rows there were when all the lists were last chosen, and how many have been packed since.
    trained_rows: u64,
    added_rows: u64,
    /// How many rows VACUUM has put in new lists since the calibration.
    moved_rows: u64,
    /// Without it, searches are exact.
    pub calibration: Option<Calibration>,
}

impl Model {
    pub fn read(store: &dyn Store, codec: &Codec) -> Result<Model> {
        let model: Model = store.value(fixed::ROOT)?;
        let sound = model.quantizer.suits(codec.width())
            && model.lists > 0
            && model.directory.len == Directory::stored_bytes(model.lists as usize, codec.width());
        if sound { Ok(model) } else { Err(Error::Damaged(fixed::ROOT, "its model does not suit the index")) }
    }
}

/// See [`Index::favour`](crate::index::Index::favour).
pub(crate) fn favour(
    (store, codec, options): (&dyn Store, &Codec, &Options),
    table: &dyn Originals,
    (traffic, share): (&Traffic, f64),
    job: &Job,
) -> Result<usize> {
    vacuum::favour(Recoder { store, codec, table, job }, options, traffic, share)
}

pub struct Ivfpq;

impl Method for Ivfpq {
    fn build(
        &self,
        store: &dyn Store,
        codec: &Codec,
        rows: Spool,
        options: &Options,
        job: &Job,
    ) -> Result<()> {
        build::build(store, codec, rows, options, job)
    }

    fn insert(&self, store: &dyn Store, codec: &Codec, record: &[u8]) -> Result<()> {
        let directory = Directory::read(store, codec)?;
        directory.list(directory.nearest(store, Row::parse(record))?).tail().append(store, record)
    }

    fn search(
        &self,
        store: &dyn Store,
        codec: &Codec,
        query: &Query,
        k: usize,
        effort: Effort,
    ) -> Result<Option<Box<dyn Candidates>>> {
        let directory = Directory::read(store, codec)?;
        if directory.model.calibration.is_none() {
            return Ok(None);
        }
        Ok(Some(Box::new(search::Search::new(store, directory, query, k, effort)?)))
    }

    fn for_each_row(
        &self,
        store: &dyn Store,
        codec: &Codec,
        visit: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        for list in Directory::read(store, codec)?.lists() {
            list.read(store, &mut |records| Row::live(records, codec.stride()).try_for_each(&mut *visit))?;
            let stubs = list.read_stubs(store)?;
            stubs.iter().filter(|stub| stub.tid() != Tid::DEAD).try_for_each(|stub| visit(stub.row()))?;
        }
        Ok(())
    }

    fn for_each_bound(
        &self,
        store: &dyn Store,
        codec: &Codec,
        query: &Query,
        visit: VisitBounds,
    ) -> Result<()> {
        let mut bounds = Vec::new();
        let mut bound = |records: &[u8]| {
            bounds.clear();
            query.bound_each(records, Caution::CERTAIN, &mut bounds)?;
            visit(&bounds)
        };
        Directory::read(store, codec)?.lists().try_for_each(|list| list.read(store, &mut bound).map(drop))
    }

    fn delete(&self, store: &dyn Store, codec: &Codec, reaper: &mut Reaper, _: &Job) -> Result<()> {
        Directory::read(store, codec)?.lists().try_for_each(|list| list.reap(store, reaper))
    }

    fn maintain(
        &self,
        store: &dyn Store,
        codec: &Codec,
        options: &Options,
        table: &dyn Originals,
        job: &Job,
    ) -> Result<()> {
        vacuum::maintain(Recoder { store, codec, table, job }, options)
    }

    fn check(&self, store: &dyn Store, codec: &Codec, audit: &mut Audit) -> Result<()> {
        check::check(store, codec, audit)
    }

    fn mark_pages(&self, store: &dyn Store, codec: &Codec, mark: &mut dyn FnMut(Range<Block>)) -> Result<()> {
        let directory = Directory::read(store, codec)?;
        mark(directory.model.directory.blocks());
        directory.model.quantizer.axes.iter().for_each(|axes| mark(axes.blocks()));
        directory
            .lists()
            .try_for_each(|list| list.blocks(store).map(|runs| runs.into_iter().for_each(&mut *mark)))
    }

    fn facts(&self, store: &dyn Store, codec: &Codec) -> Result<Facts> {
        let directory = Directory::read(store, codec)?;
        let (mut rows, mut unpacked, mut fine, mut pages) = (0, 0, 0, [0; 3]);
        for list in directory.lists() {
            let census = list.census(store)?;
            rows += census.live();
            unpacked += census.unpacked;
            fine += list.fine;
            pages[0] += list.code_blocks().len() + list.stubs().blocks().len();
            pages[1] += list.records().blocks().len() + list.pointers().blocks().len();
            pages[2] += census.tail_pages;
        }
        let model = &directory.model;
        let counts = vec![
            ("lists", directory.len()),
            ("code bytes", model.quantizer.parts() / 2),
            ("learned axes", model.quantizer.axes.map_or(0, |_| model.quantizer.coordinates())),
            ("refined rows", fine),
            ("unpacked rows", unpacked),
            ("rows when trained", model.trained_rows as usize),
        ];
        let mut pages: Vec<_> =
            ["product codes", "refinement codes", "unpacked rows"].into_iter().zip(pages).collect();
        pages.push(("centroids", model.directory.blocks().len()));
        pages.push(("learned axes", model.quantizer.axes.map_or(0, |axes| axes.blocks().len())));
        Ok(Facts { rows, counts, pages })
    }
}
