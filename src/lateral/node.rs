//! The node that stands in for the scan of the targets, and returns the current outer row's neighbours.

use super::answers::{Answers, Request, Table};
use super::batch::Batch;
use super::explain;
use super::form::uses_any;
use super::spec::{Expressions, Spec};
use crate::custom_scan::{Callbacks, Hit, Methods, Node, begin_child, prepare_table_scan, unpack};
use crate::index::{Distance, IndexRelation};
use crate::join::table::{Rows, table_rows};
use crate::nodes::{items, list_of, new_node};
use crate::planner::order::radius_of;
use crate::settings::TARGET_RECALL;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomScanState, ExprState, List, TupleTableSlot};
use std::ptr::null_mut;
use vector_ann_search::join::Estimate;

/// More rows than any table has, with room to multiply.
const ALL_ROWS: i64 = 1 << 40;

pub(super) static METHODS: Methods =
    Methods::new(c"kNN Join", Callbacks { plan, begin, next, rescan, end, explain: Some(explain::explain) });

pub(super) struct State {
    pub table: Table,
    /// The rows needed and the threshold. Either may be null.
    rows: *mut ExprState,
    bound: *mut ExprState,
    answers: Option<Answers>,
    /// What is left of the current outer row's answer.
    hits: Option<std::vec::IntoIter<Hit>>,
}

#[pg_guard]
unsafe extern "C-unwind" fn plan(
    _root: *mut pg_sys::PlannerInfo,
    rel: *mut pg_sys::RelOptInfo,
    path: *mut pg_sys::CustomPath,
    columns: *mut List,
    conditions: *mut List,
    children: *mut List,
) -> *mut pg_sys::Plan {
    // SAFETY: `Tables::table_path` made the path. The conditions come in the order that row security needs.
    unsafe {
        let (node, mut private) = (new_node::<pg_sys::CustomScan>(), items((*path).custom_private));
        let [spec, expressions, parameters] = [(); 3].map(|()| private.next().unwrap_or(null_mut()));
        let parameters: Vec<i32> = unpack(parameters);
        let (own, shared): (Vec<_>, Vec<_>) = items(pg_sys::extract_actual_clauses(conditions, false))
            .partition(|condition| uses_any(*condition, &parameters));
        (node.scan.scanrelid, node.scan.plan.targetlist) = ((*rel).relid, columns);
        (node.scan.plan.qual, node.custom_private) = (list_of(shared), spec);
        node.custom_exprs =
            Expressions { conditions: list_of(own), ..Expressions::from_list(expressions) }.to_list();
        node.custom_plans = crate::planner::bitmap_plans(children);
        (node.flags, node.methods) = ((*path).flags, METHODS.of_plan());
        (&raw mut *node).cast()
    }
}

unsafe fn begin(node: *mut CustomScanState, _executor: *mut pg_sys::EState, flags: i32) {
    // SAFETY: the executor has opened the table, which is standard, and `plan` made the plan.
    unsafe {
        let scan = &mut (*node).ss;
        let plan = &*scan.ps.plan.cast::<pg_sys::CustomScan>();
        let spec: Spec = unpack(plan.custom_private);
        let expressions = Expressions::from_list(plan.custom_exprs);
        prepare_table_scan(scan, expressions.call);
        let Distance { kind, metric, .. } = Distance::of_function(spec.function).expect("it is a distance");
        let index = spec.index.map(|index| pg_sys::index_open(index, pg_sys::AccessShareLock as i32));
        let estimate = Estimate {
            rows: (spec.passing_rows * spec.group_share).max(1.0),
            table_rows: table_rows(scan.ss_currentRelation),
            is_toasted: crate::planner::is_toasted(kind, expressions.column),
            can_test: true,
            is_whole_table: plan.scan.plan.qual.is_null() && expressions.hashes.is_null(),
            ..Estimate::default()
        };
        let table = Table {
            spec,
            metric,
            rows: Rows::new(scan, expressions.column, kind.into()),
            index: index.and_then(|index| IndexRelation::new(index)),
            bitmap: begin_child(node, flags),
            hashes: items(expressions.hashes).map(|hash| pg_sys::ExecInitExpr(hash, &mut scan.ps)).collect(),
            conditions: pg_sys::ExecInitQual(expressions.conditions, &mut scan.ps),
            estimate,
            report: Default::default(),
            batches: 0,
            asked_again: 0,
        };
        let [rows, bound] =
            [expressions.rows, expressions.bound].map(|each| pg_sys::ExecInitExpr(each.cast(), &mut scan.ps));
        Node::begin(node, State { table, rows, bound, answers: None, hits: None });
    }
}

