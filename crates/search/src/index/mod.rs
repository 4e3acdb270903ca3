//! What every index method shares: the first page, the rows that have no code, and the order of results.

mod bag;
mod build;
mod check;
mod method;
mod nearest;
mod rank;
mod retries;
mod sweep;

pub use bag::{Bag, BagRows};
pub use build::Builder;
pub use check::{Audit, Entries, Fault, check_pages};
pub use method::{
    Candidates, Effort, Facts, Method, MethodId, Options, Originals, RotationChoice, VisitBounds, VisitValue,
    Want,
};
pub use nearest::{Found, Nearest};
pub use rank::{Halt, Ranker, Request, Verifier};
pub use retries::Retries;
pub use sweep::Sweep;

use crate::codec::{Codec, Frame, Metric};
use crate::ivfpq::{self, Traffic};
use crate::job::Job;
use crate::rows::Row;
use crate::spool::Spool;
use crate::store::allocator::{self, Usage};
use crate::store::records::{Reaper, Tally};
use crate::store::{self, Block, Extent, Page, Store, Writers, fixed};
use crate::{Error, Result, Tid, Value};
use serde::{Deserialize, Serialize};
use std::rc::Rc;

pub const FORMAT_VERSION: u32 = 1;
pub const MAX_DIMENSIONS: usize = 16_000;

/// The first page. Its `Page::extra[0]` is the format version.
#[derive(Clone, Serialize, Deserialize)]
struct Meta {
    method: MethodId,
    metric: Metric,
    options: Options,
    /// A [`Frame`]. There is none until the index has seen a vector.
    frame: Option<Extent>,
}

impl Meta {
    fn read(store: &dyn Store) -> Result<Meta> {
        let meta = store.read(fixed::META, fixed::tag(fixed::META), |page| match page.extra[0] {
            FORMAT_VERSION => store::decode(fixed::META, page.bytes()),
            other => Err(Error::Version(other)),
        });
        meta.map_err(|error| if matches!(error, Error::Reused(_)) { Error::Foreign } else { error })
    }

    fn write(&self, store: &dyn Store) {
        let mut page = Page::new(fixed::tag(fixed::META), &store::encode(self));
        page.extra[0] = FORMAT_VERSION;
        store.put(fixed::META, &page);
    }
}

pub struct Index {
    store: Rc<dyn Store>,
    meta: Meta,
    codec: Option<Codec>,
}

impl Index {
    pub fn open(store: Rc<dyn Store>) -> Result<Index> {
        let meta = Meta::read(&*store)?;
        let read_codec = |extent: Extent| {
            if extent.len > store::MAX_VALUE_BYTES {
                return Err(Error::Damaged(fixed::META, "its metadata cannot be read"));
            }
            let frame: Frame = store::decode(extent.first, &extent.read(&*store, 0..extent.len)?)?;
            let codec = frame.is_sound().then(|| Codec::new(meta.metric, frame));
            codec.ok_or(Error::Damaged(extent.first, "its number of dimensions is out of range"))
        };
        Ok(Index { codec: meta.frame.map(read_codec).transpose()?, meta, store })
    }

    /// The part of opening that refuses another program's index, or another format.
    pub fn check_format(store: &dyn Store) -> Result<()> {
        Meta::read(store).map(drop)
    }

    pub fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub fn method_id(&self) -> MethodId {
        self.meta.method
    }

    pub fn metric(&self) -> Metric {
        self.meta.metric
    }

    /// Whether most of its rows have no int8 code, so that it cannot bound their distances.
    pub fn is_compact(&self) -> bool {
        self.meta.options.is_compact
    }

    /// `None` while the index has never held a vector.
    pub fn codec(&self) -> Option<&Codec> {
        self.codec.as_ref()
    }

