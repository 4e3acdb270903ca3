//! The executor's callbacks for the search.

use super::rerank::Original;
use super::rows::Rows;
use super::search::{Search, Sources};
use super::{Expressions, Spec, explain};
use crate::custom_scan::{
    Callbacks, Hit, Methods, Node, begin_child, prepare_table_scan, rescan_child, unpack,
};
use crate::index::{IndexRelation, OrRaise};
use crate::nodes::{in_context, items};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomScanState, Datum, ExprState, TupleTableSlot};
use std::cell::OnceCell;
use std::ptr::null_mut;
use vector_ann_search::Value;
use vector_ann_search::index::{Index, Request};

pub static METHODS: Methods = Methods::new(
    c"Vector Search",
    Callbacks {
        plan: crate::planner::plan_search,
        begin,
        next,
        rescan,
        end,
        explain: Some(explain::explain),
    },
);

pub(super) struct State {
    pub spec: Spec,
    pub relation: IndexRelation,
    /// Read again for each search: a function called meanwhile may have given the index its first row.
    index: OnceCell<Index>,
    pub rows: Rows,
    original: Option<Original>,
    bitmap: *mut pg_sys::PlanState,
    /// The query vector, the rows needed and the threshold, and where their values live during a search.
    arguments: [*mut ExprState; 3],
    arguments_context: *mut pg_sys::ExprContext,
    pub search: Option<Search>,
    pub totals: explain::Totals,
}

unsafe fn begin(node: *mut CustomScanState, executor: *mut pg_sys::EState, flags: i32) {
    // SAFETY: the executor has opened the table, and the plan is one that our planner made.
    unsafe {
        let scan = &mut (*node).ss;
        let plan = &*scan.ps.plan.cast::<pg_sys::CustomScan>();
        let spec: Spec = unpack(plan.custom_private);
        let expressions = Expressions::from_list(plan.custom_exprs);
        // A row that is checked again after a concurrent update does not come from the search.
        prepare_table_scan(
            scan,
            if (*executor).es_epq_active.is_null() { expressions.call } else { null_mut() },
        );

        let entry =
            items::<pg_sys::RangeTblEntry>((*executor).es_range_table).nth(plan.scan.scanrelid as usize - 1);
        let lock = entry.map_or(pg_sys::AccessShareLock as i32, |entry| (*entry).rellockmode);
        let relation = IndexRelation::new(pg_sys::index_open(spec.index, lock)).expect("the index is ours");
        let arguments = [expressions.query, expressions.rows, expressions.bound];
        let state = State {
            spec,
            relation,
            index: OnceCell::new(),
            arguments: arguments.map(|argument| pg_sys::ExecInitExpr(argument.cast(), &mut scan.ps)),
            arguments_context: pg_sys::CreateExprContext(executor),
            rows: Rows::new(scan, expressions, &spec),
            original: Original::find(&plan.scan.plan, expressions.column),
            bitmap: begin_child(node, flags),
            search: None,
            totals: explain::Totals::default(),
        };
        Node::begin(node, state);
    }
}

impl State {
    /// Evaluates the search's arguments.
    unsafe fn request(&mut self) -> (Option<Value<'static>>, Request) {
        // SAFETY: the expressions have the types that they are read as, and their context outlasts the search.
        unsafe {
            pg_sys::ReScanExprContext(self.arguments_context);
            let _context = in_context((*self.arguments_context).ecxt_per_tuple_memory);
            let [query, rows, bound] = self.arguments.map(|argument| -> Option<Datum> {
                let mut is_null = argument.is_null();
                let value =
                    (!is_null).then(|| pg_sys::ExecEvalExpr(argument, self.arguments_context, &mut is_null));
                value.filter(|_| !is_null)
            });
            self.rows.measurer.query =
                query.map(|query| pg_sys::pg_detoast_datum(query.cast_mut_ptr()).into());
            let vector = self.rows.measurer.query.map(|query| self.spec.kind.value(query));
            let bound = bound.map_or(f64::NAN, |bound| f64::from_bits(bound.value() as u64));
            let radius = crate::planner::order::radius_of(bound, self.spec.threshold);
            let k = rows.map_or(i64::MAX / 2, |rows| (rows.value() as i64).clamp(1, i64::MAX / 2)) as usize;
            (vector, Request { k, effort: self.relation.effort(), radius, ties: self.spec.ties })
        }
    }

