//! Fetches many values from TOAST, opening its table and index once and not once a value.

use super::{Heap, tid_of};
use crate::nodes::{cells, in_context};
use crate::types::datum::toast_pointer;
use pgrx::pg_sys::{self, Datum, Oid};
use std::cmp::Ordering;
use std::ptr::null_mut;
use vector_ann_search::Tid;
use zerocopy::IntoBytes;

/// `TOAST_MAX_CHUNK_SIZE`, for pages of 8 kB.
const CHUNK_BYTES: usize = 1996;
/// Passing this many chunks in the index costs about as much as a look-up.
const NEAR_CHUNKS: usize = 40;
const LOCK: pg_sys::LOCKMODE = pg_sys::AccessShareLock as pg_sys::LOCKMODE;

struct Open {
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    scan: pg_sys::IndexScanDesc,
    heap: Heap,
    /// The value last found, and whether the scan goes on past it.
    last: (u32, bool),
}

pub struct Detoaster {
    context: pg_sys::MemoryContext,
    /// The TOAST table last met, and its scan if it is a heap.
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
                None => self.open.as_mut().is_none_or(|open| open.has(pointer)).then_some(datum),
            }
        }
    }

    unsafe fn assemble(&mut self, pointer: pg_sys::varatt_external) -> Option<Datum> {
        let len = stored_bytes(pointer) + 4;
        let is_compressed = len < pointer.va_rawsize as usize;
        // SAFETY: the scan is open on the pointer's table, whose third column is never null or toasted.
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
            open.find(pointer.va_valueid, (len - 4).div_ceil(CHUNK_BYTES), &mut self.chunks)?;
            let heap = &open.heap;
            let (mut rest, mut number) = (self.value.as_mut_bytes().get_mut(4..len)?, 0);
            let mut copy = || {
                pg_sys::slot_getsomeattrs_int(heap.slot, 3);
                let [_, sequence, chunk] = *(*heap.slot).tts_values.cast::<[Datum; 3]>();
                let chunk = chunk.cast_mut_ptr::<u8>();
                let is_next = sequence.value() as u32 == number && *chunk & 3 == 0;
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
        if let Some(Open { table, index, scan, heap, .. }) = self.open.take() {
            // SAFETY: `Open::new` opened them all.
            unsafe {
                pg_sys::ExecDropSingleTupleTableSlot(heap.slot);
                let snapshot = (*scan).xs_snapshot;
                pg_sys::index_endscan(scan);
                pg_sys::pfree(snapshot.cast());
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
    /// Whether all of a value's chunks are there. Unlike `find`, it sees past entries of an earlier value.
    unsafe fn has(&mut self, pointer: pg_sys::varatt_external) -> bool {
        self.last = Default::default();
        // SAFETY: the scan is open, and the slot is its table's.
        unsafe {
            self.seek(pg_sys::BTEqualStrategyNumber, pg_sys::F_OIDEQ, pointer.va_valueid);
            let next = || {
                pg_sys::index_getnext_slot(
                    self.scan,
                    pg_sys::ScanDirection::ForwardScanDirection,
                    self.heap.slot,
                )
            };
            (0..stored_bytes(pointer).div_ceil(CHUNK_BYTES)).all(|_| next())
        }
    }

    unsafe fn seek(&self, strategy: u32, test: u32, value: Oid) {
        let mut key = pg_sys::ScanKeyData::default();
        // SAFETY: the scan is open, and copies the key.
        unsafe {
            pg_sys::ScanKeyInit(&mut key, 1, strategy as u16, test.into(), value.into());
            pg_sys::index_rescan(self.scan, &mut key, 1, null_mut(), 0);
        }
    }

    /// Rows that are read in the table's order have their values in the index's order. Then going on to
    /// the next value is quicker than looking it up.
    unsafe fn find(&mut self, value: Oid, count: usize, chunks: &mut Vec<Tid>) -> Option<()> {
        let (last, goes_on) = std::mem::take(&mut self.last);
        let is_near =
            (1..=NEAR_CHUNKS / count.max(1)).contains(&(value.to_u32().wrapping_sub(last) as usize));
        chunks.clear();
        // SAFETY: the scan is open and returns index rows, which have no nulls and start with the value's number.
        unsafe {
            if !(is_near && goes_on) {
                let (strategy, test) = match is_near {
                    true => (pg_sys::BTGreaterEqualStrategyNumber, pg_sys::F_OIDGE),
                    false => (pg_sys::BTEqualStrategyNumber, pg_sys::F_OIDEQ),
                };
                self.seek(strategy, test, value);
            }
            while chunks.len() < count {
                let chunk = pg_sys::index_getnext_tid(self.scan, pg_sys::ScanDirection::ForwardScanDirection)
                    .as_ref()?;
                match (*self.scan).xs_itup.add(1).cast::<u32>().read_unaligned().cmp(&value.to_u32()) {
                    Ordering::Less => {}
                    Ordering::Equal => chunks.push(tid_of(*chunk)),
                    Ordering::Greater => return None,
                }
            }
        }
        self.last = (value.to_u32(), is_near);
        Some(())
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
            #[cfg(feature = "pg18")]
            let scan = pg_sys::index_beginscan(table, index, snapshot, null_mut(), 1, 0);
            #[cfg(not(feature = "pg18"))]
            let scan = pg_sys::index_beginscan(table, index, snapshot, 1, 0);
            (*scan).xs_want_itup = true;
            Some(Open {
                table,
                index,
                scan,
                heap: Heap::new(table, snapshot, pg_sys::table_slot_create(table, null_mut())),
                last: (0, false),
            })
        }
    }
}
