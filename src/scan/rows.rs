//! Tests a table's rows against the filter, and measures the distances of those that pass.

use super::Expressions;
use crate::nodes::in_context;
use crate::storage::{Detoaster, Heap};
use pgrx::pg_sys::{self, Datum, ExprState};
use vector_ann_search::Tid;

/// A row that passed, by the version that is visible. Its distance is `None` for NULL.
#[derive(Clone, Copy)]
pub struct Hit {
    pub tid: Tid,
    pub distance: Option<f64>,
}

pub struct Rows {
    pub heap: Heap,
    pub measurer: Measurer,
}

pub struct Measurer {
    pub node: *mut pg_sys::PlanState,
    column: *mut ExprState,
    function: pg_sys::FmgrInfo,
    detoaster: Detoaster,
    /// The query vector, in memory.
    pub query: Option<Datum>,
    pub checked: usize,
}

impl Rows {
    /// # Safety
    /// `scan` is the search's node, with its table, slot and filter set up, and outlasts the result.
    pub unsafe fn new(scan: &mut pg_sys::ScanState, expressions: Expressions, distance: pg_sys::Oid) -> Rows {
        // SAFETY: the caller's promise.
        unsafe {
            let (node, mut function) = (&raw mut scan.ps, pg_sys::FmgrInfo::default());
            pg_sys::fmgr_info(distance, &mut function);
            let column = pg_sys::ExecInitExpr(expressions.column.cast(), node);
            Rows {
                heap: Heap::new(scan.ss_currentRelation, (*scan.ps.state).es_snapshot, scan.ss_ScanTupleSlot),
                measurer: Measurer {
                    node,
                    column,
                    function,
                    detoaster: Detoaster::new(),
                    query: None,
                    checked: 0,
                },
            }
        }
    }

    /// The row that an index points at, if it is visible and passes.
    pub fn check(&mut self, tid: Tid) -> Option<Hit> {
        pg_sys::check_for_interrupts!();
        self.heap.fetch(tid).then(|| self.measurer.test_and_measure(&self.heap))?
    }

    pub fn close(&mut self) {
        self.measurer.detoaster.close();
    }
}

impl Measurer {
    /// The row that `heap` has loaded, if it passes. The filter comes first: it may be row security.
    pub fn test_and_measure(&mut self, heap: &Heap) -> Option<Hit> {
        // SAFETY: the promise made to `Rows::new`.
        unsafe {
            let (node, context) = (&mut *self.node, (*self.node).ps_ExprContext);
            if !(*(*context).ecxt_per_tuple_memory).isReset {
                pg_sys::MemoryContextReset((*context).ecxt_per_tuple_memory);
            }
            (*context).ecxt_scantuple = heap.slot;
            if !node.qual.is_null() && !pg_sys::ExecQual(node.qual, context) {
                node.instrument.as_mut().into_iter().for_each(|counts| counts.nfiltered1 += 1.0);
                self.checked += 1;
                return None;
            }
        }
        Some(self.measure(heap))
    }

    /// The row that `heap` has loaded, which has passed.
    pub fn measure(&mut self, heap: &Heap) -> Hit {
        self.checked += 1;
        // SAFETY: the promise made to `Rows::new`; the function takes two values of the column's type.
        unsafe {
            let context = (*self.node).ps_ExprContext;
            if !(*(*context).ecxt_per_tuple_memory).isReset {
                pg_sys::MemoryContextReset((*context).ecxt_per_tuple_memory);
            }
            let (_context, mut is_null) = (in_context((*context).ecxt_per_tuple_memory), false);
            let value = pg_sys::ExecEvalExpr(self.column, context, &mut is_null);
            let distance = self.query.filter(|_| !is_null).map(|query| {
                let distance = pg_sys::FunctionCall2Coll(
                    &mut self.function,
                    pg_sys::InvalidOid,
                    self.detoaster.fetch(value),
                    query,
                );
                f64::from_bits(distance.value() as u64)
            });
            Hit { tid: heap.loaded(), distance }
        }
    }
}
