//! Reads the queries a batch at a time, and one ahead, so as to know which batch is the last.

use crate::index::OrRaise;
use vector_ann_search::join::{Key, Layout, Queries};

pub struct Batches<R> {
    /// Adds the next query to a set, and returns its key.
    read: R,
    /// The first query of the next batch, once that has been read.
    ahead: (Option<Key>, Queries),
    is_exhausted: bool,
}

impl<R: FnMut(&mut Queries) -> Option<Key>> Batches<R> {
    pub fn new(layout: Layout, read: R) -> Batches<R> {
        Batches { read, ahead: (None, Queries::new(layout)), is_exhausted: false }
    }

    /// Fills `batch` with the next queries, and returns their keys.
    pub fn next(&mut self, batch: &mut Queries, is_full: impl Fn(&Queries) -> bool) -> Option<Vec<Key>> {
        let (key, vector) = &mut self.ahead;
        if key.is_none() && !self.is_exhausted {
            *key = (self.read)(vector);
        }
        self.is_exhausted = true;
        let mut keys = vec![key.take()?];
        batch.clear();
        batch.push(vector.get(0)).or_raise(None);
        while !is_full(batch) {
            let Some(key) = (self.read)(batch) else { return Some(keys) };
            keys.push(key);
        }
        vector.clear();
        *key = (self.read)(vector);
        self.is_exhausted = key.is_none();
        Some(keys)
    }

    pub fn is_exhausted(&self) -> bool {
        self.is_exhausted
    }
}
