//! A side that is run once and kept, for when a second run could give other rows.

use super::keys::Keys;
use super::running::Running;
use crate::index::OrRaise;
use vector_ann_search::job::Job;
use vector_ann_search::join::{Estimate, Key, Queries, Source, Table, Visit, VisitRow};
use vector_ann_search::spool::Spool;
use vector_ann_search::{Result, Tid};
use zerocopy::IntoBytes;

/// A row's key and its vector's length, in words of four bytes.
const HEAD_WORDS: usize = 4;

pub struct Stored<'a> {
    /// Each row's head, and then its vector.
    words: Spool<'a>,
    rows: usize,
}

impl<'a> Stored<'a> {
    pub fn new(side: &mut Running, keys: &Keys, job: &'a Job) -> Stored<'a> {
        let (mut words, mut rows) = (Spool::new(job.host, 4, job.memory / 8), 0);
        while let Some(key) = side.next_vector(keys) {
            words.extend([key.0, side.vector().len() as u64].as_bytes()).or_raise(None);
            words.extend(side.vector().as_bytes()).or_raise(None);
            rows += 1;
        }
        Stored { words, rows }
    }

    /// Reads the row at `place`, and moves that on.
    fn row(&self, place: &mut usize, vector: &mut Vec<f32>) -> Result<Key> {
        let (mut head, start) = ([0u64; 2], *place + HEAD_WORDS);
        head.as_mut_bytes().copy_from_slice(&self.words.read(*place..start)?);
        *place = start + head[1] as usize;
        vector.resize(head[1] as usize, 0.0);
        vector.as_mut_bytes().copy_from_slice(&self.words.read(start..*place)?);
        Ok(Tid(head[0]))
    }

    /// Adds the row at `place`, which starts as zero, to `batch`, and returns its key.
    pub fn next(&self, place: &mut usize, batch: &mut Queries) -> Option<Key> {
        let mut vector = Vec::new();
        let key = (*place < self.words.len()).then(|| self.row(place, &mut vector).or_raise(None))?;
        batch.push(&vector).or_raise(None);
        Some(key)
    }
}

impl Table for &Stored<'_> {
    fn fetch(&mut self, _: &[Tid], _: bool, _: VisitRow) -> Result<()> {
        unreachable!("rows are fetched under an index")
    }
}

impl Source for &Stored<'_> {
    fn estimate(&self) -> Estimate {
        let rows = self.rows as f64;
        Estimate { rows, table_rows: rows, ..Estimate::default() }
    }

    fn read(&mut self, visit: Visit) -> Result<()> {
        let (mut place, mut vector) = (0, Vec::new());
        (0..self.rows).try_for_each(|_| {
            self.words.poll();
            visit(self.row(&mut place, &mut vector)?, &vector)
        })
    }

    fn select(&mut self, _: &mut dyn FnMut(Tid, Key) -> Result<()>) -> Result<()> {
        unreachable!("rows are selected under an index")
    }
}
