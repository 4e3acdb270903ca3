//! Offers rows to each other until the sample has its recall, in the cheapest way.

use super::descent::Descent;
use super::neighbours::Neighbours;
use super::sample::Sample;
use super::sweep::Sweeper;
use crate::Result;
use crate::job::Job;
use crate::join::Report;
use crate::join::cost::pair_nanos;

/// A round of NN-descent finds about two in three of the missing neighbours.
const DESCENT_GAIN: f32 = 3.0;

/// Gives each row `depth` neighbours or more, within `memory`.
pub fn link(
    sweeper: &Sweeper,
    sample: &Sample,
    depth: usize,
    descent: &Descent,
    memory: usize,
    job: &Job,
    report: &mut Report,
) -> Result<Neighbours> {
    let (rows, width) = (&sweeper.lists.rows, sweeper.lists.centres.width());
    // What it takes a row, in nanoseconds, to go from one toll to another, and to find its route for that.
    let each_pair = 0.25 + 1.2 * pair_nanos(width as f64);
    let between =
        |from, to| (sample.rows_within(sweeper, to) - sample.rows_within(sweeper, from)) * each_pair;
    let sweep_nanos = |from, to| between(from, to) + sweeper.sizes.len() as f64 * each_pair;
    let toll_leaving = |times: f32| sample.toll_to_go(depth, times, |_, _, _| false).unwrap_or(0.0);
    let (early, full) = (toll_leaving(DESCENT_GAIN), toll_leaving(1.0));
    let may_descend =
        rows.len() * descent.bytes_per_row() < memory && between(early, full) > 1.3 * descent.nanos_per_row;

    let neighbours = Neighbours::new(rows.len(), if may_descend { descent.depth } else { depth })?;
    let room = memory - rows.len() * Neighbours::bytes_per_row(neighbours.depth);
    report.timed("compare codes", || sweeper.compare_own_lists(&neighbours))?;
    sweeper.compare_near_lists(-1.0, if may_descend { early } else { full }, &neighbours, room, report)?;
    report.used("mutual lists", rows.len());

    let is_found = |row, other, score| neighbours.holds(row, other, score);
    if may_descend && let Some(alone) = sample.toll_to_go(depth, 1.0, is_found) {
        let after =
            |row, other, score| is_found(row, other, score) || Descent::would_pair(&neighbours, row, other);
        let rest = sample.toll_to_go(depth, 1.0, after).map_or(0.0, |toll| sweep_nanos(early, toll));
        if descent.nanos_per_row + rest < sweep_nanos(early, alone) {
            report.timed("descend", || descent.run(&sweeper.run(0..rows.len())?, &neighbours, job))?;
            report.used("NN-descent", rows.len());
        }
        if let Some(toll) = sample.toll_to_go(depth, 1.0, is_found) {
            sweeper.compare_near_lists(early, toll, &neighbours, room, report)?;
        }
    }
    report.estimated_recall = Some(sample.recall(depth, is_found));
    Ok(neighbours)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tid;
    use crate::clusters::lists::Lists;
    use crate::codec::Metric;
    use crate::join::Settings;
    use crate::join::graph::encode;
    use crate::join::scratch::Kept;

    #[test]
    fn descent_reaches_the_recall_through_fewer_lists() {
        let (job, mut rng) = (Job::small(), fastrand::Rng::with_seed(1));
        let mut kept = Kept::new(&job, 12);
        (0..9000).for_each(|key| kept.push(Tid(key), &[(); 12].map(|()| rng.f32())).unwrap());
        let (codec, rows) = encode(&kept, Metric::L2, &job).unwrap().unwrap();
        let lists = Lists::sort(&codec, rows, false, &job).unwrap().0;
        let sweeper = Sweeper::new(&lists, &job);
        let sample = Sample::new(&sweeper, &kept, &Settings::new(Metric::L2, 10, 0.98), &job).unwrap();
        let [free, dear] = [0.0, f64::INFINITY].map(|nanos_per_row| {
            let (mut descent, mut report) = (Descent::new(12, 16), Report::default());
            descent.nanos_per_row = nanos_per_row;
            link(&sweeper, &sample, 12, &descent, job.memory, &job, &mut report).unwrap();
            assert!(report.estimated_recall > Some(0.98));
            report
        });
        assert!(free.strategies.contains(&("NN-descent", 9000)) && dear.strategies.len() == 1);
        assert!(free.compared < dear.compared * 4 / 5);
    }
}
