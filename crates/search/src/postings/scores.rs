//! Adds up a query's postings in one segment, the weightiest first.
//!
//! A score is what the query and the row would have with no dimension in common, less a *gain* for each that
//! they share. Gains are rounded up, so once every posting is read no row scores less than it seems to.

use super::segment::{self, Part, Segment, Term, magnitude};
use crate::codec::Metric;
use crate::query::{Query, Scored};
use crate::store::Store;
use crate::{Result, sparse};
use vector_ann_kernels::select::{GROUP, first_within};
use vector_ann_kernels::set_bits;

/// Postings are taken a cache line at a time.
const LINE: usize = 16;
/// How many lists ahead their first bytes are asked for.
const AHEAD: usize = 8;
/// These cover the rounding of sums, and for values of opposite signs that of postings too.
const OVER: f32 = 1.0 + 1e-5;
const UNDER: f32 = 1.0 - 1.0 / 64.0;

/// What is left of a list.
struct Cursor {
    next: usize,
    end: usize,
    /// A gain is `weight` times a posting's magnitude, and no more than `cap`.
    weight: f32,
    cap: f32,
    /// The gain of the last posting read. None to come is larger.
    level: f32,
}

impl Cursor {
    #[inline]
    fn gain(&self, posting: u32) -> f32 {
        let gain = self.weight * magnitude(posting);
        if gain < self.cap { gain } else { self.cap }
    }

    #[inline]
    fn take(&mut self, postings: &[u32], floor: f32, scores: &mut [f32]) {
        for line in postings[..postings.len().min(self.end - self.next)].chunks(LINE) {
            vector_ann_kernels::prefetch_address(line.as_ptr().wrapping_add(8 * LINE).cast());
            for posting in line {
                if let Some(score) = scores.get_mut(*posting as u16 as usize) {
                    *score -= self.gain(*posting);
                }
            }
            (self.next, self.level) = (self.next + line.len(), self.gain(line[line.len() - 1]));
            if self.level.abs() < floor {
                break;
            }
        }
    }
}

pub struct Scores {
    metric: Metric,
    /// The query's keys and values, in the order of the table of terms.
    entries: Vec<(u32, f32)>,
    /// The part of every score that is the same for all rows.
    shared: f32,
    /// The rest of each row's score so far. It is NaN for a row that has been taken, and for padding.
    rows: Vec<f32>,
    cursors: Vec<Cursor>,
    pub postings_read: usize,
}

impl Scores {
    pub fn new(metric: Metric, query: &Query) -> Scores {
        let (indices, values) = sparse::entries(query.row());
        let mut entries: Vec<_> =
            indices.iter().map(|index| segment::key(*index)).zip(values.iter().copied()).collect();
        entries.sort_unstable_by_key(|entry| entry.0);
        let unit_vectors = if metric == Metric::Cosine { 2.0 } else { 0.0 };
        let shared = segment::length(metric, query.row()).unwrap_or(unit_vectors);
        Scores { metric, entries, shared, rows: Vec::new(), cursors: Vec::new(), postings_read: 0 }
    }

