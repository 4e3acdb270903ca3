//! Chooses the rows of a compact index that past queries make likely to be read, to give them records.
//!
//! A query gives each row a weight that falls off with the row's rank in the order in which its search would read
//! them. That order comes from the product codes alone, so the outcome does not depend on an earlier choice.

use super::directory::Directory;
use super::search::Search;
use crate::codec::Codec;
use crate::error::{filled, push};
use crate::index::Effort;
use crate::job::Job;
use crate::query::Query;
use crate::spool::Spool;
use crate::store::Store;
use crate::{Result, Value};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{DefaultHasher, Hasher};
use zerocopy::IntoBytes;

/// The rank at which the weight has fallen to half: about as many rows as a search for ten reads.
const HALF_RANK: f32 = 32.0;
const LEAST_DEPTH: usize = 256;

/// Past queries. One that came several times is searched for once.
pub struct Traffic<'a> {
    codec: Option<&'a Codec>,
    vectors: Spool<'a>,
    counts: Vec<u32>,
    /// Each vector's number, by its hash.
    numbers: HashMap<u64, usize>,
}

impl<'a> Traffic<'a> {
    /// `codec` is the index's.
    pub fn new(codec: Option<&'a Codec>, job: &'a Job) -> Traffic<'a> {
        let vectors = Spool::new(job.host, 4 * codec.map_or(1, Codec::dimensions), job.memory / 8);
        Traffic { codec, vectors, counts: Vec::new(), numbers: HashMap::new() }
    }

    pub fn add(&mut self, query: &[f32]) -> Result<()> {
        let Some(codec) = self.codec else { return Ok(()) };
        codec.check(&Value::from(query))?;
        let mut hasher = DefaultHasher::new();
        hasher.write(query.as_bytes());
        self.numbers.try_reserve(1)?;
        match self.numbers.entry(hasher.finish()) {
            Entry::Occupied(known) => self.counts[*known.get()] = self.counts[*known.get()].saturating_add(1),
            Entry::Vacant(new) => {
                new.insert(self.counts.len());
                push(&mut self.counts, 1)?;
                self.vectors.extend(query.as_bytes())?;
            }
        }
        Ok(())
    }

    /// For each list, by its tag, the numbers of its rows that are among the `wanted` likeliest, in order.
    pub(super) fn likeliest(
        &self,
        store: &dyn Store,
        codec: &Codec,
        directory: &Directory,
        wanted: usize,
    ) -> Result<HashMap<u32, Vec<usize>>> {
        let mut weights = HashMap::new();
        for list in directory.lists() {
            weights.insert(list.tag(), filled(0.0f32, list.entry.packed as usize)?);
        }
        // Neighbourhoods overlap, so together they must be several times as large as the share.
        let depth = (4 * wanted / self.counts.len().max(1)).max(LEAST_DEPTH).min(wanted);
        let mut vector = vec![0.0; codec.dimensions()];
        for (at, count) in self.counts.iter().enumerate().filter(|_| wanted > 0) {
            vector.as_mut_bytes().copy_from_slice(&self.vectors.read(at..at + 1)?);
            let Ok(query) = Query::new(codec, &vector) else { continue };
            let search = Search::new(store, directory.clone(), &query, 10, Effort::Recall(0.97))?;
            for (rank, (list, row)) in search.by_codes(store, &query, depth)?.enumerate() {
                if let Some(weight) = weights.get_mut(&list.tag()).and_then(|weights| weights.get_mut(row)) {
                    *weight += *count as f32 / (1.0 + (rank as f32 / HALF_RANK).powi(2));
                }
            }
        }

        // Positive floats sort as their bits do, so the least weight that is in can be built bit by bit.
        let above = |bits: u32| weights.values().flatten().filter(|weight| weight.to_bits() > bits).count();
        let mut least = 0;
        for bit in (0..31).rev().map(|bit| 1 << bit) {
            self.vectors.poll();
            least |= if above((least | bit) - 1) >= wanted { bit } else { 0 };
        }
        let mut ties = if least == 0 { 0 } else { wanted - above(least) };
        let mut is_in = |weight: f32| {
            weight.to_bits() > least
                || weight.to_bits() == least && ties.checked_sub(1).map(|left| ties = left).is_some()
        };
        let mut chosen = HashMap::new();
        for tag in directory.lists().map(|list| list.tag()) {
            let mut rows = Vec::new();
            (0..)
                .zip(&weights[&tag])
                .filter(|(_, weight)| is_in(**weight))
                .try_for_each(|(row, _)| push(&mut rows, row))?;
            chosen.insert(tag, rows);
        }
        Ok(chosen)
    }
}
