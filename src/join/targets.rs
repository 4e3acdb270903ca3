//! The target side, in the three ways that the join can get at it: whole, as row pointers, and row by row.

use super::indexed::Indexed;
use super::keys::Keys;
use super::running::{Running, first_columns, output_if_passing};
use super::select::Select;
use super::table::{NANOS_PER_COST, table_rows};
use crate::index::IndexRelation;
use crate::storage::{FILTER_BYTES, Heap, row_bytes, tid_of};
use pgrx::pg_sys;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::Index;
use vector_ann_search::join::{Estimate, Key, Source, Table, Visit, VisitRow};
use vector_ann_search::{Result, Tid};

/// Reads the indexed table by row pointers.
struct Fetcher {
    indexed: Indexed,
    heap: Heap,
    column: *mut pg_sys::ExprState,
    context: *mut pg_sys::ExprContext,
    /// The SELECT as a sequential scan, whose filter and output can be applied to any row of the table.
    tester: Option<Running>,
}

pub struct Targets<'a> {
    side: &'a Select<'a>,
    keys: &'a Keys<'a>,
    /// The SELECT as it is. It is started in any case, so that its privileges are checked in any case.
    whole: Running,
    fetcher: Option<Fetcher>,
    estimate: Estimate,
}

impl<'a> Targets<'a> {
    pub fn new(side: &'a Select, metric: Metric, keys: &'a Keys<'a>) -> Targets<'a> {
        let plan = side.plan(false);
        let whole = Running::start(side, plan);
        // SAFETY: the plan has been started, and the table is open until `close`.
        unsafe {
            let top = &*(*plan).planTree;
            let (rows, scan_nanos) = (top.plan_rows, top.total_cost * NANOS_PER_COST);
            let mut estimate = Estimate { rows, table_rows: rows, scan_nanos, ..Estimate::default() };
            let fetcher = Indexed::find(side, metric).map(|indexed| {
                estimate.table_rows = table_rows(indexed.table);
                estimate.is_toasted = crate::planner::is_toasted(side.format.kind, indexed.column);
                let executor = (*whole.description).estate;
                let reads_table = |running: &Running| {
                    running.plain_scan().is_some_and(|scan| scan.ss_currentRelation == indexed.table)
                };
                // A volatile filter would give each query other targets.
                let tester = (!side.is_volatile())
                    .then(|| Running::start(side, if reads_table(&whole) { plan } else { side.plan(true) }));
                let tester = tester.and_then(|tester| {
                    if reads_table(&tester) {
                        Some(tester)
                    } else {
                        tester.close();
                        None
                    }
                });
                let scan = tester.as_ref().and_then(Running::plain_scan);
                estimate.can_test = scan.is_some();
                estimate.is_whole_table = scan.as_ref().is_some_and(|scan| scan.ps.qual.is_null());
                let new_slot = || pg_sys::table_slot_create(indexed.table, &mut (*executor).es_tupleTable);
                let slot = scan.map_or_else(new_slot, |scan| scan.ss_ScanTupleSlot);
                let heap = Heap::new(indexed.table, (*executor).es_snapshot, slot);
                let (column, context) = (
                    pg_sys::ExecPrepareExpr(indexed.column.cast(), executor),
                    pg_sys::CreateExprContext(executor),
                );
                (*context).ecxt_scantuple = slot;
                Fetcher { indexed, heap, column, context, tester }
            });
            Targets { side, keys, whole, fetcher, estimate }
        }
    }

    pub fn index(&self) -> Option<(IndexRelation, Index)> {
        let relation = self.fetcher.as_ref()?.indexed.index;
        // SAFETY: the snapshot is the running plan's.
        unsafe { relation.note_scan((*self.whole.description).snapshot) };
        Some((relation, relation.open()))
    }

    /// Whether the SELECT only filters one table, and so gives the same rows each time that it runs.
    pub fn is_repeatable(&self) -> bool {
        use pg_sys::NodeTag::{T_BitmapHeapScan, T_IndexScan, T_SeqScan};
        // SAFETY: the plan has been started.
        let (plan, top) = unsafe {
            let plan = &*(*self.whole.description).plannedstmt;
            (plan, (*plan.planTree).type_)
        };
        matches!(top, T_SeqScan | T_IndexScan | T_BitmapHeapScan)
            && plan.subplans.is_null()
            && !self.side.is_volatile()
    }

    pub fn close(self) {
        if let Some(Fetcher { indexed, tester, .. }) = self.fetcher {
            tester.into_iter().for_each(Running::close);
            self.whole.close();
            return indexed.close();
        }
        self.whole.close();
    }
}

impl Table for Targets<'_> {
    fn fetch(&mut self, tids: &[Tid], test: bool, visit: VisitRow) -> Result<()> {
        let Fetcher { heap, column, context, tester, .. } =
            self.fetcher.as_mut().expect("rows are fetched under an index");
        // SAFETY: the heap loads the slot that the tester and the column's context read.
        heap.fetch_each(tids, |at| unsafe {
            if let Some(tester) = tester.as_mut().filter(|_| test) {
                let key = tester
                    .plain_scan()
                    .and_then(|scan| output_if_passing(scan))
                    .and_then(|row| tester.read_row(row, self.keys));
                return key.map_or(Ok(()), |key| visit(at, key, tester.vector()));
            }
            assert!(!test, "only a plain scan can test a row");
            let (row_context, mut is_null) = (self.whole.for_row(), false);
            let value = pg_sys::ExecEvalExpr(*column, *context, &mut is_null);
            let vector = (!is_null).then(|| self.whole.reader.read(value));
            drop(row_context);
            vector.map_or(Ok(()), |vector| visit(at, Key::default(), vector))
        })
    }
}

impl Source for Targets<'_> {
    fn estimate(&self) -> Estimate {
        self.estimate
    }

    fn read(&mut self, visit: Visit) -> Result<()> {
        self.whole.for_each(row_bytes(self.estimate.rows, self.estimate.table_rows), |running, row| {
            // SAFETY: the row is the plan's.
            unsafe { running.read_row(row, self.keys) }.map_or(Ok(()), |key| visit(key, running.vector()))
        })
    }

    fn select(&mut self, visit: &mut dyn FnMut(Tid, Key) -> Result<()>) -> Result<()> {
        let Fetcher { indexed, heap, .. } = self.fetcher.as_ref().expect("rows are selected under an index");
        let mut pointers = Running::start(self.side, self.side.plan_query(indexed.pointers, false));
        // SAFETY: the plan yields a key and the `ctid` of a visible row, or NULL past an outer join.
        let outcome = pointers.for_each(FILTER_BYTES, |running, row| unsafe {
            let [key, Some(pointer)] = first_columns(row) else { return Ok(()) };
            let key = (running.for_row(), self.keys.number(key)).1;
            visit(heap.root_of(tid_of(*pointer.cast_mut_ptr())), key)
        });
        pointers.close();
        outcome
    }
}
