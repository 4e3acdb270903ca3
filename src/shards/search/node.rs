//! The executor's callbacks for the search of one shard.

use super::{CONDITION, KEY, ROWS_NEEDED, Spec};
use crate::custom_scan::{Callbacks, Lines, Methods, Node, unpack};
use crate::nodes::{downcast, in_context, items, list_of};
use crate::shards::foreign::{self, Question, Round};
use crate::shards::{parts_of, settings};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomScan, CustomScanState, TupleTableSlot};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::ptr::null_mut;

const ROWS_PER_FETCH: i32 = 1000;

pub static METHODS: Methods = Methods::new(
    c"Shard Search",
    Callbacks { plan: super::path::plan, begin, next, rescan, end, explain: Some(explain) },
);

/// Nodes that are asked together have one executor, and tables with one parent.
type Family = (*mut pg_sys::EState, i32);

thread_local! {
    static NODES: RefCell<Vec<(Family, *mut CustomScanState)>> = const { RefCell::new(Vec::new()) };
}

struct State {
    spec: Spec,
    family: Family,
    is_asked: bool,
    rows: *mut pg_sys::Tuplestorestate,
    /// Reads `rows`.
    slot: *mut TupleTableSlot,
}

impl Drop for State {
    fn drop(&mut self) {
        NODES.with_borrow_mut(|nodes| nodes.retain(|(family, _)| *family != self.family));
    }
}

unsafe fn plan_of<'a>(node: *mut CustomScanState) -> &'a CustomScan {
    // SAFETY: the node is ours, and its plan outlasts it.
    unsafe { &*(*node).ss.ps.plan.cast() }
}

unsafe fn entry(plan: &CustomScan, at: usize) -> *mut pg_sys::Node {
    // SAFETY: it is a target list.
    unsafe {
        (*items::<pg_sys::TargetEntry>(plan.custom_scan_tlist).nth(at).expect("the row has that entry"))
            .expr
            .cast()
    }
}

unsafe fn begin(node: *mut CustomScanState, executor: *mut pg_sys::EState, _flags: i32) {
    // SAFETY: the plan is one that our planner made.
    unsafe {
        let (plan, row) = (plan_of(node), (*(*node).ss.ss_ScanTupleSlot).tts_tupleDescriptor);
        let spec: Spec = unpack(plan.custom_private);
        let family = (executor, plan.scan.scanrelid as i32 + spec.to_parent);
        let rows = pg_sys::tuplestore_begin_heap(false, false, pg_sys::work_mem);
        let slot = pg_sys::ExecInitExtraTupleSlot(executor, row, &raw const pg_sys::TTSOpsMinimalTuple);
        Node::begin(node, State { spec, family, is_asked: false, rows, slot });
        if !spec.may_be_skipped {
            NODES.with_borrow_mut(|nodes| nodes.push((family, node)));
        }
    }
}

/// The numbers of the row's entries that the shard must return, and their expressions. The key comes first.
unsafe fn fetched(plan: &CustomScan) -> (Vec<i32>, Vec<*mut pg_sys::Node>) {
    // SAFETY: the plan's output reads entries of its row by their numbers.
    unsafe {
        let read = parts_of::<pg_sys::Var>(plan.scan.plan.targetlist.cast()).into_iter();
        let places: BTreeSet<_> = read.map(|var| (*var).varattno as usize - 1).chain([KEY]).collect();
        places.into_iter().map(|at| (at as i32 + 1, entry(plan, at))).unzip()
    }
}

unsafe fn question(node: *mut CustomScanState) -> Question {
    // SAFETY: the node has begun.
    unsafe {
        let (scan, plan, spec) = (&(*node).ss, plan_of(node), Node::<State>::state(node).spec);
        let (returned, outputs) = fetched(plan);
        let needed = downcast::<pg_sys::Const>(foreign::value_of(scan, entry(plan, ROWS_NEEDED)));
        let order = format!(
            " ORDER BY 1 {} NULLS {} FETCH FIRST {} ROWS {}",
            if spec.descends { "DESC" } else { "ASC" },
            if spec.nulls_first { "FIRST" } else { "LAST" },
            needed.map_or(0, |rows| rows.constvalue.value() as i64).max(0),
            if spec.ties { "WITH TIES" } else { "ONLY" },
        );
        let select = foreign::select(scan, &outputs, entry(plan, CONDITION));
        Question {
            table: (*scan.ss_currentRelation).rd_id,
            user: spec.user.into(),
            sql: [&select[..], b" AND ", &settings::as_text(), order.as_bytes()].concat(),
            parameters: null_mut(),
            row: plan.custom_scan_tlist,
            returned,
            rows_per_fetch: ROWS_PER_FETCH,
        }
    }
}

