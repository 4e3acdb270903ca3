//! A side's plan while it runs.

use super::keys::Keys;
use super::select::Select;
use super::table::{Format, Reader};
use crate::nodes::{Changed, downcast, filled, in_context};
use crate::shards::{citus, naming};
use crate::storage::{Heap, Row};
use pgrx::pg_sys::{self, Datum, TupleTableSlot};
use std::ffi::CStr;
use std::ptr::null_mut;
use vector_ann_search::join::Key;

/// A plan that has been started, which checks its privileges.
pub struct Running {
    pub description: *mut pg_sys::QueryDesc,
    /// For whatever one row needs.
    row_context: *mut pg_sys::ExprContext,
    pub reader: Reader,
    has_run: bool,
}

impl Running {
    pub fn start(side: &Select, plan: *mut pg_sys::PlannedStmt) -> Running {
        Running::start_with(side.text, side.format, plan, null_mut())
    }

    /// `text` is the plan's SQL, and outlasts the result. `format` is that of its vectors.
    pub fn start_with(
        text: &CStr,
        format: Format,
        plan: *mut pg_sys::PlannedStmt,
        parameters: pg_sys::ParamListInfo,
    ) -> Running {
        // SAFETY: the plan is the text's, and a function's caller has an active snapshot.
        unsafe {
            let (snapshot, nowhere) = (pg_sys::GetActiveSnapshot(), pg_sys::None_Receiver);
            let description = pg_sys::CreateQueryDesc(
                plan,
                text.as_ptr(),
                snapshot,
                null_mut(),
                nowhere,
                parameters,
                null_mut(),
                0,
            );
            let start = || pg_sys::ExecutorStart(description, pg_sys::EXEC_FLAG_SKIP_TRIGGERS as i32);
            naming::naming_connections(description, start);
            (*(*description).estate).es_direction = pg_sys::ScanDirection::ForwardScanDirection;
            let row_context = pg_sys::CreateExprContext((*description).estate);
            Running { description, row_context, reader: Reader::new(format), has_run: false }
        }
    }

    pub fn expected_rows(&self) -> f64 {
        // SAFETY: the plan has been started.
        unsafe { (*(*(*self.description).plannedstmt).planTree).plan_rows }
    }

    /// The plan's only node, if that is a sequential scan.
    pub fn plain_scan<'a>(&self) -> Option<&'a mut pg_sys::ScanState> {
        // SAFETY: the plan has been started.
        unsafe {
            let scan =
                downcast::<pg_sys::SeqScanState>((*self.description).planstate).map(|scan| &mut scan.ss);
            scan.filter(|scan| Heap::is_standard(scan.ss_currentRelation))
        }
    }

    /// The plan's next row.
    pub fn next(&mut self) -> Option<*mut TupleTableSlot> {
        // SAFETY: the plan has been started, and nodes run in their executor's memory context.
        unsafe {
            if !std::mem::replace(&mut self.has_run, true) {
                citus::run_subqueries(self.description);
            }
            let _context = in_context((*(*self.description).estate).es_query_cxt);
            filled(pg_sys::ExecProcNode((*self.description).planstate))
        }
    }

    /// Calls `visit` with each of the plan's rows. A sequential scan is run by our own loop, which prefetches.
    pub fn for_each<E>(
        &mut self,
        row_bytes: usize,
        mut visit: impl FnMut(&mut Running, *mut TupleTableSlot) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(scan) = self.plain_scan() else {
            if self.has_run {
                // SAFETY: the plan has been started.
                unsafe { pg_sys::ExecutorRewind(self.description) };
            }
            while let Some(row) = self.next() {
                visit(self, row)?;
            }
            return Ok(());
        };
        // SAFETY: the scan has been started, so its table is open and its slot suits it.
        unsafe {
            let heap =
                Heap::new(scan.ss_currentRelation, (*scan.ps.state).es_snapshot, scan.ss_ScanTupleSlot);
            heap.scan(scan.ps.qual, scan.ps.ps_ExprContext, row_bytes, || visit(self, output_of(scan)))
        }
    }

    /// Frees what the last row needed, and allocates for the next until the result is dropped.
    pub fn for_row(&self) -> Changed<pg_sys::MemoryContext> {
        // SAFETY: the context lasts until `close`.
        unsafe {
            let context = (*self.row_context).ecxt_per_tuple_memory;
            if !(*context).isReset {
                pg_sys::MemoryContextReset(context);
            }
            in_context(context)
        }
    }

    /// Reads a row's vector, and returns its key. A row whose vector is NULL has no neighbours, and is none.
    ///
    /// # Safety
    /// `row` is one of the side's rows.
    pub unsafe fn read_row(&mut self, row: *mut TupleTableSlot, keys: &Keys) -> Option<Key> {
        let _context = self.for_row();
        // SAFETY: the caller's promise.
        unsafe {
            let [key, vector] = first_columns(row);
            self.reader.read(vector?);
            Some(keys.number(key))
        }
    }

    /// The key of the next row that has a vector.
    pub fn next_vector(&mut self, keys: &Keys) -> Option<Key> {
        loop {
            let row = self.next()?;
            // SAFETY: the row is the plan's.
            if let Some(key) = unsafe { self.read_row(row, keys) } {
                return Some(key);
            }
        }
    }

    /// The vector that was read last.
    pub fn vector(&self) -> &[f32] {
        &self.reader.vector
    }

    pub fn close(mut self) {
        self.reader.close();
        // SAFETY: the plan has been started, and is not used again.
        unsafe {
            pg_sys::ExecutorFinish(self.description);
            pg_sys::ExecutorEnd(self.description);
            pg_sys::FreeQueryDesc(self.description);
        }
    }
}

/// As [`output_of`], if the row passes the scan's filter.
///
/// # Safety
/// `scan` has been started, and its slot holds a row.
#[inline]
pub unsafe fn output_if_passing(scan: &mut pg_sys::ScanState) -> Option<*mut TupleTableSlot> {
    // SAFETY: the caller's promise.
    unsafe {
        (*scan.ps.ps_ExprContext).ecxt_scantuple = scan.ss_ScanTupleSlot;
        let row = Row::new(scan.ps.ps_ExprContext);
        row.reset();
        row.passes(scan.ps.qual).then(|| output_of(scan))
    }
}

/// What `scan` would output for the row in its slot.
///
/// # Safety
/// `scan` has been started, and its slot holds a row.
#[inline]
unsafe fn output_of(scan: &mut pg_sys::ScanState) -> *mut TupleTableSlot {
    // SAFETY: the caller's promise.
    unsafe {
        let (node, context) = (&scan.ps, &mut *{ scan.ps.ps_ExprContext });
        if !(*context.ecxt_per_tuple_memory).isReset {
            pg_sys::MemoryContextReset(context.ecxt_per_tuple_memory);
        }
        if node.ps_ProjInfo.is_null() { scan.ss_ScanTupleSlot } else { pg_sys::ExecProject(node.ps_ProjInfo) }
    }
}

/// # Safety
/// `row` holds a row of two columns or more.
#[inline]
pub unsafe fn first_columns(row: *mut TupleTableSlot) -> [Option<Datum>; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        if (*row).tts_nvalid < 2 {
            pg_sys::slot_getsomeattrs_int(row, 2);
        }
        [0, 1].map(|at| (!*(*row).tts_isnull.add(at)).then(|| *(*row).tts_values.add(at)))
    }
}
