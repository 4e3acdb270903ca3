//! PostgreSQL's functions without pgrx's guard, which costs as much as the shortest of them.
//!
//! Several are called inside one `pg_guard_ffi_boundary`, and never outside one unless it says so.

use pgrx::pg_sys::{Buffer, HeapTuple, ItemPointer, MemoryContext, Relation, Snapshot, TupleTableSlot};

unsafe extern "C-unwind" {
    pub fn LockBuffer(buffer: Buffer, mode: i32);
    pub fn ReleaseBuffer(buffer: Buffer);
    pub fn heap_hot_search_buffer(
        pointer: ItemPointer,
        table: Relation,
        buffer: Buffer,
        snapshot: Snapshot,
        row: HeapTuple,
        all_dead: *mut bool,
        is_first: bool,
    ) -> bool;
    pub fn HeapTupleSatisfiesVisibility(row: HeapTuple, snapshot: Snapshot, buffer: Buffer) -> bool;
    pub fn HeapCheckForSerializableConflictOut(
        is_visible: bool,
        table: Relation,
        row: HeapTuple,
        buffer: Buffer,
        snapshot: Snapshot,
    );
    pub fn ExecStoreBufferHeapTuple(
        row: HeapTuple,
        slot: *mut TupleTableSlot,
        buffer: Buffer,
    ) -> *mut TupleTableSlot;
    pub fn ExecStorePinnedBufferHeapTuple(
        row: HeapTuple,
        slot: *mut TupleTableSlot,
        buffer: Buffer,
    ) -> *mut TupleTableSlot;

    pub fn MemoryContextReset(context: MemoryContext);

    /// It raises no error for a column that the slot has, and so needs no guard at all.
    pub fn slot_getsomeattrs_int(slot: *mut TupleTableSlot, columns: i32);
}
