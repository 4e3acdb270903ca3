//! Fetches many values from TOAST, opening its table and index once and not once a value.

use super::chunk_index::ChunkIndex;
use super::{Heap, count_scan, unguarded};
use crate::nodes::{cells, in_context};
use crate::types::datum::toast_pointer;
use pgrx::pg_sys::{self, Datum, Oid};
use std::ptr::null_mut;
use vector_ann_search::Tid;
use zerocopy::IntoBytes;

/// `TOAST_MAX_CHUNK_SIZE`, for pages of 8 kB.
const CHUNK_BYTES: usize = 1996;
const LOCK: pg_sys::LOCKMODE = pg_sys::AccessShareLock as pg_sys::LOCKMODE;

struct Open {
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    entries: ChunkIndex,
    heap: Heap,
}

pub struct Detoaster {
    context: pg_sys::MemoryContext,
    /// The TOAST table last met, which is open if it is a heap.
    table: Oid,
    open: Option<Open>,
    /// The last value, with its length word.
    value: Vec<u32>,
    chunks: Vec<Tid>,
}

impl Detoaster {
    /// # Safety
    /// The current memory context lasts until [`Detoaster::close`].
    pub unsafe fn new() -> Detoaster {
        // SAFETY: a plain read on the backend's thread.
        let context = unsafe { pg_sys::CurrentMemoryContext };
        Detoaster { context, table: Oid::INVALID, open: None, value: Vec::new(), chunks: Vec::new() }
    }

    /// The same value, in memory until the next call if it was out of line. Anything unusual, such as a
    /// missing chunk, is returned as it came, for PostgreSQL's own code to deal with.
    ///
    /// # Safety
    /// `datum` is a varlena from a row that the current snapshot sees.
    #[inline]
    pub unsafe fn fetch(&mut self, datum: Datum) -> Datum {
        // SAFETY: the caller's promise.
        unsafe { toast_pointer(datum).and_then(|pointer| self.assemble(pointer)).unwrap_or(datum) }
    }

    /// The same value, in the current memory context if it was out of line. `None` if TOAST no longer has it.
    ///
    /// # Safety
    /// `datum` is a varlena from a row, which may be dead.
    pub unsafe fn copy(&mut self, datum: Datum) -> Option<Datum> {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(pointer) = toast_pointer(datum) else { return Some(datum) };
            match self.assemble(pointer) {
                Some(value) => Some(pg_sys::pg_detoast_datum_copy(value.cast_mut_ptr()).into()),
                None => self.open.as_ref().is_none_or(|open| open.has(pointer)).then_some(datum),
            }
        }
    }

    unsafe fn assemble(&mut self, pointer: pg_sys::varatt_external) -> Option<Datum> {
        let len = stored_bytes(pointer) + 4;
        let is_compressed = len < pointer.va_rawsize as usize;
        // SAFETY: the pointer's table is open, and its three columns are never null or toasted.
        unsafe {
            let _context = in_context(self.context);
            if self.table != pointer.va_toastrelid {
                self.close();
                (self.table, self.open) = (pointer.va_toastrelid, Open::new(pointer.va_toastrelid));
            }
            let open = self.open.as_mut()?;
            self.value.try_reserve(len.div_ceil(4).saturating_sub(self.value.len())).ok()?;
            self.value.resize(len.div_ceil(4), 0);
            self.value[0] = (len as u32) << 2 | if is_compressed { 2 } else { 0 };
            // All the chunks' places come first, so that their pages load together.
            let identifier = pointer.va_valueid.to_u32();
            open.entries.find(identifier, (len - 4).div_ceil(CHUNK_BYTES), &mut self.chunks)?;
            let heap = &open.heap;
            let (mut rest, mut number) = (self.value.as_mut_bytes().get_mut(4..len)?, 0);
            let mut copy = || {
                unguarded::slot_getsomeattrs_int(heap.slot, 3);
                let [owner, sequence, chunk] = *(*heap.slot).tts_values.cast::<[Datum; 3]>();
                let chunk = chunk.cast_mut_ptr::<u8>();
                let is_next = [owner, sequence].map(|each| each.value() as u32) == [identifier, number]
                    && *chunk & 3 == 0;
                let chunk_len =
                    (is_next.then(|| chunk.cast::<u32>().read_unaligned())? >> 2).checked_sub(4)? as usize;
                rest.split_off_mut(..chunk_len)?
                    .copy_from_slice(std::slice::from_raw_parts(chunk.add(4), chunk_len));
                number += 1;
                Some(())
            };
            heap.fetch_each(&self.chunks, |_| copy().ok_or(())).ok().filter(|()| rest.is_empty())?;
            Some(self.value.as_ptr().into())
        }
    }

    pub fn close(&mut self) {
        self.table = Oid::INVALID;
        if let Some(Open { table, index, heap, .. }) = self.open.take() {
            // SAFETY: `Open::new` opened them all.
            unsafe {
                pg_sys::ExecDropSingleTupleTableSlot(heap.slot);
                pg_sys::pfree(heap.snapshot.cast());
                pg_sys::index_close(index, LOCK);
                pg_sys::table_close(table, LOCK);
            }
        }
    }
}

