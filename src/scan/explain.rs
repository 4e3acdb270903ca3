//! The search's lines in EXPLAIN.

use super::Expressions;
use super::node::State;
use super::search::{Search, Strategy};
use crate::custom_scan::{Lines, Node};
use pgrx::{pg_guard, pg_sys};
use vector_ann_search::index::Effort;

/// Over all the searches of one node.
#[derive(Default)]
pub struct Totals {
    strategies: Vec<&'static str>,
    work: Vec<(&'static str, usize)>,
}

impl Totals {
    pub fn add(&mut self, search: &Search) {
        let is_exact = search.has_swept();
        let strategy = match search.strategy {
            Strategy::Index if is_exact => "exact, by the index's bounds",
            Strategy::IndexWithBitmap if is_exact => "exact, by the index's bounds and a bitmap",
            Strategy::Index => "index, checking rows as it goes",
            Strategy::IndexWithBitmap => "index, with a bitmap",
            Strategy::ExactByBitmap => "exact, over a bitmap's rows",
            Strategy::ExactByTable => "exact, over the table",
        };
        if !self.strategies.contains(&strategy) {
            self.strategies.push(strategy);
        }
        for (name, count) in search.work() {
            match self.work.iter_mut().find(|total| total.0 == name) {
                Some(total) => total.1 += count,
                None => self.work.push((name, count)),
            }
        }
    }
}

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
        lines.name("Index Name", &state.relation.name_as_stored());
        lines.expression("Order By", Expressions::from_list((*plan).custom_exprs).call);
        if !(*out).analyze {
            return;
        }
        state.finish_search();
        lines.text("Strategy", &state.totals.strategies.join("; "));
        let effort = match state.relation.effort() {
            None => "exact".to_owned(),
            Some(Effort::Recall(recall)) => format!("target recall {recall}"),
            Some(Effort::Manual(setting)) => format!("set to {setting}"),
        };
        lines.text("Effort", &effort);
        // Under row security, how far a search went would tell how many hidden rows lie near the query.
        let table = (*(*node).ss.ss_currentRelation).rd_id;
        if pg_sys::check_enable_rls(table, pg_sys::InvalidOid, true)
            != pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
        {
            for (name, count) in
                state.totals.work.iter().chain(&[("Rows Checked", state.rows.measurer.checked)])
            {
                lines.count(name, *count);
            }
        }
    }
}