    fn method(&self) -> &'static dyn Method {
        self.meta.method.method()
    }

    /// Lets the method write its first pages. The first page makes them count, so it is written last.
    fn start(&mut self, codec: Codec, rows: Spool, job: &Job) -> Result<()> {
        if codec.is_ragged() {
            self.meta.method = MethodId::Postings;
        }
        self.method().build(self.store(), &codec, rows, &self.meta.options, job)?;
        self.meta.frame = Some(Extent::write(self.store(), &store::encode(&codec.frame))?);
        self.meta.write(self.store());
        self.codec = Some(codec);
        Ok(())
    }

    pub fn insert(&mut self, tid: Tid, vector: Option<&Value>) -> Result<()> {
        let store = self.store.clone();
        if let (None, Some(vector)) = (&self.codec, vector) {
            let _alone = store.writers(Writers::Exclusive);
            *self = Index::open(store.clone())?;
            if self.codec.is_none() {
                let codec = Codec::fit_values(self.metric(), std::slice::from_ref(vector));
                self.start(codec.clone(), Spool::new(&(), codec.stride(), 0), &Job::small())?;
            }
        }
        let inserting = store.writers(Writers::Shared);
        let Some((codec, vector)) = self.codec.as_ref().zip(vector) else {
            return Bag::Null.chain().append(&*store, &tid.to_bytes());
        };
        codec.check(vector)?;
        let mut record = vec![0; codec.stride()];
        if let Err(reason) = codec.encode(tid, vector, &mut record) {
            return Bag::Uncoded(reason).chain().append(&*store, &tid.to_bytes());
        }
        self.method().insert(&*store, codec, &record)?;
        drop(inserting);
        self.method().reorganize(&*store, codec)
    }

    pub fn bag(&self, bag: Bag) -> Result<Vec<Tid>> {
        let (mut rows, mut tids) = (BagRows::new(bag), Vec::new());
        while let Some(tid) = rows.next(self.store())? {
            crate::error::push(&mut tids, tid)?;
        }
        Ok(tids)
    }

    /// Shows `visit` every row that has a code. After [`Error::Reused`] it has seen only some.
    pub fn for_each_row(&self, visit: &mut dyn FnMut(Row) -> Result<()>) -> Result<()> {
        self.codec.iter().try_for_each(|codec| self.method().for_each_row(self.store(), codec, visit))
    }

    /// Removes the rows that `is_dead` names. Only one VACUUM runs at a time.
    pub fn delete(&self, is_dead: &mut dyn FnMut(Tid) -> bool, job: &Job) -> Result<Tally> {
        let mut reaper = Reaper { is_dead, tally: Tally::default() };
        for chain in Bag::ALL.map(Bag::chain) {
            if reaper.reap(self.store(), chain.pages(self.store())?.0, chain.tag, chain.stride)? > 0 {
                chain.compact(self.store())?;
            }
        }
        if let Some(codec) = &self.codec {
            self.method().delete(self.store(), codec, &mut reaper, job)?;
        }
        Ok(reaper.tally)
    }

    /// VACUUM's last step: takes back lost pages and lets the method reorganize itself.
    pub fn maintain(&self, table: &dyn Originals, job: &Job) -> Result<()> {
        // A first insert may have started the index since this was opened, so it is opened again inside.
        let may_free = self.codec.is_none() || self.method().inserts_reorganize();
        let alone = may_free.then(|| self.store().writers(Writers::Exclusive));
        allocator::reclaim(self.store(), |mark| Index::open(self.store.clone())?.mark_pages(mark))?;
        drop(alone);
        self.codec
            .iter()
            .try_for_each(|codec| self.method().maintain(self.store(), codec, &self.meta.options, table, job))
    }

    /// Gives int8 codes to the `share` of a compact index's rows that `traffic` makes likeliest to be read, and
    /// takes them from the others. Returns how many have them. It counts as a VACUUM, of which only one runs.
    pub fn favour(&self, traffic: &Traffic, share: f64, table: &dyn Originals, job: &Job) -> Result<usize> {
        let Some(codec) = self.codec.as_ref().filter(|_| self.is_compact()) else { return Ok(0) };
        ivfpq::favour((self.store(), codec, &self.meta.options), table, (traffic, share), job)
    }

    fn mark_pages(&self, mark: &mut dyn FnMut(std::ops::Range<Block>)) -> Result<()> {
        for chain in Bag::ALL.map(Bag::chain) {
            chain.pages(self.store())?.0.into_iter().for_each(|block| mark(block..block + 1));
        }
        self.meta.frame.iter().for_each(|extent| mark(extent.blocks()));
        self.codec.iter().try_for_each(|codec| self.method().mark_pages(self.store(), codec, mark))
    }

    /// Names and values for users to read. `rows` counts every row, with a code or without.
    pub fn facts(&self) -> Result<Facts> {
        let mut facts = Retries::default().run(self.store(), || match &self.codec {
            Some(codec) => self.method().facts(self.store(), codec),
            None => Ok(Facts::default()),
        })?;
        for (name, bag) in ["null rows", "zero rows", "remote rows"].into_iter().zip(Bag::ALL) {
            let (pages, rows) = bag.chain().pages(self.store())?;
            facts.rows += rows;
            facts.counts.push((name, rows));
            facts.pages.push((name, pages.len()));
        }
        facts.pages.push(("free", Usage::read(self.store())?.free_pages() as usize));
        Ok(facts)
    }
}
