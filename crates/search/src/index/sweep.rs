//! The exact search: every row that has a code, in the order of true lower bounds.

use super::{Index, Retries};
use crate::query::{Query, Scored};
use crate::{Result, Tid};

/// Each pass over the index keeps this many times as many rows as the one before.
const GROWTH: usize = 16;
/// With the rows that wait to be cut off, that is 64 MB, and a sort that is too brief to hold up a cancel.
const MOST_KEPT: usize = 2_000_000;

pub struct Sweep {
    /// The nearest last. Few are usually taken, so only those from `sorted_from` on are in order.
    ready: Vec<Scored<Tid>>,
    sorted_from: usize,
    next_sorted: usize,
    /// The last row of the previous pass. Codes never change, so the next pass can go on from it.
    reached: Option<Scored<Tid>>,
    keep: usize,
    finished: bool,
    pub rows_read: usize,
}

impl Sweep {
    /// For a reader that expects to take about `rows` rows.
    pub fn new(rows: usize) -> Sweep {
        Sweep {
            ready: Vec::new(),
            sorted_from: 0,
            next_sorted: rows.saturating_mul(2).max(8),
            reached: None,
            keep: rows.saturating_mul(4).clamp(4096, MOST_KEPT),
            finished: false,
            rows_read: 0,
        }
    }

    /// The next row and the least that it can score, unless that is over `limit`. Without a query, every
    /// row may score anything, and so it may in a compact index. Rows then come in the table's order.
    pub fn next(&mut self, index: &Index, query: Option<&Query>, limit: f32) -> Result<Option<(Tid, f32)>> {
        if self.ready.is_empty() && !self.finished {
            Retries::default().run(index.store(), || self.pass(index, query))?;
        }
        if self.ready.len() == self.sorted_from && self.sorted_from > 0 {
            self.sorted_from = self.sorted_from.saturating_sub(self.next_sorted);
            self.next_sorted = self.next_sorted.saturating_mul(GROWTH);
            self.ready.select_nth_unstable_by(self.sorted_from, |a, b| b.cmp(a));
            self.ready[self.sorted_from..].sort_unstable_by(|a, b| b.cmp(a));
        }
        Ok(self.ready.pop_if(|next| next.score() <= limit).map(|next| (next.1, next.score())))
    }

    fn pass(&mut self, index: &Index, query: Option<&Query>) -> Result<()> {
        let (mut kept, mut cutoff) = (Vec::new(), None);
        let mut keep = |rows: &[Scored<Tid>]| {
            self.rows_read += rows.len();
            kept.try_reserve(rows.len().max(512))?;
            match (self.reached, cutoff) {
                (None, None) => kept.extend_from_slice(rows),
                (reached, cutoff) => kept.extend(
                    rows.iter()
                        .filter(|row| Some(**row) > reached && cutoff.is_none_or(|cutoff| **row < cutoff)),
                ),
            }
            if kept.len() / 2 > self.keep {
                cutoff = Some(*kept.select_nth_unstable(self.keep).1);
                kept.truncate(self.keep);
            }
            Ok(())
        };
        match index.codec().zip(query).filter(|_| !index.is_compact()) {
            Some((codec, query)) => index.method().for_each_bound(index.store(), codec, query, &mut keep)?,
            None => index.for_each_row(&mut |row| keep(&[Scored::new(f32::MIN, row.tid)]))?,
        }
        (self.reached, self.sorted_from) = (cutoff.and_then(|_| kept.iter().max().copied()), kept.len());
        (self.ready, self.finished, self.keep) = (kept, cutoff.is_none(), MOST_KEPT.min(self.keep * GROWTH));
        Ok(())
    }
}
