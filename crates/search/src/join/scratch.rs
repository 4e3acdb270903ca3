//! Targets that the join keeps for itself, and the index that it may build on them.

use super::{Key, Queries, Table, Visit, VisitRow};
use crate::codec::Metric;
use crate::error::push;
use crate::index::{Builder, Index, MethodId, Options};
use crate::job::Job;
use crate::spool::{Spool, ranges};
use crate::store::scratch::ScratchStore;
use crate::{Error, Result, Tid};
use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;
use zerocopy::{FromBytes, IntoBytes};

const KEY_BYTES: usize = size_of::<Key>();

/// Each record is a key and a vector.
pub struct Kept<'a> {
    records: Spool<'a>,
}

/// Adjacent records, which any thread may read.
pub struct Piece<'a> {
    numbers: Range<usize>,
    records: Cow<'a, [u8]>,
    stride: usize,
}

impl Piece<'_> {
    pub fn numbers(&self) -> Range<usize> {
        self.numbers.clone()
    }

    #[inline]
    fn record(&self, number: usize) -> &[u8] {
        &self.records[(number - self.numbers.start) * self.stride..][..self.stride]
    }

    #[inline]
    pub fn key(&self, number: usize) -> Key {
        Tid(u64::from_ne_bytes(self.record(number).as_chunks().0[0]))
    }

    #[inline]
    pub fn vector(&self, number: usize) -> &[f32] {
        <[f32]>::ref_from_bytes(&self.record(number)[KEY_BYTES..]).expect("allocators align to a word")
    }
}

pub struct ScratchIndex<'a> {
    pub index: Index,
    pub kept: Kept<'a>,
}

impl<'a> Kept<'a> {
    pub fn new(job: &'a Job, dimensions: usize) -> Kept<'a> {
        Kept { records: Spool::new(job.host, KEY_BYTES + 4 * dimensions, job.memory / 4) }
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn dimensions(&self) -> usize {
        (self.records.stride() - KEY_BYTES) / 4
    }

    pub fn bytes_in_memory(&self) -> usize {
        self.records.bytes_in_memory()
    }

    pub fn push(&mut self, key: Key, vector: &[f32]) -> Result<()> {
        if vector.len() != self.dimensions() {
            return Err(Error::Dimensions { expected: self.dimensions(), found: vector.len() });
        }
        self.records.extend(key.0.as_bytes())?;
        self.records.extend(vector.as_bytes())
    }

    /// All the records, cut into pieces that fit the cache.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        self.records.ranges(1 << 18)
    }

    pub fn piece(&self, numbers: Range<usize>) -> Result<Piece<'_>> {
        self.records.poll();
        Ok(Piece { records: self.records.read(numbers.clone())?, numbers, stride: self.records.stride() })
    }

    fn read_range(&self, numbers: Range<usize>, visit: Visit) -> Result<()> {
        for some in ranges(numbers.len(), (1 << 18) / self.records.stride()) {
            let piece = self.piece(numbers.start + some.start..numbers.start + some.end)?;
            piece.numbers().try_for_each(|number| visit(piece.key(number), piece.vector(number)))?;
        }
        Ok(())
    }

    pub fn read(&self, visit: Visit) -> Result<()> {
        self.read_range(0..self.len(), visit)
    }

    /// Fills `queries` with some of the vectors, and returns their keys.
    pub fn batch(&self, numbers: Range<usize>, queries: &mut Queries) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        queries.clear();
        self.read_range(numbers, &mut |key, vector| {
            push(&mut keys, key).and_then(|()| queries.push(vector))
        })?;
        Ok(keys)
    }

    /// The index points at record `n` with the pointer `n + 1`.
    pub fn index(self, metric: Metric, job: &Job) -> Result<ScratchIndex<'a>> {
        let bytes = self.len() * (self.dimensions() * 5 / 4 + 64);
        let store = ScratchStore::new((bytes > job.memory / 4).then(|| job.host.temp_file()));
        // The queries' half of the memory holds little but their vectors yet.
        let job = Job { memory: job.memory / 3, ..*job };
        let (mut builder, mut row) =
            (Builder::new(Rc::new(store), MethodId::Ivfpq, metric, Options::default(), &job), 0);
        self.read(&mut |_, vector| {
            job.host.poll();
            row += 1;
            builder.add(Tid(row), Some(&vector.into()))
        })?;
        Ok(ScratchIndex { index: builder.finish()?, kept: self })
    }
}

impl Table for Kept<'_> {
    fn fetch(&mut self, tids: &[Tid], _: bool, visit: VisitRow) -> Result<()> {
        for (at, tid) in tids.iter().enumerate() {
            self.read_range(tid.0 as usize - 1..tid.0 as usize, &mut |key, vector| visit(at, key, vector))?;
        }
        Ok(())
    }
}