fn stored_bytes(pointer: pg_sys::varatt_external) -> usize {
    (pointer.va_extinfo & pg_sys::VARLENA_EXTSIZE_MASK) as usize
}

impl Open {
    /// Whether all of a value's chunks are there, by PostgreSQL's own scan, which sees past an earlier value's entries.
    unsafe fn has(&self, pointer: pg_sys::varatt_external) -> bool {
        let (mut key, equal) = (pg_sys::ScanKeyData::default(), pg_sys::BTEqualStrategyNumber as u16);
        // SAFETY: the table and its index are open, and the slot is the table's.
        unsafe {
            #[cfg(feature = "pg18")]
            let scan = pg_sys::index_beginscan(self.table, self.index, self.heap.snapshot, null_mut(), 1, 0);
            #[cfg(not(feature = "pg18"))]
            let scan = pg_sys::index_beginscan(self.table, self.index, self.heap.snapshot, 1, 0);
            pg_sys::ScanKeyInit(&mut key, 1, equal, pg_sys::F_OIDEQ.into(), pointer.va_valueid.into());
            pg_sys::index_rescan(scan, &mut key, 1, null_mut(), 0);
            let next = |_| {
                pg_sys::index_getnext_slot(scan, pg_sys::ScanDirection::ForwardScanDirection, self.heap.slot)
            };
            let is_whole = (0..stored_bytes(pointer).div_ceil(CHUNK_BYTES)).all(next);
            pg_sys::ExecClearTuple(self.heap.slot);
            pg_sys::index_endscan(scan);
            is_whole
        }
    }

    unsafe fn new(table: Oid) -> Option<Open> {
        // SAFETY: a TOAST table's index is a btree on the value's identifier and the chunk's number.
        unsafe {
            let table = pg_sys::table_open(table, LOCK);
            // There are two while it is being rebuilt concurrently.
            let mut indexes = cells(pg_sys::RelationGetIndexList(table)).iter();
            let valid = indexes.find(|index| pg_sys::get_index_isvalid(index.oid_value));
            let Some(index) = valid.filter(|_| Heap::is_standard(table)) else {
                pg_sys::table_close(table, LOCK);
                return None;
            };
            let index = pg_sys::index_open(index.oid_value, LOCK);
            let snapshot = pg_sys::palloc0(size_of::<pg_sys::SnapshotData>()).cast::<pg_sys::SnapshotData>();
            (*snapshot).snapshot_type = pg_sys::SnapshotType::SNAPSHOT_TOAST;
            count_scan(index);
            let heap = Heap::new(table, snapshot, pg_sys::table_slot_create(table, null_mut()));
            Some(Open { table, index, entries: ChunkIndex::new(index), heap })
        }
    }
}
