//! The join's lines in EXPLAIN.

use super::answers::Table;
use super::node::State;
use super::spec::Expressions;
use crate::custom_scan::{Lines, Node};
use crate::join::explain::{milliseconds, plan_of, rounded};
use pgrx::{pg_guard, pg_sys};

#[pg_guard]
pub unsafe extern "C-unwind" fn explain(
    node: *mut pg_sys::CustomScanState,
    ancestors: *mut pg_sys::List,
    out: *mut pg_sys::ExplainState,
) {
    // SAFETY: the node is ours, and has begun.
    unsafe {
        let (state, lines) = (Node::<State>::state(node), Lines::new(node, ancestors, out));
        let plan = (*node).ss.ps.plan.cast::<pg_sys::CustomScan>();
        let Expressions { call, conditions, .. } = Expressions::from_list((*plan).custom_exprs);
        state.table.index.inspect(|index| lines.name("Index Name", &index.name_as_stored()));
        lines.expression("Order By", call);
        if !conditions.is_null() {
            lines.expression("Join Filter", pg_sys::make_ands_explicit(conditions).cast());
        }
        let recall = state.recall();
        lines.text(
            "Effort",
            &if recall < 1.0 { format!("target recall {recall}") } else { "exact".to_owned() },
        );
        if (*out).analyze && state.table.batches > 0 {
            show_work(&state.table, &lines, (*out).timing);
        }
    }
}

fn show_work(table: &Table, lines: &Lines, with_times: bool) {
    let report = &table.report;
    lines.text("Strategy", &plan_of(report, table.spec.hides_rows));
    lines.count("Batches", table.batches);
    lines.count("Queries", report.queries);
    lines.count("Asked Again", table.asked_again);
    report.codes.inspect(|codes| lines.text("Codes", codes));
    report.estimated_recall.inspect(|recall| lines.number("Estimated Recall", rounded(*recall), 3, None));
    // The index holds hidden rows too, so the work done in it would tell of them.
    if !table.spec.hides_rows {
        for (label, factor) in [("Alpha", report.alpha), ("PVF", report.pvf)] {
            factor.inspect(|factor| lines.number(label, rounded(*factor), 1, None));
        }
        lines.count("Pairs Compared", report.compared);
        lines.count("Pairs Verified", report.verified);
    }
    for (phase, time) in report.phases.iter().filter(|_| with_times) {
        lines.number(&format!("Time to {phase}"), milliseconds(*time), 3, Some(c"ms"));
    }
}
