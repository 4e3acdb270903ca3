//! Reads all of a table's rows, a page at a time, as PostgreSQL's sequential scan does.

use super::unguarded::{ExecStoreBufferHeapTuple, MemoryContextReset};
use super::{Heap, item_pointer};
use pgrx::pg_sys::{self, Buffer, ExprContext, ExprState, ItemIdData};
use std::ptr::null_mut;
use vector_ann_kernels::prefetch_span;
use vector_ann_search::Tid;

/// How many pages are asked for before they are needed.
const PAGES_AHEAD: u32 = 2;

impl Heap {
    /// Calls `visit` for each visible row that passes `filter`, once it is loaded. `row_bytes` says
    /// how much of a row is usually read.
    ///
    /// # Safety
    /// `filter` is null or compiled for this slot, to be evaluated in `context`.
    pub unsafe fn scan<E>(
        &self,
        filter: *mut ExprState,
        context: *mut ExprContext,
        row_bytes: usize,
        mut visit: impl FnMut() -> Result<(), E>,
    ) -> Result<(), E> {
        // SAFETY: the caller's promise, and that made to `new`. A page's rows stay where they are while it is pinned.
        unsafe {
            super::note_scan(self.table, self.snapshot);
            let pages = pg_sys::RelationGetNumberOfBlocksInFork(self.table, pg_sys::ForkNumber::MAIN_FORKNUM);
            // A large table goes through a small ring of buffers, so that it does not push out all else.
            let is_large = pages > pg_sys::NBuffers as u32 / 4;
            let ring = if is_large {
                pg_sys::GetAccessStrategy(pg_sys::BufferAccessStrategyType::BAS_BULKREAD)
            } else {
                null_mut()
            };
            let (mut rows, mut outcome) = (Vec::new(), Ok(()));
            for block in 0..pages {
                pg_sys::check_for_interrupts!();
                self.pins
                    .foresee(block + 2 * PAGES_AHEAD)
                    .into_iter()
                    .for_each(|page| prefetch_span(page, 128));
                self.foresee_rows(block + PAGES_AHEAD, 1..=u16::MAX, row_bytes);
                let buffer = self.pins.pin(block, ring);
                self.visible_rows(buffer, block, &mut rows);
                self.filter(filter, context, buffer, &mut rows);
                outcome = rows.iter().try_for_each(|row| {
                    self.load(*row, buffer, |row| pg_sys::ExecStoreBufferHeapTuple(row, self.slot, buffer));
                    visit()
                });
                pg_sys::ReleaseBuffer(buffer);
                if outcome.is_err() {
                    break;
                }
            }
            pg_sys::FreeAccessStrategy(ring);
            outcome
        }
    }

    unsafe fn visible_rows(&self, buffer: Buffer, block: u32, rows: &mut Vec<pg_sys::HeapTupleData>) {
        rows.clear();
        // SAFETY: the buffer is pinned, and then locked.
        unsafe {
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
            let page = pg_sys::BufferGetPage(buffer);
            let flags = (*page.cast::<pg_sys::PageHeaderData>()).pd_flags as u32;
            // On a standby, a page can be marked before this snapshot may see all of it.
            let is_all_visible = flags & pg_sys::PD_ALL_VISIBLE != 0 && !(*self.snapshot).takenDuringRecovery;
            let is_serializable = pg_sys::XactIsoLevel == pg_sys::XACT_SERIALIZABLE as i32;
            for place in 1..=pg_sys::PageGetMaxOffsetNumber(page) {
                let item = *page
                    .cast::<pg_sys::PageHeaderData>()
                    .add(1)
                    .cast::<ItemIdData>()
                    .add(place as usize - 1);
                if item.lp_flags() != pg_sys::LP_NORMAL {
                    continue;
                }
                let mut row = pg_sys::HeapTupleData {
                    t_len: item.lp_len(),
                    t_self: item_pointer(Tid::new(block, place)),
                    t_tableOid: (*self.table).rd_id,
                    t_data: page.add(item.lp_off() as usize).cast(),
                };
                let is_visible =
                    is_all_visible || pg_sys::HeapTupleSatisfiesVisibility(&mut row, self.snapshot, buffer);
                if is_serializable {
                    pg_sys::HeapCheckForSerializableConflictOut(
                        is_visible,
                        self.table,
                        &mut row,
                        buffer,
                        self.snapshot,
                    );
                }
                rows.extend(is_visible.then_some(row));
            }
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
        }
    }

    /// Keeps the `rows` that pass. It is one guarded call for the page, since a guard costs as much as a test.
    unsafe fn filter(
        &self,
        filter: *mut ExprState,
        context: *mut ExprContext,
        buffer: Buffer,
        rows: &mut Vec<pg_sys::HeapTupleData>,
    ) {
        // SAFETY: as in `scan`. Inside the guard nothing panics or has to be dropped.
        unsafe {
            let all = rows.as_mut_slice();
            (*context).ecxt_scantuple = self.slot;
            if filter.is_null() {
                return;
            }
            let _context = crate::nodes::in_context((*context).ecxt_per_tuple_memory);
            let passed = pg_sys::ffi::pg_guard_ffi_boundary(|| {
                let mut passed = 0;
                for at in 0..all.len() {
                    let (row, memory) = (all[at], (*context).ecxt_per_tuple_memory);
                    if !(*memory).isReset {
                        MemoryContextReset(memory);
                    }
                    self.load(row, buffer, |row| ExecStoreBufferHeapTuple(row, self.slot, buffer));
                    all[passed] = row;
                    passed +=
                        (*filter).evalfunc.is_some_and(|test| test(filter, context, &mut false).value() != 0)
                            as usize;
                }
                passed
            });
            if let Some(counts) = (*filter).parent.as_ref().and_then(|node| node.instrument.as_mut()) {
                counts.nfiltered1 += (rows.len() - passed) as f64;
            }
            rows.truncate(passed);
        }
    }

    /// `store` is `ExecStoreBufferHeapTuple`, guarded or not.
    #[inline]
    unsafe fn load<T>(
        &self,
        row: pg_sys::HeapTupleData,
        buffer: Buffer,
        store: impl FnOnce(pg_sys::HeapTuple) -> T,
    ) {
        // SAFETY: `row` lies in `buffer`, which is pinned.
        unsafe {
            let slot = &mut *self.heap_slot();
            slot.base.tupdata = row;
            if slot.buffer == buffer && slot.base.tuple == &raw mut slot.base.tupdata {
                // All that storing does when the slot already holds a row of this page.
                (slot.base.base.tts_nvalid, slot.base.off, slot.base.base.tts_tid) = (0, 0, row.t_self);
            } else {
                store(&mut slot.base.tupdata);
            }
        }
    }
}
