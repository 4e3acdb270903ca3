//! For each of many queries, the rows that may be among its nearest. Threads fill them side by side.

use crate::job::lock;
use crate::query::Scored;
use crate::{Result, Tid};
use std::collections::BinaryHeap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};
use vector_ann_kernels::{prefetch_address, prefetch_span};

#[derive(Clone, Copy)]
pub struct Entry {
    pub tid: Tid,
    /// Where the row was found.
    pub list: u32,
    pub least: f32,
    pub score: f32,
    pub most: f32,
}

impl Entry {
    /// Ranks by the estimate alone. Of rows that tie, the first to come stay.
    pub fn taken_as_exact(self) -> Entry {
        Entry { least: self.score, most: self.score, ..self }
    }
}

#[derive(Default)]
struct Shortlist {
    /// The `depth` smallest of the entries' `most`. A row whose `least` is over them all is out.
    ceilings: BinaryHeap<Scored<()>>,
    entries: Vec<Entry>,
}

pub struct Shortlists {
    depth: usize,
    most_entries: usize,
    lists: Vec<Mutex<Shortlist>>,
    /// Each list's highest ceiling, which can be read without its lock.
    limits: Vec<AtomicU32>,
}

impl Shortlists {
    pub fn bytes_per_query(depth: usize) -> usize {
        64 + (4 * depth + 16) * size_of::<Entry>()
    }

    /// One list for each of `limits`: no row that scores more than its query's limit is of use.
    /// Together they keep to `memory`, or to [`Shortlists::bytes_per_query`] if that is more.
    pub fn new(depth: usize, memory: usize, limits: impl Iterator<Item = f32>) -> Shortlists {
        let limits: Vec<_> = limits.map(|limit| AtomicU32::new(limit.to_bits())).collect();
        let most_entries =
            (memory / limits.len().max(1)).max(Shortlists::bytes_per_query(depth)) / size_of::<Entry>();
        Shortlists { depth, most_entries, lists: limits.iter().map(|_| Mutex::default()).collect(), limits }
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    #[inline]
    pub fn limit(&self, query: usize) -> f32 {
        f32::from_bits(self.limits[query].load(Ordering::Relaxed))
    }

    /// Whether more rows were too close to tell apart than there was room for. The list is then empty.
    pub fn overflowed(&self, query: usize) -> bool {
        self.limit(query) == f32::NEG_INFINITY
    }

    #[inline]
    fn lock(&self, query: usize) -> MutexGuard<'_, Shortlist> {
        lock(&self.lists[query])
    }

    /// Starts loading what [`Shortlists::offer_all`] will touch first.
    #[inline]
    pub fn foresee(&self, query: usize) {
        prefetch_span(std::ptr::from_ref(&self.lists[query]).cast(), size_of::<Mutex<Shortlist>>());
    }

    /// Empties `offers`, in which each query's entries stand together.
    pub fn offer_all(&self, offers: &mut Vec<(usize, Entry)>) -> Result<()> {
        for some in offers.chunk_by(|a, b| a.0 == b.0) {
            let list = self.lock(some[0].0);
            prefetch_address(list.ceilings.as_slice().as_ptr().cast());
            prefetch_span(list.entries.as_ptr_range().end.cast(), size_of::<Entry>() * some.len().min(8));
        }
        offers.drain(..).try_for_each(|(query, entry)| self.offer(query, entry).map(drop))
    }

    /// Returns the query's new limit.
    #[inline]
    pub fn offer(&self, query: usize, entry: Entry) -> Result<f32> {
        let mut limit = self.limit(query);
        if entry.least > limit || entry.least == limit && entry.least == entry.most {
            return Ok(limit);
        }
        let Shortlist { ceilings, entries } = &mut *self.lock(query);
        limit = self.limit(query);
        let ceiling = Scored::new(entry.most, ());
        if ceilings.len() < self.depth {
            ceilings.try_reserve(self.depth.min(64))?;
            ceilings.push(ceiling);
        } else if let Some(mut highest) = ceilings.peek_mut().filter(|highest| ceiling < **highest) {
            *highest = ceiling;
        }
        if let Some(highest) = ceilings.peek().filter(|_| ceilings.len() == self.depth) {
            limit = limit.min(highest.score());
            self.limits[query].store(limit.to_bits(), Ordering::Relaxed);
        }
        if entries.len() == entries.capacity() {
            entries.retain(|entry| entry.least <= limit);
            if 2 * entries.len() > self.most_entries {
                *entries = Vec::new();
                self.limits[query].store(f32::NEG_INFINITY.to_bits(), Ordering::Relaxed);
                return Ok(f32::NEG_INFINITY);
            }
            if 2 * entries.len() >= entries.capacity() {
                entries.try_reserve_exact(entries.len().max(2 * self.depth.min(128) + 8))?;
            }
        }
        entries.push(entry);
        Ok(limit)
    }

    /// Shows `visit` the query's entries that are still in the running.
    pub fn for_each<E>(&self, query: usize, visit: impl FnMut(&Entry) -> Result<(), E>) -> Result<(), E> {
        let (list, limit) = (self.lock(query), self.limit(query));
        list.entries.iter().filter(|entry| entry.least <= limit).try_for_each(visit)
    }

    /// The same entries, the best score first.
    pub fn entries(&self, query: usize) -> Vec<Entry> {
        let mut entries = Vec::new();
        let Ok(()) = self.for_each::<std::convert::Infallible>(query, |entry| {
            entries.push(*entry);
            Ok(())
        });
        entries.sort_unstable_by_key(|entry| Scored::new(entry.score, entry.tid));
        entries
    }
}
