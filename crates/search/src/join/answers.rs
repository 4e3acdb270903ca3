//! Each query's nearest targets so far.

use super::Settings;
use crate::Result;
use crate::index::{Found, Nearest};

/// Every target is offered to a query once at most.
pub struct Answers(pub Vec<Nearest>, f64);

impl Answers {
    pub fn new(settings: &Settings, queries: usize) -> Answers {
        Answers(vec![Nearest::new(settings.k); queries], settings.max_distance)
    }

    pub fn offer(&mut self, query: u32, targets: impl IntoIterator<Item = Found>) -> Result<()> {
        let (nearest, max_distance) = (&mut self.0[query as usize], self.1);
        let near = |target: &Found| max_distance == f64::INFINITY || target.distance <= max_distance;
        targets.into_iter().filter(near).try_for_each(|target| nearest.offer(target).map(drop))
    }
}