/// Fetches the node's rows, and those of each sibling that is about to need its own.
unsafe fn ask(node: *mut CustomScanState) {
    // SAFETY: the nodes have begun, and last as long as their executor.
    unsafe {
        let (state, context) = (Node::<State>::state, (*(*node).ss.ps.ps_ExprContext).ecxt_per_tuple_memory);
        let is_sibling = |(family, other): &&(Family, _)| *family == state(node).family && *other != node;
        let siblings: Vec<_> =
            NODES.with_borrow(|nodes| nodes.iter().filter(is_sibling).map(|each| each.1).collect());
        for sibling in siblings.iter().filter(|sibling| !(***sibling).ss.ps.chgParam.is_null()) {
            pg_sys::ExecReScan(sibling.cast());
        }
        let nodes: Vec<_> =
            [node].into_iter().chain(siblings).filter(|each| !state(*each).is_asked).collect();
        let _context = in_context(context);
        let questions: Vec<_> = nodes.iter().map(|each| question(*each)).collect();
        nodes.iter().for_each(|each| pg_sys::tuplestore_clear(state(*each).rows));
        Round::start(questions).finish(|at, row| pg_sys::tuplestore_puttupleslot(state(nodes[at]).rows, row));
        nodes.into_iter().for_each(|each| state(each).is_asked = true);
    }
}

unsafe fn next(node: *mut CustomScanState) -> *mut TupleTableSlot {
    // SAFETY: the node has begun. Both slots have the row's descriptor.
    unsafe {
        if !Node::<State>::state(node).is_asked {
            ask(node);
        }
        let (state, scan) = (Node::<State>::state(node), &(*node).ss);
        pg_sys::MemoryContextReset((*scan.ps.ps_ExprContext).ecxt_per_tuple_memory);
        if !pg_sys::tuplestore_gettupleslot(state.rows, true, false, state.slot) {
            return null_mut();
        }
        let row = pg_sys::ExecCopySlot(scan.ss_ScanTupleSlot, state.slot);
        (*scan.ps.ps_ExprContext).ecxt_scantuple = row;
        if scan.ps.ps_ProjInfo.is_null() { row } else { pg_sys::ExecProject(scan.ps.ps_ProjInfo) }
    }
}

unsafe fn rescan(node: *mut CustomScanState) {
    // SAFETY: the node has begun.
    unsafe {
        let state = Node::<State>::state(node);
        state.is_asked &= (*node).ss.ps.chgParam.is_null();
        pg_sys::tuplestore_rescan(state.rows);
    }
}

unsafe fn end(node: *mut CustomScanState) {
    // SAFETY: the node has begun, and is not used again.
    unsafe { pg_sys::tuplestore_end(Node::<State>::state(node).rows) };
}

#[pg_guard]
unsafe extern "C-unwind" fn explain(
    node: *mut CustomScanState,
    ancestors: *mut pg_sys::List,
    out: *mut pg_sys::ExplainState,
) {
    // SAFETY: the node has begun, on a foreign table.
    unsafe {
        let plan = plan_of(node);
        let table = pg_sys::GetForeignTable((*(*node).ss.ss_currentRelation).rd_id);
        let lines = Lines::new(node, ancestors, out);
        lines.name("Server", CStr::from_ptr((*pg_sys::GetForeignServer((*table).serverid)).servername));
        lines.expression("Order By", entry(plan, KEY));
        if downcast::<pg_sys::Const>(entry(plan, CONDITION)).is_none() {
            lines.expression("Remote Filter", entry(plan, CONDITION));
        }
        // The SQL itself is not shown: its values may come from tables that only a view's owner can read.
        if (*out).verbose {
            lines.expression("Remote Output", list_of(fetched(plan).1).cast());
        }
    }
}
