//! What the algorithms need from PostgreSQL: index pages, table rows, threads and temporary files.

mod buffers;
mod chunk_index;
mod heap;
mod heap_page;
mod heap_scan;
mod job;
mod originals;
mod pins;
mod reserve;
mod row;
mod statistics;
mod temp_file;
mod toast;
mod unguarded;

pub use buffers::Buffers;
pub use heap::{Heap, item_pointer, tid_of};
pub use heap_scan::{FILTER_BYTES, row_bytes};
pub use job::{Work, with_job};
pub use originals::IndexedValues;
pub use reserve::Reserve;
pub use row::Row;
pub use statistics::count_scan;
pub use toast::Detoaster;

unsafe extern "C-unwind" {
    fn PredicateLockRelation(relation: pgrx::pg_sys::Relation, snapshot: pgrx::pg_sys::Snapshot);
}

/// Answers a cancel, and in VACUUM takes the pause that its cost settings ask for. No page may be locked.
#[inline]
fn pause_vacuum() {
    // SAFETY: it may be called from any statement.
    unsafe {
        #[cfg(feature = "pg18")]
        pgrx::pg_sys::vacuum_delay_point(false);
        #[cfg(not(feature = "pg18"))]
        pgrx::pg_sys::vacuum_delay_point();
    }
}

/// Does what starting one of PostgreSQL's scans does: takes SERIALIZABLE's lock, and counts the scan.
///
/// # Safety
/// `relation` is open, and `snapshot` is the scan's.
pub unsafe fn note_scan(relation: pgrx::pg_sys::Relation, snapshot: pgrx::pg_sys::Snapshot) {
    // SAFETY: the caller's promise; the call is guarded as pgrx guards its own bindings.
    unsafe {
        pgrx::pg_sys::ffi::pg_guard_ffi_boundary(|| PredicateLockRelation(relation, snapshot));
        count_scan(relation);
    }
}
