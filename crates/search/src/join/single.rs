//! One index search for each query: for few queries, and for those that the lists could not answer.

use super::settings::LEAST_RECALL;
use super::verify::Side;
use super::{Answers, Key, Layout, Queries, Report, Settings};
use crate::codec::Uncoded;
use crate::index::{Bag, Effort, Found, Halt, Ranker, Request, Verifier};
use crate::{Error, Result, Tid};
use std::time::Instant;

struct Tester<'a, 'b> {
    side: &'a mut Side<'b>,
    settings: &'a Settings,
    layout: Layout,
    query: &'a [f32],
    found: Vec<(Key, f64)>,
    tests_left: usize,
    failure: Option<Error>,
}

impl Verifier for Tester<'_, '_> {
    fn verify(&mut self, tid: Tid) -> Result<Option<Found>, Halt> {
        self.tests_left = self.tests_left.checked_sub(1).ok_or(Halt)?;
        let mut nearest = None;
        if self.side.may_be_target(tid) {
            let measure = |_, key, vector: &[f32]| {
                let distance = self.layout.distance(self.settings.metric, vector, self.query);
                nearest = Some(Found { distance, tid });
                crate::error::push(&mut self.found, (key, distance))
            };
            self.failure = self.side.fetch(&[tid], measure).err();
        }
        if self.failure.is_some() { Err(Halt) } else { Ok(nearest) }
    }
}

/// Gives up once it has tested `tests` candidates, and returns the queries that are left.
pub fn join(
    side: &mut Side,
    queries: &Queries,
    todo: Vec<u32>,
    settings: &Settings,
    tests: usize,
    answers: &mut Answers,
    report: &mut Report,
) -> Result<Vec<u32>> {
    if todo.is_empty() {
        return Ok(todo);
    }
    let (start, index, k) = (Instant::now(), side.index, settings.k);
    let effort = (!settings.is_exact()).then_some(Effort::Recall(settings.recall));
    let mut tester = Tester {
        side,
        settings,
        layout: queries.layout(),
        query: &[],
        found: Vec::new(),
        tests_left: tests,
        failure: None,
    };
    let mut done = 0;
    for query in &todo {
        tester.query = queries.get(*query);
        let is_behind = settings.deadline.is_some_and(|deadline| {
            start.elapsed()
                > deadline.saturating_duration_since(start).mul_f64((done + 1) as f64 / todo.len() as f64)
        });
        let effort = if is_behind { Some(Effort::Recall(LEAST_RECALL)) } else { effort };
        let request = Request { k, effort, radius: settings.max_distance, ties: false };
        let mut outcome = Ranker::new(index, Some(&tester.layout.value(tester.query)), request)?
            .next_batch(index, &mut tester)?
            .map(drop);
        if outcome.is_ok() && tester.found.len() < k && settings.max_distance == f64::INFINITY {
            for tid in index.bag(Bag::Uncoded(Uncoded::Zero))? {
                if outcome.is_ok() && tester.found.len() < k {
                    outcome = tester.verify(tid).map(drop);
                }
            }
        }
        if outcome.is_err() {
            break;
        }
        report.verified += tester.found.len();
        answers.offer(*query, tester.found.drain(..).map(|(key, distance)| Found { distance, tid: key }))?;
        done += 1;
    }
    report.used("one search a query", done);
    report.spent("search", start);
    tester.failure.map_or(Ok(todo[done..].to_vec()), Err)
}
