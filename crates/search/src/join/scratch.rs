//! Targets that the join keeps for itself, and the index that it may build on them.

use super::{Key, Table, Visit, VisitRow};
use crate::codec::Metric;
use crate::index::{Builder, Index, MethodId, Options};
use crate::job::Job;
use crate::spool::Spool;
use crate::store::scratch::ScratchStore;
use crate::{Result, Tid};
use std::rc::Rc;
use zerocopy::IntoBytes;

/// Each record is a key and a vector.
pub struct Kept<'a> {
    records: Spool<'a>,
    record: Vec<u8>,
    vector: Vec<f32>,
}

pub struct ScratchIndex<'a> {
    pub index: Index,
    pub kept: Kept<'a>,
}

impl<'a> Kept<'a> {
    pub fn new(job: &'a Job, dimensions: usize) -> Kept<'a> {
        let records = Spool::new(job.host, 8 + 4 * dimensions, job.memory / 4);
        Kept { records, record: Vec::new(), vector: vec![0.0; dimensions] }
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn push(&mut self, key: Key, vector: &[f32]) -> Result<()> {
        self.record.clear();
        self.record.extend(key.0.as_bytes());
        self.record.extend(vector.as_bytes());
        self.records.extend(&self.record)
    }

    fn read_range(&mut self, range: std::ops::Range<usize>, visit: Visit) -> Result<()> {
        for record in self.records.read(range)?.chunks_exact(self.records.stride()) {
            let (key, values) = record.split_first_chunk().expect("a record starts with its key");
            self.vector.as_mut_bytes().copy_from_slice(values);
            visit(Tid(u64::from_ne_bytes(*key)), &self.vector)?;
        }
        Ok(())
    }

    pub fn read(&mut self, visit: Visit) -> Result<()> {
        self.records.ranges(1 << 18).try_for_each(|range| self.read_range(range, visit))
    }

    /// The index points at record `n` with the pointer `n + 1`.
    pub fn index(mut self, metric: Metric, job: &Job) -> Result<ScratchIndex<'a>> {
        let bytes = self.len() * (self.vector.len() * 5 / 4 + 64);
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
            self.records.poll();
            self.read_range(tid.0 as usize - 1..tid.0 as usize, &mut |key, vector| visit(at, key, vector))?;
        }
        Ok(())
    }
}