    /// Loads the next row into the scan's slot.
    unsafe fn advance(&mut self, snapshot: pg_sys::Snapshot) -> Option<Hit> {
        // SAFETY: the node has begun.
        let request = self.search.is_none().then(|| unsafe {
            self.relation.note_scan(snapshot);
            self.index.take();
            self.request()
        });
        let mut sources = Sources {
            spec: &self.spec,
            relation: self.relation,
            opened: &self.index,
            rows: &mut self.rows,
            bitmap: self.bitmap,
        };
        if let Some((vector, request)) = request {
            self.search = Some(Search::start(&mut sources, vector, request).or_raise(self.relation));
        }
        let search = self.search.as_mut()?;
        std::iter::from_fn(|| {
            search
                .next(&mut sources)
                .or_raise(self.relation)
                .map(|hit| (hit, sources.rows.heap.fetch_again(hit.tid)))
        })
        .find_map(|(hit, is_loaded)| is_loaded.then_some(hit))
    }

    pub fn finish_search(&mut self) {
        if let Some(search) = self.search.take() {
            self.totals.add(&search);
            search.close();
        }
    }
}

unsafe fn next(node: *mut CustomScanState) -> *mut TupleTableSlot {
    unsafe fn next_row(scan: *mut pg_sys::ScanState) -> *mut TupleTableSlot {
        // SAFETY: the node is ours, and has begun.
        unsafe {
            let context = &mut *(*scan).ps.ps_ExprContext;
            let (state, snapshot) = (Node::<State>::state(scan.cast()), (*(*scan).ps.state).es_snapshot);
            pg_sys::check_for_interrupts!();
            let Some(hit) = state.relation.guard(|| state.advance(snapshot)) else {
                return null_mut();
            };
            hit.hand_over(context);
            context.ecxt_scantuple = (*scan).ss_ScanTupleSlot;
            (*scan).ss_ScanTupleSlot
        }
    }
    #[pg_guard]
    unsafe extern "C-unwind" fn next_for_recheck(scan: *mut pg_sys::ScanState) -> *mut TupleTableSlot {
        // SAFETY: as in `next_row`.
        unsafe { next_row(scan) }
    }
    extern "C-unwind" fn still_fits(_: *mut pg_sys::ScanState, _: *mut TupleTableSlot) -> bool {
        true
    }
    // SAFETY: the node has begun.
    unsafe {
        let scan = &raw mut (*node).ss;
        if !(*(*scan).ps.state).es_epq_active.is_null() {
            return pg_sys::ExecScan(scan, Some(next_for_recheck), Some(still_fits));
        }
        // The search has applied the filter, and a volatile one must not be applied twice.
        let (row, projection) = (next_row(scan), (*scan).ps.ps_ProjInfo);
        if row.is_null() || projection.is_null() {
            return row;
        }
        pg_sys::MemoryContextReset((*(*scan).ps.ps_ExprContext).ecxt_per_tuple_memory);
        let (output, state) = (pg_sys::ExecProject(projection), Node::<State>::state(node));
        if let Some((original, search)) = state.original.zip(state.search.as_ref()) {
            original.fetch(&mut *output, search.request.k, &mut state.rows.measurer.detoaster);
        }
        output
    }
}

unsafe fn rescan(node: *mut CustomScanState) {
    // SAFETY: the node has begun.
    unsafe {
        Node::<State>::state(node).finish_search();
        rescan_child(node);
        pg_sys::ExecScanReScan(&mut (*node).ss);
    }
}

unsafe fn end(node: *mut CustomScanState) {
    // SAFETY: the node has begun, and is not used again.
    unsafe {
        let state = Node::<State>::state(node);
        state.search.take().into_iter().for_each(Search::close);
        state.rows.close();
        pg_sys::ExecEndNode(state.bitmap);
        pg_sys::index_close(state.relation.relation, pg_sys::NoLock as i32);
    }
}
