//! A side that is run once and kept, for when a second run could give other rows.

use super::keys::Keys;
use super::running::Running;
use crate::index::OrRaise;
use std::cell::RefCell;
use vector_ann_search::job::Job;
use vector_ann_search::join::{Estimate, Kept, Key, Queries, Source, Table, Visit, VisitRow};
use vector_ann_search::{Result, Tid};

/// `None` if the side has no rows.
pub struct Stored<'a>(RefCell<Option<Kept<'a>>>);

impl<'a> Stored<'a> {
    pub fn new(side: &mut Running, keys: &Keys, job: &'a Job) -> Stored<'a> {
        let (mut kept, mut first) = (None, Queries::default());
        while let Some(key) = side.next_vector(keys) {
            let vector = side.vector();
            if first.is_empty() { first.push(vector) } else { first.check(vector) }.or_raise(None);
            kept.get_or_insert_with(|| Kept::new(job, vector.len())).push(key, vector).or_raise(None);
        }
        Stored(RefCell::new(kept))
    }

    /// Adds a row to `batch`, and returns its key.
    pub fn get(&self, at: usize, batch: &mut Queries) -> Option<Key> {
        let (mut kept, mut found) = (self.0.borrow_mut(), None);
        let mut add = |key, vector: &[f32]| batch.push(vector).map(|()| found = Some(key));
        kept.as_mut().filter(|kept| at < kept.len())?.read_range(at..at + 1, &mut add).or_raise(None);
        found
    }
}

impl Table for &Stored<'_> {
    fn fetch(&mut self, _: &[Tid], _: bool, _: VisitRow) -> Result<()> {
        unreachable!("rows are fetched under an index")
    }
}

impl Source for &Stored<'_> {
    fn estimate(&self) -> Estimate {
        let rows = self.0.borrow().as_ref().map_or(0, Kept::len) as f64;
        Estimate { rows, table_rows: rows, ..Estimate::default() }
    }

    fn read(&mut self, visit: Visit) -> Result<()> {
        self.0.borrow_mut().as_mut().map_or(Ok(()), |kept| kept.read(visit))
    }

    fn select(&mut self, _: &mut dyn FnMut(Tid, Key) -> Result<()>) -> Result<()> {
        unreachable!("rows are selected under an index")
    }
}
