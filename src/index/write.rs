//! INSERT and VACUUM.

use super::build::read_value;
use super::{IndexRelation, OrRaise};
use crate::error::keeping_errors_whole;
use crate::fmgr::guarded;
use crate::nodes::{in_context, owned_by_context};
use crate::storage::{IndexedValues, Work, item_pointer, tid_of, with_job};
use crate::types::Kind;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Datum, IndexBulkDeleteResult, IndexVacuumInfo};
use std::ffi::c_void;
use std::rc::Rc;
use vector_ann_search::Tid;
use vector_ann_search::index::Index;

/// What a statement keeps from one row to the next.
struct Inserter {
    index: Index,
    kind: Kind,
}

#[pg_guard]
#[expect(clippy::too_many_arguments, reason = "the signature is PostgreSQL's")]
pub unsafe extern "C-unwind" fn insert(
    index: pg_sys::Relation,
    values: *mut Datum,
    nulls: *mut bool,
    pointer: pg_sys::ItemPointer,
    _table: pg_sys::Relation,
    _unique: pg_sys::IndexUniqueCheck::Type,
    _is_unchanged: bool,
    info: *mut pg_sys::IndexInfo,
) -> bool {
    // SAFETY: the index is open for as long as `info` is used, whose cache is null or set here.
    unsafe {
        let index = IndexRelation::own(index);
        if (*info).ii_AmCache.is_null() {
            let inserter = Inserter { index: index.open(), kind: index.distance().kind };
            let _context = in_context((*info).ii_Context);
            (*info).ii_AmCache = owned_by_context(inserter).cast();
        }
        let inserter = &mut *(*info).ii_AmCache.cast::<Inserter>();
        let value = (!*nulls).then(|| read_value(inserter.kind, *values));
        index.guard(|| inserter.index.insert(tid_of(*pointer), value.as_ref())).or_raise(index);
    }
    false
}

/// # Safety
/// `info` is VACUUM's, and `result` is null or from an earlier call.
unsafe fn vacuuming<'a>(
    info: *mut IndexVacuumInfo,
    result: *mut IndexBulkDeleteResult,
) -> (IndexRelation, Index, &'a mut IndexBulkDeleteResult) {
    // SAFETY: the caller's promise; zeros are an empty result.
    unsafe {
        let relation = IndexRelation::own((*info).index);
        let index = Index::open(Rc::new(relation.buffers().for_vacuum((*info).strategy))).or_raise(relation);
        let fresh = || &mut *pg_sys::palloc0(size_of::<IndexBulkDeleteResult>()).cast();
        (relation, index, result.as_mut().unwrap_or_else(fresh))
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn bulk_delete(
    info: *mut IndexVacuumInfo,
    result: *mut IndexBulkDeleteResult,
    callback: pg_sys::IndexBulkDeleteCallback,
    state: *mut c_void,
) -> *mut IndexBulkDeleteResult {
    // SAFETY: the arguments are VACUUM's, and its callback is guarded as pgrx guards its own bindings.
    unsafe {
        let ((relation, index, result), callback) =
            (vacuuming(info, result), callback.expect("there is a callback"));
        let mut is_dead = |tid: Tid| {
            tid.is_valid() && pg_sys::ffi::pg_guard_ffi_boundary(|| callback(&mut item_pointer(tid), state))
        };
        let tally = relation
            .guard(|| with_job(Work::Vacuum, |job| index.delete(&mut is_dead, job)))
            .or_raise(relation);
        result.tuples_removed += tally.removed as f64;
        result
    }
}

pub unsafe extern "C-unwind" fn clean_up(
    info: *mut IndexVacuumInfo,
    result: *mut IndexBulkDeleteResult,
) -> *mut IndexBulkDeleteResult {
    // SAFETY: the arguments are VACUUM's.
    let clean_up = || unsafe {
        if (*info).analyze_only {
            return result;
        }
        let (relation, index, result) = vacuuming(info, result);
        let table = IndexedValues::new(relation.relation, relation.distance().kind);
        let maintain =
            || with_job(Work::Vacuum, |job| index.maintain(&table, job)).and_then(|()| index.facts());
        let facts = relation.guard(maintain).or_raise(relation);
        result.num_index_tuples = facts.rows as f64;
        result.num_pages = index.store().page_count();
        result.pages_free = facts.pages.iter().find(|part| part.0 == "free").map_or(0, |part| part.1 as u32);
        result.pages_deleted = result.pages_free;
        result
    };
    guarded(|| keeping_errors_whole(clean_up))
}