impl State {
    /// A radius has no rank to miss a row by, and without an index nobody has asked for an estimate.
    pub fn recall(&self) -> f32 {
        let is_exact = self.rows.is_null() || self.table.index.is_none();
        if is_exact { 1.0 } else { TARGET_RECALL.get() as f32 }
    }

    fn request(&self) -> Request {
        let value = |expression: *mut ExprState| {
            (!expression.is_null()).then(|| self.table.rows.row.with(expression, |value| value))
        };
        let threshold = self.table.spec.threshold;
        let radius = |bound: pg_sys::Datum| radius_of(f64::from_bits(bound.value() as u64), threshold);
        Request {
            rows: value(self.rows)
                .map(|rows| rows.map_or(ALL_ROWS, |rows| rows.value() as i64).clamp(1, ALL_ROWS) as usize),
            radius: value(self.bound).map(|bound| bound.map_or(f64::NEG_INFINITY, radius)),
            recall: self.recall(),
        }
    }

    /// # Safety
    /// The node has begun, under a nested loop whose outer row came from the batch's node.
    unsafe fn answer(&mut self, executor: &pg_sys::EState) -> Vec<Hit> {
        // SAFETY: the caller's promise.
        let batch = unsafe {
            &*(*executor.es_param_exec_vals.add(self.table.spec.batch as usize)).value.cast_mut_ptr::<Batch>()
        };
        self.answers.take_if(|answers| !answers.covers(batch));
        let request = self.answers.is_none().then(|| self.request());
        if let Some(request) = request {
            // SAFETY: the snapshot is the join's.
            self.table.index.inspect(|index| unsafe { index.note_scan(executor.es_snapshot) });
            self.answers = Some(self.table.join(batch, request));
        }
        self.answers.as_mut().map(|answers| self.table.answer(batch, answers)).unwrap_or_default()
    }
}

unsafe fn next(node: *mut CustomScanState) -> *mut TupleTableSlot {
    // SAFETY: the node has begun, and only `path::offer`'s nested loops have it.
    unsafe {
        let (state, scan) = (Node::<State>::state(node), &mut (*node).ss);
        if state.hits.is_none() {
            state.hits = Some(state.answer(&*scan.ps.state).into_iter());
        }
        let rows = &state.table.rows;
        let Some(hit) = state.hits.iter_mut().flatten().find(|hit| rows.heap.fetch(hit.tid)) else {
            return null_mut();
        };
        if scan.ps.ps_ProjInfo.is_null() {
            return scan.ss_ScanTupleSlot;
        }
        rows.row.reset();
        hit.hand_over(&mut *scan.ps.ps_ExprContext);
        pg_sys::ExecProject(scan.ps.ps_ProjInfo)
    }
}

/// What has been found stays: whatever else may change starts a new batch.
unsafe fn rescan(node: *mut CustomScanState) {
    // SAFETY: the node has begun.
    unsafe { Node::<State>::state(node).hits = None };
}

unsafe fn end(node: *mut CustomScanState) {
    // SAFETY: the node has begun, and is not used again.
    unsafe {
        let table = &mut Node::<State>::state(node).table;
        table.rows.close();
        pg_sys::ExecEndNode(table.bitmap);
        table.index.inspect(|index| pg_sys::index_close(index.relation, pg_sys::NoLock as i32));
    }
}
