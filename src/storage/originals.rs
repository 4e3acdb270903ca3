//! Reads the values that an index was given for its rows, whether or not any snapshot sees them.
//!
//! VACUUM's snapshot holds nothing back, so a dead row's value may leave TOAST at any moment. Such a value is
//! fetched first, by code that takes its absence for an answer.

use super::{Detoaster, item_pointer};
use crate::index::read_value;
use crate::nodes::in_context;
use crate::types::Kind;
use pgrx::pg_sys::{self, Datum, SnapshotData, SnapshotType};
use std::ptr::null_mut;
use vector_ann_search::index::{Originals, VisitValue};
use vector_ann_search::{Result, Tid};

pub struct IndexedValues {
    index: pg_sys::Relation,
    kind: Kind,
}

impl IndexedValues {
    /// # Safety
    /// `index` holds that kind. It is open and its table is locked for as long as the result is used, which is
    /// with the rights of the table's owner.
    pub unsafe fn new(index: pg_sys::Relation, kind: Kind) -> IndexedValues {
        IndexedValues { index, kind }
    }
}

impl Originals for IndexedValues {
    fn read(&self, tids: &[Tid], visit: VisitValue) -> Result<()> {
        // SAFETY: the promise made to `new`. The executor state owns all else, until it is freed.
        unsafe {
            let (executor, no_lock) = (pg_sys::CreateExecutorState(), pg_sys::NoLock as i32);
            let context = in_context((*executor).es_query_cxt);
            let table = pg_sys::table_open((*(*self.index).rd_index).indrelid, no_lock);
            let info = pg_sys::BuildIndexInfo(self.index);
            let mut reader = Reader {
                table,
                scan: pg_sys::table_index_fetch_begin(table),
                slot: pg_sys::table_slot_create(table, &mut (*executor).es_tupleTable),
                columns: columns_of(info, table),
                detoaster: Detoaster::new(),
            };
            let row_context = &mut *pg_sys::MakePerTupleExprContext(executor);
            row_context.ecxt_scantuple = reader.slot;
            let outcome = tids.iter().try_for_each(|tid| {
                super::pause_vacuum();
                pg_sys::MemoryContextReset(row_context.ecxt_per_tuple_memory);
                let (mut value, mut is_null) = (Datum::null(), false);
                let row_memory = in_context(row_context.ecxt_per_tuple_memory);
                if !reader.load(*tid) {
                    return Ok(());
                }
                pg_sys::FormIndexDatum(info, reader.slot, executor, &mut value, &mut is_null);
                let value = (!is_null).then(|| read_value(self.kind, value));
                drop(row_memory);
                visit(*tid, value.as_ref())
            });
            reader.detoaster.close();
            pg_sys::table_index_fetch_end(reader.scan);
            pg_sys::ExecResetTupleTable((*executor).es_tupleTable, false);
            pg_sys::table_close(table, no_lock);
            drop(context);
            pg_sys::FreeExecutorState(executor);
            outcome
        }
    }
}

/// The places in a row of the columns that the index reads and that TOAST may hold.
unsafe fn columns_of(info: *mut pg_sys::IndexInfo, table: pg_sys::Relation) -> Vec<usize> {
    // SAFETY: `info` describes an index of the table, with one column.
    unsafe {
        let mut used = null_mut();
        pg_sys::pull_varattnos((*info).ii_Expressions.cast(), 1, &mut used);
        let is_used = |number: i32| {
            number == (*info).ii_IndexAttrNumbers[0] as i32
                || [number, 0].iter().any(|each| {
                    pg_sys::bms_is_member(each - pg_sys::FirstLowInvalidHeapAttributeNumber, used)
                })
        };
        let columns = pgrx::PgTupleDesc::from_pg_unchecked((*table).rd_att);
        let may_be_toasted =
            columns.iter().filter(|column| column.attlen == -1 && is_used(column.attnum.into()));
        may_be_toasted.map(|column| column.attnum as usize - 1).collect()
    }
}

struct Reader {
    table: pg_sys::Relation,
    scan: *mut pg_sys::IndexFetchTableData,
    slot: *mut pg_sys::TupleTableSlot,
    columns: Vec<usize>,
    detoaster: Detoaster,
}

impl Reader {
    /// Loads a version of the row, with its columns in memory, unless it is gone.
    unsafe fn load(&mut self, tid: Tid) -> bool {
        let snapshot = |snapshot_type| SnapshotData { snapshot_type, ..Default::default() };
        let (mut current, mut any) =
            (snapshot(SnapshotType::SNAPSHOT_DIRTY), snapshot(SnapshotType::SNAPSHOT_ANY));
        // SAFETY: the scan and the slot are the table's. The scan keeps the page pinned, and so its rows in place.
        unsafe {
            // Versions from before the index was made may have other values, so it is the current one or the last.
            let (mut pointer, mut has_more) = (item_pointer(tid), false);
            let mut next = |snapshot: &mut SnapshotData, has_more: &mut bool| {
                pg_sys::table_index_fetch_tuple(
                    self.scan,
                    &mut pointer,
                    snapshot,
                    self.slot,
                    has_more,
                    null_mut(),
                )
            };
            if !next(&mut current, &mut has_more) {
                let mut last = None;
                while (last.is_none() || has_more) && next(&mut any, &mut has_more) {
                    last = Some((*self.slot).tts_tid);
                }
                let fetch = |mut last| {
                    pg_sys::table_tuple_fetch_row_version(self.table, &mut last, &mut any, self.slot)
                };
                if !last.is_some_and(fetch) {
                    return false;
                }
            }
            let mut is_whole = true;
            for at in self.columns.iter().copied() {
                pg_sys::slot_getsomeattrs(self.slot, at as i32 + 1);
                let value = &mut *(*self.slot).tts_values.add(at);
                if !*(*self.slot).tts_isnull.add(at) {
                    self.detoaster.copy(*value).map_or_else(|| is_whole = false, |copy| *value = copy);
                }
            }
            // If a row that is still alive lacks its value, PostgreSQL's own code reports the damage.
            is_whole || self.is_alive(tid, &mut current)
        }
    }

    unsafe fn is_alive(&mut self, tid: Tid, current: &mut SnapshotData) -> bool {
        // SAFETY: as in `load`.
        unsafe {
            pg_sys::table_index_fetch_tuple(
                self.scan,
                &mut item_pointer(tid),
                current,
                self.slot,
                &mut false,
                null_mut(),
            )
        }
    }
}
