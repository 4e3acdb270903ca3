//! What a join did, for users and benchmarks to read.

use std::time::{Duration, Instant};

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub queries: usize,
    /// Zero if the join never had to count them, and the planner's estimate if it had no time to.
    pub targets: usize,
    /// Each strategy that was used, and for how many queries.
    pub strategies: Vec<(&'static str, usize)>,
    /// The pairs of a query and a target whose codes were compared.
    pub compared: usize,
    /// The pairs whose exact distance was worked out after a shortlist.
    pub verified: usize,
    /// The queries whose first lists held too few targets.
    pub fell_short: usize,
    /// What a sample of the queries, or else the index's calibration, says that the chosen lists hold.
    pub estimated_recall: Option<f32>,
    /// The mean number of targets compared with a query, and verified for it, over k.
    pub alpha: Option<f32>,
    pub pvf: Option<f32>,
    pub codes: Option<&'static str>,
    pub phases: Vec<(&'static str, Duration)>,
}

fn add<T: std::ops::AddAssign>(totals: &mut Vec<(&'static str, T)>, name: &'static str, amount: T) {
    match totals.iter_mut().find(|total| total.0 == name) {
        Some(total) => total.1 += amount,
        None => totals.push((name, amount)),
    }
}

impl Report {
    pub fn timed<T>(&mut self, phase: &'static str, run: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = run();
        self.spent(phase, start);
        outcome
    }

    pub fn spent(&mut self, phase: &'static str, since: Instant) {
        add(&mut self.phases, phase, since.elapsed());
    }

    /// Notes that time ran out after `compared` of the targets.
    pub(super) fn cut_short(&mut self, compared: usize) {
        self.estimated_recall = Some(compared as f32 / self.targets.max(compared + 1) as f32);
    }

    pub fn used(&mut self, strategy: &'static str, queries: usize) {
        if queries > 0 {
            add(&mut self.strategies, strategy, queries);
        }
    }
}