    /// Starts on a segment, with no posting read.
    pub fn open(&mut self, store: &dyn Store, segment: &Segment) -> Result<()> {
        let foresee = |(key, _): &(u32, f32)| {
            let start = Term::home(*key, segment.homes) * size_of::<Term>();
            segment.foresee(store, Part::Terms, start..start + 2 * size_of::<Term>());
        };
        self.entries.iter().take(AHEAD).for_each(foresee);
        let rows = segment.rows as usize;
        self.rows.clear();
        self.rows.try_reserve_exact(rows.next_multiple_of(GROUP))?;
        if !segment.part(Part::Lengths).is_empty() {
            segment.copy(store, Part::Lengths, 0..rows, &mut self.rows)?;
        }
        self.rows.resize(rows, 0.0);
        self.rows.resize(rows.next_multiple_of(GROUP), f32::NAN);

        self.cursors.clear();
        for (at, (key, value)) in self.entries.iter().enumerate() {
            self.entries.get(at + AHEAD).map(foresee);
            let Some(term) = segment.term(store, *key)? else { continue };
            let mut next = term.start as usize;
            for (is_negative, (count, top)) in
                [false, true].into_iter().zip(term.counts.into_iter().zip(term.tops))
            {
                let (size, end) = (2.0 * value.abs(), next + count as usize);
                let (weight, cap) = match (self.metric, is_negative == (*value < 0.0)) {
                    (Metric::L1, true) => (2.0 * OVER, size * OVER),
                    (Metric::L1, false) => (0.0, 0.0),
                    (_, true) => (size * OVER, f32::INFINITY),
                    (_, false) => (-size * UNDER, f32::INFINITY),
                };
                let cursor = Cursor { next, end, weight, cap, level: 0.0 };
                if count > 0 && weight != 0.0 {
                    self.cursors.push(Cursor { level: cursor.gain((top as u32) << 16 | 0xffff), ..cursor });
                }
                next = end;
            }
        }
        Ok(())
    }

    /// The largest gain that is left.
    pub fn level(&self) -> f32 {
        self.cursors.iter().map(|cursor| cursor.level.abs()).fold(0.0, f32::max)
    }

    /// The most that the postings left can take off any row's score.
    pub fn remainder(&self) -> f32 {
        self.cursors.iter().map(|cursor| cursor.level.max(0.0)).sum()
    }

    /// The lists that have postings left, and how many those are.
    pub fn left(&self) -> (usize, usize) {
        (self.cursors.len(), self.cursors.iter().map(|cursor| cursor.end - cursor.next).sum())
    }

    /// Reads the postings that gain `floor` or more, and a few beyond.
    pub fn read_to(&mut self, store: &dyn Store, segment: &Segment, floor: f32) -> Result<()> {
        let is_due =
            |cursor: &Cursor| cursor.next < cursor.end && (cursor.level.abs() >= floor || floor == 0.0);
        let due: Vec<usize> = (0..self.cursors.len()).filter(|at| is_due(&self.cursors[*at])).collect();
        let foresee = |cursor: &Cursor| {
            segment.foresee(store, Part::Lists, 4 * cursor.next..4 * cursor.end.min(cursor.next + 8 * LINE))
        };
        due.iter().take(AHEAD).for_each(|at| foresee(&self.cursors[*at]));
        for (turn, at) in due.iter().enumerate() {
            due.get(turn + AHEAD).inspect(|later| foresee(&self.cursors[**later]));
            let cursor = &mut self.cursors[*at];
            let first = cursor.next;
            while is_due(cursor) {
                segment.read(store, Part::Lists, cursor.next, |postings| {
                    cursor.take(postings, floor, &mut self.rows)
                })?;
            }
            self.postings_read += cursor.next - first;
        }
        self.cursors.retain(|cursor| cursor.next < cursor.end);
        Ok(())
    }

    /// The best rows that seem to score within `limit`, no more than `count`, the best first.
    pub fn best(&self, limit: f32, count: usize) -> Vec<Scored<u16>> {
        let (mut best, mut limit, mut group) = (Vec::new(), limit - self.shared, 0);
        let groups = self.rows.as_chunks().0;
        while let Some((skipped, within)) = first_within(&groups[group..], limit) {
            let first = (group + skipped) * GROUP;
            best.extend(set_bits(within).map(|at| Scored::new(self.rows[first + at], (first + at) as u16)));
            if best.len() >= 2 * count {
                limit = best.select_nth_unstable(count - 1).1.score().next_down();
                best.truncate(count);
            }
            group += skipped + 1;
        }
        best.sort_unstable();
        best.iter().take(count).map(|row| Scored::new(row.score() + self.shared, row.1)).collect()
    }

    /// Keeps a row out of [`Scores::best`] from now on.
    pub fn take(&mut self, row: u16) {
        self.rows[row as usize] = f32::NAN;
    }
}
