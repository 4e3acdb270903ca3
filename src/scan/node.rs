//! The executor's callbacks for the search.

use super::rows::{Hit, Rows};
use super::search::{Search, Sources};
use super::{Expressions, NAME, Spec, explain};
use crate::index::{IndexRelation, OrRaise};
use crate::node_state::Node;
use crate::nodes::{in_context, items, list_of, new_node, replaced};
use crate::types::Kind;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomScanState, Datum, ExprState, TupleTableSlot};
use std::ptr::null_mut;
use vector_ann_search::Value;
use vector_ann_search::index::{Index, Request};

struct Methods(pg_sys::CustomScanMethods, pg_sys::CustomExecMethods);
// SAFETY: it never changes, and its pointers are to statics.
unsafe impl Sync for Methods {}

static METHODS: Methods = Methods(
    pg_sys::CustomScanMethods { CustomName: NAME.as_ptr(), CreateCustomScanState: Some(create) },
    pg_sys::CustomExecMethods {
        CustomName: NAME.as_ptr(),
        BeginCustomScan: Some(begin),
        ExecCustomScan: Some(next),
        EndCustomScan: Some(end),
        ReScanCustomScan: Some(rescan),
        ExplainCustomScan: Some(explain::explain),
        // SAFETY: every other field is an optional callback, for which zeros mean none.
        ..unsafe { std::mem::zeroed() }
    },
);

pub fn methods() -> *const pg_sys::CustomScanMethods {
    &METHODS.0
}

pub fn register() {
    // SAFETY: the methods are static.
    unsafe { pg_sys::RegisterCustomScanMethods(methods()) };
}

pub(super) struct State {
    pub spec: Spec,
    pub relation: IndexRelation,
    /// Read again for each search: a function called meanwhile may have given the index its first row.
    index: Option<Index>,
    kind: Kind,
    pub rows: Rows,
    bitmap: *mut pg_sys::PlanState,
    /// The query vector, the rows needed and the threshold, and where their values live during a search.
    arguments: [*mut ExprState; 3],
    arguments_context: *mut pg_sys::ExprContext,
    pub search: Option<Search>,
    pub totals: explain::Totals,
}

#[pg_guard]
unsafe extern "C-unwind" fn create(_plan: *mut pg_sys::CustomScan) -> *mut pg_sys::Node {
    let node = Node::<State>::create(&METHODS.1);
    #[cfg(not(feature = "pg15"))]
    // SAFETY: the node starts with a custom scan's state.
    unsafe {
        (*node.cast::<CustomScanState>()).slotOps = &raw const pg_sys::TTSOpsBufferHeapTuple;
    }
    node
}

#[pg_guard]
unsafe extern "C-unwind" fn begin(node: *mut CustomScanState, executor: *mut pg_sys::EState, flags: i32) {
    // SAFETY: the executor has opened the table, and the plan is one that our planner made.
    unsafe {
        let scan = &mut (*node).ss;
        let plan = &*scan.ps.plan.cast::<pg_sys::CustomScan>();
        let (spec, expressions) =
            (Spec::from_list(plan.custom_private), Expressions::from_list(plan.custom_exprs));
        use_table_slot(scan);
        // A row that is checked again after a concurrent update does not come from the search.
        if !scan.ps.ps_ProjInfo.is_null()
            && !expressions.call.is_null()
            && (*executor).es_epq_active.is_null()
        {
            reuse_distance(scan, expressions.call);
        }

        let entry =
            items::<pg_sys::RangeTblEntry>((*executor).es_range_table).nth(plan.scan.scanrelid as usize - 1);
        let lock = entry.map_or(pg_sys::AccessShareLock as i32, |entry| (*entry).rellockmode);
        let relation = IndexRelation::new(pg_sys::index_open(spec.index, lock)).expect("the index is ours");
        let bitmap =
            items(plan.custom_plans).next().map(|source| pg_sys::ExecInitNode(source, executor, flags));
        (*node).custom_ps = list_of(bitmap);
        let arguments = [expressions.query, expressions.rows, expressions.bound];
        let state = State {
            spec,
            relation,
            index: None,
            kind: relation.distance().kind,
            arguments: arguments.map(|argument| pg_sys::ExecInitExpr(argument.cast(), &mut scan.ps)),
            arguments_context: pg_sys::CreateExprContext(executor),
            rows: Rows::new(scan, expressions, spec.function),
            bitmap: bitmap.unwrap_or(null_mut()),
            search: None,
            totals: explain::Totals::default(),
        };
        Node::begin(node, state);
    }
}

