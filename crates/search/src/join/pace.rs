//! Keeps a pass over the lists within a deadline, by leaving out the pairs that it can do without.

use super::choices::Choices;
use std::time::Instant;

/// Reading a row takes about as long as comparing it with this many queries.
const READING: f64 = 100.0;

/// Work is counted in pairs.
pub struct Pace {
    /// How many queries take each list only while there is time.
    optional: Vec<u32>,
    deadline: Instant,
    start: Instant,
    /// Each list's work without its optional queries, and with them.
    work: Vec<[f64; 2]>,
    total: f64,
    done: f64,
    needed: f64,
    skipped: f64,
}

impl Pace {
    pub fn new(needed: &Choices, optional: &Choices, sizes: &[u32], deadline: Instant) -> Pace {
        let optional = optional.takers(sizes.len());
        let takers = needed.takers(sizes.len()).into_iter().zip(&optional);
        let work =
            |size: u32, takers: u32| if takers == 0 { 0.0 } else { size as f64 * (takers as f64 + READING) };
        let work: Vec<[f64; 2]> = takers
            .zip(sizes)
            .map(|((needed, more), size)| [work(*size, needed), work(*size, needed + more)])
            .collect();
        let needed = work.iter().map(|work| work[0]).sum();
        let total = work.iter().map(|work| work[1]).sum::<f64>().max(1.0);
        Pace { total, optional, deadline, start: Instant::now(), work, done: 0.0, needed, skipped: 0.0 }
    }

    /// The list's optional queries if, at the pace so far, they leave time for what the later lists need, and
    /// else zero. It is asked about each list in turn.
    pub fn admitted(&mut self, list: usize) -> u32 {
        let ([least, most], now) = (self.work[list], Instant::now());
        self.needed -= least;
        // The first few lists say little about the pace.
        let pace = (now - self.start).as_secs_f64() / self.done.max(self.total / 16.0);
        let fits = pace * (most + self.needed) < self.deadline.saturating_duration_since(now).as_secs_f64();
        self.done += if fits { most } else { least };
        self.skipped += if fits { 0.0 } else { most - least };
        if fits { self.optional[list] } else { 0 }
    }

    /// The share of the optional work that was left out.
    pub fn skipped(&self) -> f32 {
        (self.skipped / self.work.iter().map(|[least, most]| most - least).sum::<f64>().max(1.0)) as f32
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Job;
    use std::time::Duration;

    #[test]
    fn admits_all_before_a_far_deadline_and_none_after_it() {
        let take =
            |list: usize| Choices::of(40, 3, &Job::small(), |some, take| some.for_each(|at| take(at, list)));
        for (hours, admitted, skipped) in [(9, [0, 40, 0], 0.0), (0, [0; 3], 1.0)] {
            let deadline = Instant::now() + Duration::from_secs(3600 * hours);
            let mut pace = Pace::new(&take(0).unwrap(), &take(1).unwrap(), &[5, 6, 7], deadline);
            assert_eq!(([0, 1, 2].map(|list| pace.admitted(list)), pace.skipped()), (admitted, skipped));
        }
    }
}
