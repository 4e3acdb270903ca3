//! The search's lines in EXPLAIN.

use super::Expressions;
use super::node::State;
use super::search::{Search, Strategy};
use crate::node_state::Node;
use crate::nodes::items;
use pgrx::{pg_guard, pg_sys};
use std::ffi::CString;
use std::ptr::null;
use vector_ann_search::index::Effort;

/// Over all the searches of one node.
#[derive(Default)]
pub struct Totals {
    strategies: Vec<&'static str>,
    work: Vec<(&'static str, usize)>,
}

impl Totals {
    pub fn add(&mut self, search: &Search) {
        let is_exact = search.ranker.as_ref().is_some_and(|ranker| ranker.is_exact());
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
        for (name, count) in search.ranker.iter().flat_map(|ranker| ranker.work()) {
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
    let c_string = |text: &str| CString::new(text).unwrap_or_default();
    // SAFETY: the node is ours and has begun; PostgreSQL copies the texts.
    unsafe {
        let (state, plan) = (Node::<State>::state(node), (*node).ss.ps.plan);
        let line = |label: &str, text: &str| {
            pg_sys::ExplainPropertyText(c_string(label).as_ptr(), c_string(text).as_ptr(), out)
        };
        let expressions = Expressions::from_list((*plan.cast::<pg_sys::CustomScan>()).custom_exprs);
        line("Index Name", &state.relation.name());
        if !expressions.call.is_null() {
            let names = pg_sys::set_deparse_context_plan((*out).deparse_cxt, plan, ancestors);
            let qualified = (*out).verbose || items::<pg_sys::Node>((*out).rtable).len() > 1;
            pg_sys::ExplainPropertyText(
                c"Order By".as_ptr(),
                pg_sys::deparse_expression(expressions.call, names, qualified, false),
                out,
            );
        }
        if !(*out).analyze {
            return;
        }
        state.finish_search();
        line("Strategy", &state.totals.strategies.join("; "));
        let effort = match state.relation.effort() {
            None => "exact".to_owned(),
            Some(Effort::Recall(recall)) => format!("target recall {recall}"),
            Some(Effort::Manual(setting)) => format!("set to {setting}"),
        };
        line("Effort", &effort);
        // Under row security, how far a search went would tell how many hidden rows lie near the query.
        let table = (*(*node).ss.ss_currentRelation).rd_id;
        if pg_sys::check_enable_rls(table, pg_sys::InvalidOid, true)
            != pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
        {
            for (name, count) in
                state.totals.work.iter().chain(&[("Rows Checked", state.rows.measurer.checked)])
            {
                pg_sys::ExplainPropertyInteger(c_string(name).as_ptr(), null(), *count as i64, out);
            }
        }
    }
}
