//! The join of a set with itself, against brute force.

use crate::table::cloud;
use vector_ann_search::codec::Metric;
use vector_ann_search::job::Job;
use vector_ann_search::join::{Estimate, Graph, Queries, Report, Settings, Source, Table, Visit, VisitRow};
use vector_ann_search::{Error, Result, Tid};

struct Rows<'a>(&'a [Vec<f32>]);

impl Table for Rows<'_> {
    fn fetch(&mut self, _: &[Tid], _: bool, _: VisitRow) -> Result<()> {
        unreachable!("a graph uses no index")
    }
}

impl Source for Rows<'_> {
    fn estimate(&self) -> Estimate {
        Estimate { rows: 9000.0, ..Estimate::default() }
    }

    fn read(&mut self, visit: Visit) -> Result<()> {
        (0..).zip(self.0).try_for_each(|(key, row)| visit(Tid(key), row))
    }

    fn select(&mut self, _: &mut dyn FnMut(Tid, Tid) -> Result<()>) -> Result<()> {
        unreachable!("a graph uses no index")
    }
}

/// Checks the number, order and distances of the answers, and returns their recall, unless the graph declines.
fn run(rows: &[Vec<f32>], settings: Settings, memory: usize) -> Result<Option<(f32, Report)>> {
    let helpers = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let (job, mut report) = (Job { host: &(), helpers: Some(&helpers), memory }, Report::default());
    let Some(mut graph) = Graph::find(settings, &mut Rows(rows), &job, &mut report)? else { return Ok(None) };
    let (mut batch, mut answers) = (Queries::default(), Vec::new());
    while let Some((keys, nearest)) = graph.next_batch(&mut batch)? {
        assert!(keys.iter().map(|key| key.0 as usize).eq(answers.len()..answers.len() + batch.len()));
        answers.extend(nearest);
    }
    assert_eq!(answers.len(), rows.len());
    let (k, mut hits, mut wanted) = (settings.k, 0, 0);
    for (own, found) in answers.iter().enumerate().step_by(15) {
        let distance = |other: usize| settings.metric.distance(&rows[other], &rows[own]);
        if distance(own).is_nan() {
            assert!(found.is_empty());
            continue;
        }
        assert!(found.len() >= k && found.is_sorted_by(|a, b| a < b));
        assert!(
            found.iter().all(|row| row.tid.0 != own as u64 && row.distance == distance(row.tid.0 as usize))
        );
        let mut truth: Vec<f64> =
            (0..rows.len()).map(distance).filter(|distance| !distance.is_nan()).collect();
        let farthest = *truth.select_nth_unstable_by(k, f64::total_cmp).1;
        hits += found[..k].iter().filter(|row| row.distance <= farthest).count();
        wanted += k;
    }
    Ok(Some((hits as f32 / wanted as f32, report)))
}

#[test]
fn reaches_the_recall_in_any_memory() {
    let mut rows = cloud(1, 9000, 40);
    rows[45].fill(0.0);
    for (metric, k, asked, memory) in [
        (Metric::L2, 10, 0.95, 64 << 20),
        (Metric::Cosine, 3, 0.8, 64 << 20),
        (Metric::Cosine, 8, 0.99, 1400 << 10),
    ] {
        let (recall, report) = run(&rows, Settings::new(metric, k, asked), memory).unwrap().unwrap();
        assert!(recall > asked - 0.02, "{recall} for {asked}");
        assert!((recall - report.estimated_recall.unwrap()).abs() < 0.04);
        assert!(report.compared < rows.len() * rows.len() / 8);
    }
}

#[test]
fn copies_tie_and_sorted_rows_do_no_harm() {
    let mut rows: Vec<_> = cloud(2, 3000, 24).into_iter().flat_map(|row| vec![row; 3]).collect();
    rows.sort_by(|a, b| a[0].total_cmp(&b[0]));
    let (recall, _) = run(&rows, Settings::new(Metric::L2, 6, 0.95), 64 << 20).unwrap().unwrap();
    assert!(recall > 0.93, "{recall}");
}

#[test]
fn declines_what_codes_or_memory_cannot_hold() {
    let (rows, settings) = (cloud(4, 9000, 16), Settings::new(Metric::L2, 5, 0.95));
    let declines = |rows: &[Vec<f32>], memory| run(rows, settings, memory).unwrap().is_none();
    assert!(declines(&rows, 500 << 10) && declines(&rows[..7000], 64 << 20) && declines(&[], 64 << 20));
    let with = |row: Vec<f32>| [rows.clone(), vec![row]].concat();
    assert!(declines(&with(vec![3e38; 16]), 64 << 20));
    // Two far clumps leave their codes no digits for what tells their rows apart.
    let apart =
        |(at, row): (usize, &Vec<f32>)| row.iter().map(|value| value + 1e4 * (at % 2) as f32).collect();
    assert!(declines(&rows.iter().enumerate().map(apart).collect::<Vec<_>>(), 64 << 20));
    let mixed = run(&with(vec![1.0; 17]), settings, 64 << 20);
    assert_eq!(mixed.err(), Some(Error::Dimensions { expected: 16, found: 17 }));
}
