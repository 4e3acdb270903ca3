//! Leaves each query's own key out of its answer.

use crate::index::OrRaise;
use vector_ann_search::index::Found;
use vector_ann_search::job::Job;
use vector_ann_search::join::{Key, Queries, Settings};

/// Asks for `k` rows in place of `settings.k`, of which the others may be dropped. Those are likely to be
/// found, so the recall must be higher for the rest to get theirs.
pub fn with_spare_rows(settings: Settings, k: usize) -> Settings {
    Settings { k, recall: 1.0 - (1.0 - settings.recall) * settings.k as f32 / k as f32, ..settings }
}

/// How far down the order of its targets each answer goes.
#[derive(Clone, Copy)]
pub enum Depth {
    /// So many rows were asked for. An answer with fewer holds every target.
    Asked(usize),
    /// A graph's answers have what rows it found, and there may be more however few those are.
    Unknown,
}

/// Where an answer is left with fewer rows than are wanted, as when several targets have its key, and there may
/// be more, the query is asked again.
pub fn exclude(
    answers: &mut [Vec<Found>],
    depth: Depth,
    queries: &Queries,
    wanted: Settings,
    job: &Job,
    is_self: impl Fn(usize, Key) -> bool,
    mut ask: impl FnMut(&Queries, Settings) -> Vec<Vec<Found>>,
) {
    let mut asked = match depth {
        Depth::Asked(rows) => rows,
        Depth::Unknown => 0,
    };
    let is_short = |at: usize, answer: &mut Vec<Found>, asked: usize| {
        job.host.poll();
        let was_full = answer.len() >= asked;
        answer.retain(|target| !is_self(at, target.tid));
        answer.truncate(wanted.k);
        answer.shrink_to(wanted.k + 1);
        was_full && answer.len() < wanted.k
    };
    let mut short: Vec<usize> =
        (0..answers.len()).filter(|at| is_short(*at, &mut answers[*at], asked)).collect();
    while !short.is_empty() {
        asked = 4 * asked.max(wanted.k);
        let (settings, mut todo) = (with_spare_rows(wanted, asked), std::mem::take(&mut short).into_iter());
        while todo.len() > 0 {
            let (mut batch, mut members) = (Queries::new(queries.layout()), Vec::new());
            while (batch.is_empty() || !batch.is_full(&settings, job.memory / 2))
                && let Some(at) = todo.next()
            {
                batch.push(queries.get(at as u32)).or_raise(None);
                members.push(at);
            }
            for (at, answer) in members.into_iter().zip(ask(&batch, settings)) {
                answers[at] = answer;
                short.extend(is_short(at, &mut answers[at], asked).then_some(at));
            }
        }
    }
}