/// Gives a custom scan the kind of slot that its table fills.
///
/// # Safety
/// The scan is about to begin.
pub unsafe fn use_table_slot(scan: &mut pg_sys::ScanState) {
    // SAFETY: the executor has opened the table.
    unsafe {
        let slot_kind = pg_sys::table_slot_callbacks(scan.ss_currentRelation);
        if (*scan.ss_ScanTupleSlot).tts_ops != slot_kind {
            // Expressions are compiled for one kind of slot.
            pg_sys::ExecInitScanTupleSlot(scan.ps.state, scan, (*scan.ss_currentRelation).rd_att, slot_kind);
            pg_sys::ExecAssignScanProjectionInfo(scan);
            scan.ps.qual = pg_sys::ExecInitQual((*scan.ps.plan).qual, &mut scan.ps);
        }
    }
}

/// Makes the output take the distance that the search has measured, which spares a second trip to TOAST.
/// It travels in the place that an expression context has for a domain's value.
///
/// # Safety
/// The scan is about to begin, and has a projection.
pub unsafe fn reuse_distance(scan: &mut pg_sys::ScanState, call: *mut pg_sys::Node) {
    let measured = new_node::<pg_sys::CoerceToDomainValue>();
    (measured.typeId, measured.typeMod, measured.location) = (pg_sys::FLOAT8OID, -1, -1);
    // SAFETY: the new columns have the types of the old, so they suit the same slots.
    unsafe {
        let columns = replaced((*scan.ps.plan).targetlist.cast(), call, (&raw mut *measured).cast()).cast();
        let (context, output, input) = (
            scan.ps.ps_ExprContext,
            scan.ps.ps_ResultTupleSlot,
            (*scan.ss_ScanTupleSlot).tts_tupleDescriptor,
        );
        scan.ps.ps_ProjInfo = pg_sys::ExecBuildProjectionInfo(columns, context, output, &mut scan.ps, input);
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
            let vector = self.rows.measurer.query.map(|query| self.kind.value(query));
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
            self.index = Some(self.relation.open());
            self.request()
        });
        let index = self.index.as_ref().expect("a search has its index");
        let mut sources = Sources { spec: &self.spec, index, rows: &mut self.rows, bitmap: self.bitmap };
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
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn next(node: *mut CustomScanState) -> *mut TupleTableSlot {
    #[pg_guard]
    unsafe extern "C-unwind" fn next_row(scan: *mut pg_sys::ScanState) -> *mut TupleTableSlot {
        // SAFETY: the node is ours, and has begun.
        unsafe {
            let context = &mut *(*scan).ps.ps_ExprContext;
            let (state, snapshot) = (Node::<State>::state(scan.cast()), (*(*scan).ps.state).es_snapshot);
            let Some(Hit { distance, .. }) = state.relation.guard(|| state.advance(snapshot)) else {
                return null_mut();
            };
            context.domainValue_datum = distance.unwrap_or(0.0).to_bits().into();
            (context.domainValue_isNull, context.ecxt_scantuple) =
                (distance.is_none(), (*scan).ss_ScanTupleSlot);
            (*scan).ss_ScanTupleSlot
        }
    }
    extern "C-unwind" fn still_fits(_: *mut pg_sys::ScanState, _: *mut TupleTableSlot) -> bool {
        true
    }
    // SAFETY: the node has begun.
    unsafe {
        let scan = &raw mut (*node).ss;
        if !(*(*scan).ps.state).es_epq_active.is_null() {
            return pg_sys::ExecScan(scan, Some(next_row), Some(still_fits));
        }
        // The search has applied the filter, and a volatile one must not be applied twice.
        let (row, projection) = (next_row(scan), (*scan).ps.ps_ProjInfo);
        if row.is_null() || projection.is_null() {
            return row;
        }
        pg_sys::MemoryContextReset((*(*scan).ps.ps_ExprContext).ecxt_per_tuple_memory);
        pg_sys::ExecProject(projection)
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn rescan(node: *mut CustomScanState) {
    // SAFETY: the node has begun.
    unsafe {
        let (state, changed) = (Node::<State>::state(node), (*node).ss.ps.chgParam);
        state.finish_search();
        if !state.bitmap.is_null() {
            if !changed.is_null() {
                pg_sys::UpdateChangedParamSet(state.bitmap, changed);
            }
            // With changed parameters it starts again by itself when it is next run.
            if (*state.bitmap).chgParam.is_null() {
                pg_sys::ExecReScan(state.bitmap);
            }
        }
        pg_sys::ExecScanReScan(&mut (*node).ss);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn end(node: *mut CustomScanState) {
    // SAFETY: the node has begun, and is not used again.
    unsafe {
        let state = Node::<State>::state(node);
        state.rows.close();
        pg_sys::ExecEndNode(state.bitmap);
        pg_sys::index_close(state.relation.relation, pg_sys::NoLock as i32);
    }
}
