//! What an index method supplies.

use super::Audit;
use crate::codec::Codec;
use crate::job::Job;
use crate::query::{Caution, Query, Scored};
use crate::rows::Row;
use crate::spool::Spool;
use crate::store::records::Reaper;
use crate::store::{Block, Store};
use crate::{Result, Tid, Value};
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MethodId {
    Ivfpq,
    Hnsw,
    /// Never asked for: it takes the place of the others where rows have no fixed width.
    Postings,
}

impl MethodId {
    pub(super) fn method(self) -> &'static dyn Method {
        match self {
            MethodId::Ivfpq => &crate::ivfpq::Ivfpq,
            MethodId::Hnsw => &crate::hnsw::Hnsw,
            MethodId::Postings => &crate::postings::Postings,
        }
    }
}

/// The `WITH` options of every method. Those left out are chosen from the data.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    pub lists: Option<u32>,
    pub code_bytes: Option<u32>,
    pub rotation: RotationChoice,
    /// `refine = off`: rows have product codes alone, but for a favoured few.
    pub is_compact: bool,
    pub m: Option<u32>,
    pub ef_construction: Option<u32>,
}

/// The rotation that comes before product codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RotationChoice {
    /// Whichever makes searches quicker.
    #[default]
    Auto,
    Fixed,
    Learned,
}

/// Takes a row and its indexed value, which is `None` for NULL.
pub type VisitValue<'a> = &'a mut dyn FnMut(Tid, Option<&Value>) -> Result<()>;

/// The table, for the upkeep of a compact index.
pub trait Originals {
    /// Shows `visit` each row of `tids`, dead or alive. It leaves out only a row whose value is gone for good,
    /// even for a standby, and the index then forgets that row.
    fn read(&self, tids: &[Tid], visit: VisitValue) -> Result<()>;
}

/// How hard an approximate search tries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effort {
    /// Whatever reaches this mean recall, which is less than one.
    Recall(f32),
    /// The method's own setting.
    Manual(u32),
}

/// What a search is still looking for.
#[derive(Clone, Copy)]
pub struct Want {
    /// No row that scores more is of use. Infinite while the answer is not yet full.
    pub limit: f32,
    /// How many of the index's nearest rows the answer reaches into: k, or more under a filter.
    pub rank: usize,
}

/// One search. It may be continued with a larger [`Want`] after it has returned `None`.
pub trait Candidates {
    /// A row that it has not returned before and that may score within the limit, the likeliest first.
    /// Under an infinite limit it returns `None` only after every row that has a code, or on giving up.
    fn next(&mut self, store: &dyn Store, query: &Query, want: Want) -> Result<Option<Tid>>;
    /// The exact distance of the row last returned, if its code tells that.
    fn known_distance(&self) -> Option<f64> {
        None
    }
    /// Whether it has stopped for good, and left the rest to an exact search.
    fn gave_up(&self) -> bool {
        false
    }
    /// What it has done so far, for EXPLAIN.
    fn work(&self) -> Vec<(&'static str, usize)>;
}

#[derive(Default)]
pub struct Facts {
    pub rows: usize,
    pub counts: Vec<(&'static str, usize)>,
    /// Pages by what they hold.
    pub pages: Vec<(&'static str, usize)>,
}

pub type VisitBounds<'a> = &'a mut dyn FnMut(&[Scored<Tid>]) -> Result<()>;

/// A method owns the page `fixed::ROOT` and whatever it allocates. Its rows are records of `codec.stride()`.
pub trait Method {
    /// `rows` may be empty. No one else can see the index yet.
    fn build(
        &self,
        store: &dyn Store,
        codec: &Codec,
        rows: Spool,
        options: &Options,
        job: &Job,
    ) -> Result<()>;
    /// Runs beside other inserts, searches and VACUUM, under `Writers::Shared`.
    fn insert(&self, store: &dyn Store, codec: &Codec, record: &[u8]) -> Result<()>;
    /// Whether [`Method::reorganize`] frees pages, which otherwise only VACUUM does.
    fn inserts_reorganize(&self) -> bool {
        false
    }
    /// Follows each insert, with the writers' lock released.
    fn reorganize(&self, _store: &dyn Store, _codec: &Codec) -> Result<()> {
        Ok(())
    }
    /// Starts a search for `k` rows. `None` asks for an exact one.
    fn search(
        &self,
        store: &dyn Store,
        codec: &Codec,
        query: &Query,
        k: usize,
        effort: Effort,
    ) -> Result<Option<Box<dyn Candidates>>>;
    /// Shows each live row once. `visit` does not call the store. In a compact index, a row's code may be empty.
    fn for_each_row(
        &self,
        store: &dyn Store,
        codec: &Codec,
        visit: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()>;
    /// Shows each live row once, with the least that it can score for certain. It is not for a compact index.
    fn for_each_bound(
        &self,
        store: &dyn Store,
        codec: &Codec,
        query: &Query,
        visit: VisitBounds,
    ) -> Result<()> {
        self.for_each_row(store, codec, &mut |row| {
            visit(&[Scored::new(query.least_score(row, Caution::CERTAIN), row.tid)])
        })
    }
    /// Asks `reaper.is_dead` about every row pointer, removes the dead ones and keeps `reaper.tally`.
    fn delete(&self, store: &dyn Store, codec: &Codec, reaper: &mut Reaper, job: &Job) -> Result<()>;
    /// Ends every VACUUM. It may be cancelled at any point, and should keep what it has done.
    fn maintain(
        &self,
        store: &dyn Store,
        codec: &Codec,
        options: &Options,
        table: &dyn Originals,
        job: &Job,
    ) -> Result<()>;
    /// Reports every page that the method has allocated and still uses.
    fn mark_pages(&self, store: &dyn Store, codec: &Codec, mark: &mut dyn FnMut(Range<Block>)) -> Result<()>;
    fn facts(&self, store: &dyn Store, codec: &Codec) -> Result<Facts>;
    /// Looks for damage, and claims the same pages as `mark_pages`. It only reads, beside any writer.
    fn check(&self, store: &dyn Store, codec: &Codec, audit: &mut Audit) -> Result<()>;
}
