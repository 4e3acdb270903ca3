//! The join's lines in EXPLAIN.

use super::Node;
use super::node::State;
use super::spec::Expressions;
use crate::join::explain::{milliseconds, plan_of, rounded};
use crate::nodes::items;
use pgrx::{pg_guard, pg_sys};
use std::ffi::{CStr, CString};
use std::ptr::null;

#[pg_guard]
pub unsafe extern "C-unwind" fn explain(
    node: *mut pg_sys::CustomScanState,
    ancestors: *mut pg_sys::List,
    out: *mut pg_sys::ExplainState,
) {
    let c_string = |text: &str| CString::new(text).unwrap_or_default();
    // SAFETY: the node is ours and has begun; PostgreSQL copies the texts.
    unsafe {
        let (state, plan) = (Node::<State>::state(node), (*node).ss.ps.plan);
        let line = |label: &CStr, text: &str| {
            pg_sys::ExplainPropertyText(label.as_ptr(), c_string(text).as_ptr(), out)
        };
        let count = |label: &CStr, count: usize| {
            pg_sys::ExplainPropertyInteger(label.as_ptr(), null(), count as i64, out)
        };
        let (table, report) = (&state.table, &state.table.report);
        table.index.inspect(|index| line(c"Index Name", &index.name()));
        let Expressions { call, conditions, .. } =
            Expressions::from_list((*plan.cast::<pg_sys::CustomScan>()).custom_exprs);
        let conditions =
            items::<pg_sys::Node>(conditions).next().map(|_| pg_sys::make_ands_explicit(conditions).cast());
        for (label, expression) in
            [(c"Order By", Some(call).filter(|call| !call.is_null())), (c"Join Filter", conditions)]
        {
            if let Some(expression) = expression {
                let names = pg_sys::set_deparse_context_plan((*out).deparse_cxt, plan, ancestors);
                pg_sys::ExplainPropertyText(
                    label.as_ptr(),
                    pg_sys::deparse_expression(expression, names, true, false),
                    out,
                );
            }
        }
        let recall = state.recall();
        line(c"Effort", &if recall < 1.0 { format!("target recall {recall}") } else { "exact".to_owned() });
        if !(*out).analyze || table.batches == 0 {
            return;
        }
        let hides_rows = table.spec.hides_rows != 0;
        line(c"Strategy", &plan_of(report, hides_rows));
        count(c"Batches", table.batches);
        count(c"Queries", report.queries);
        count(c"Asked Again", table.asked_again);
        report.codes.inspect(|codes| line(c"Codes", codes));
        if let Some(recall) = report.estimated_recall {
            pg_sys::ExplainPropertyFloat(c"Estimated Recall".as_ptr(), null(), rounded(recall), 3, out);
        }
        // The index holds hidden rows too, so the work done in it would tell of them.
        if !hides_rows {
            for (label, factor) in [(c"Alpha", report.alpha), (c"PVF", report.pvf)] {
                factor.inspect(|factor| {
                    pg_sys::ExplainPropertyFloat(label.as_ptr(), null(), rounded(*factor), 1, out)
                });
            }
            count(c"Pairs Compared", report.compared);
            count(c"Pairs Verified", report.verified);
        }
        for (phase, time) in report.phases.iter().filter(|_| (*out).timing) {
            let label = c_string(&format!("Time to {phase}"));
            pg_sys::ExplainPropertyFloat(label.as_ptr(), c"ms".as_ptr(), milliseconds(*time), 3, out);
        }
    }
}
