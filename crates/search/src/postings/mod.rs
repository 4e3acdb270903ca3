//! Posting lists, for sparse vectors that share few of their dimensions. See `README.md` here.

mod check;
mod directory;
mod examples;
mod merge;
mod pack;
mod records;
mod scores;
mod search;
mod segment;

use crate::Result;
use crate::codec::Codec;
use crate::index::{Audit, Candidates, Effort, Facts, Method, Options, Originals};
use crate::job::{Job, Phase};
use crate::query::Query;
use crate::rows::Row;
use crate::spool::Spool;
use crate::store::chain::Chain;
use crate::store::records::Reaper;
use crate::store::{Block, Store};
use directory::{Directory, Tail};
use pack::Packer;
use records::Splitter;
use std::ops::Range;

pub struct Postings;

impl Method for Postings {
    fn build(&self, store: &dyn Store, codec: &Codec, rows: Spool, _: &Options, job: &Job) -> Result<()> {
        let (mut packer, mut splitter) = (Packer::new(store, codec.metric, job), Splitter::default());
        for range in rows.ranges(1 << 16) {
            job.host.poll();
            job.host.progress(Phase::Writing, range.start, rows.len());
            splitter.feed(&rows.read(range)?, 0, |record| packer.add(record))?;
        }
        Directory::new(Tail::create(store)?, packer.finish()?).publish(store, Vec::new())
    }

    fn insert(&self, store: &dyn Store, _: &Codec, record: &[u8]) -> Result<()> {
        Chain { stride: record.len(), ..Tail::current(store)?.chain() }.append(store, record)
    }

    fn inserts_reorganize(&self) -> bool {
        true
    }

    fn reorganize(&self, store: &dyn Store, codec: &Codec) -> Result<()> {
        merge::after_insert(store, codec.metric)
    }

    fn search(
        &self,
        _: &dyn Store,
        codec: &Codec,
        _: &Query,
        _: usize,
        effort: Effort,
    ) -> Result<Option<Box<dyn Candidates>>> {
        Ok(Some(Box::new(search::Search::new(codec.metric, effort))))
    }

    fn for_each_row(
        &self,
        store: &dyn Store,
        _: &Codec,
        visit: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let directory = Directory::read(store)?;
        let mut visit = |record: &[u8]| Row::live(record, record.len()).try_for_each(&mut *visit);
        directory.tail.for_each_record(store, &mut visit)?;
        directory.newest_first().try_for_each(|segment| segment.for_each_record(store, &mut visit))
    }

    fn delete(&self, store: &dyn Store, codec: &Codec, reaper: &mut Reaper, _: &Job) -> Result<()> {
        merge::delete(store, codec.metric, reaper)
    }

    fn maintain(
        &self,
        store: &dyn Store,
        codec: &Codec,
        _: &Options,
        _: &dyn Originals,
        job: &Job,
    ) -> Result<()> {
        merge::in_vacuum(store, codec.metric, job)
    }

    fn mark_pages(&self, store: &dyn Store, _: &Codec, mark: &mut dyn FnMut(Range<Block>)) -> Result<()> {
        Directory::read(store)?.pages(store)?.into_iter().for_each(mark);
        Ok(())
    }

    fn facts(&self, store: &dyn Store, _: &Codec) -> Result<Facts> {
        let (directory, mut waiting) = (Directory::read(store)?, 0);
        directory.tail.for_each_record(store, |_| {
            waiting += 1;
            Ok(())
        })?;
        let (all, segments) = (directory.pages(store)?, &directory.segments);
        let packed: usize = segments.iter().map(|segment| segment.extent.blocks().len()).sum();
        Ok(Facts {
            rows: waiting + segments.iter().map(|segment| segment.live()).sum::<usize>(),
            counts: vec![
                ("segments", segments.len()),
                ("tail rows", waiting),
                ("dead rows", segments.iter().map(|segment| segment.dead as usize).sum()),
            ],
            pages: vec![
                ("segments", packed),
                ("tail and directory", all.iter().map(Range::len).sum::<usize>() - packed),
            ],
        })
    }

    fn check(&self, store: &dyn Store, codec: &Codec, audit: &mut Audit) -> Result<()> {
        check::check(store, codec.metric, audit)
    }
}
