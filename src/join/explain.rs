//! What a join did, as `knn_join_explain` and EXPLAIN tell it.

use super::run::Outcome;
use pgrx::IntoDatum;
use pgrx::pg_sys::Datum;
use std::time::Duration;
use vector_ann_search::join::Report;

pub fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

/// Without the digits that widening an `f32` would add.
pub fn rounded(value: f32) -> f64 {
    (value as f64 * 1e4).round() / 1e4
}

/// The strategies. Where rows are hidden, how many queries each one served could tell where they lie.
pub fn plan_of(report: &Report, hides_rows: bool) -> String {
    let describe = |(name, count): &(&str, usize)| {
        if hides_rows || report.strategies.len() == 1 {
            name.to_string()
        } else {
            format!("{name} ({count})")
        }
    };
    report.strategies.iter().map(describe).collect::<Vec<_>>().join("; ")
}

/// The columns of `knn_join_explain`.
pub fn row_of(outcome: &Outcome, result_rows: usize, total: Duration) -> [Option<Datum>; 14] {
    let Outcome { report, indexes, hides_rows } = outcome;
    let text = |text: String| Some(text).filter(|text| !text.is_empty()).into_datum();
    let count = |count: usize| (count as i64).into_datum();
    // The index holds hidden rows too, so the work done in it would tell of them.
    let work = |amount: Option<Datum>| amount.filter(|_| !hides_rows);
    let phase = |(name, time): &(&str, Duration)| format!("\"{name}\": {}", milliseconds(*time));
    // A `bytea` is stored as text is, and names are in the database's encoding.
    let names: Vec<_> = indexes.iter().map(|name| name.as_bytes()).collect();
    [
        text(plan_of(report, *hides_rows)),
        Some(names.join(&b", "[..])).filter(|names| !names.is_empty()).into_datum(),
        count(report.queries),
        count(report.targets).filter(|_| report.targets > 0),
        count(result_rows),
        work(report.alpha.map(rounded).into_datum()),
        work(report.pvf.map(rounded).into_datum()),
        report.codes.into_datum(),
        report.estimated_recall.map(rounded).into_datum(),
        work(count(report.compared)),
        work(count(report.verified)),
        work(count(report.fell_short)),
        milliseconds(total).into_datum(),
        // A `json` value is stored as text is.
        text(format!("{{{}}}", report.phases.iter().map(phase).collect::<Vec<_>>().join(", "))),
    ]
}
