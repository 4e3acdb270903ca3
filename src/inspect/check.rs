//! `vector_ann_check`.

use super::{return_rows, with_index};
use crate::fmgr::Call;
use crate::index::{IndexRelation, OrRaise, read_value};
use crate::storage::{Detoaster, item_pointer, tid_of};
use crate::types::Kind;
use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{IntoDatum, pg_guard};
use std::collections::BTreeSet;
use std::ffi::c_void;
use std::rc::Rc;
use vector_ann_search::index::{Entries, Fault, Index, check_pages};

/// More would tell no more, and they are kept in memory.
const MOST_FAULTS: usize = 100_000;

sql_functions! {
    fn check(index: Oid, call: Call) -> Datum {
        // SAFETY: the index is the table's, and both are open.
        let faults = with_index(index, |relation, table| unsafe { find_faults(relation, table) });
        let row = |fault| match fault {
            Fault::Page(block, problem) => [(block as i64).into_datum(), None, problem.into_datum()],
            Fault::Row(tid, problem) => [None, item_pointer(tid).into_datum(), problem.into_datum()],
        };
        // SAFETY: the function returns a bigint, a tid and text.
        unsafe { return_rows(call, faults.into_iter().map(row)) }
    }
}

struct Comparison<'a> {
    entries: Entries<'a>,
    faults: &'a mut BTreeSet<Fault>,
    kind: Kind,
    detoaster: Detoaster,
}

/// # Safety
/// `table` is open, and is the index's.
unsafe fn find_faults(relation: IndexRelation, table: pg_sys::Relation) -> BTreeSet<Fault> {
    let store = Rc::new(relation.buffers());
    let mut faults = check_pages(store.clone()).or_raise(relation);
    let mut first = Some(0);
    // SAFETY: the caller's promise. The build's scan ends `scan`, and `comparison` outlives it.
    unsafe {
        // Whatever this snapshot sees was in the index before the index is read, even where the transaction's
        // own is older than the index.
        let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
        let index = Index::open(store).ok();
        if index.as_ref().is_some_and(|index| index.metric() != relation.distance().metric) {
            faults.insert(Fault::Page(0, "its metric is not that of the operator class"));
        }
        while let Some((index, page)) = index.as_ref().zip(first) {
            let entries = match Entries::read(index, page, (pg_sys::maintenance_work_mem as usize) << 10) {
                Ok(entries) => entries,
                Err(error) => {
                    faults.insert(Fault::of(error).or_raise(relation));
                    break;
                }
            };
            let pages = pg_sys::RelationGetNumberOfBlocksInFork(table, pg_sys::ForkNumber::MAIN_FORKNUM);
            faults.extend(entries.strays(pages).take(MOST_FAULTS.saturating_sub(faults.len())));
            first = entries.rest();

            let (kind, detoaster) = (relation.distance().kind, Detoaster::new());
            let mut comparison = Comparison { entries, faults: &mut faults, kind, detoaster };
            let state = (&raw mut comparison).cast();
            let info = pg_sys::BuildIndexInfo(relation.relation);
            (*info).ii_Concurrent = true;
            let scan = pg_sys::table_beginscan(table, snapshot, 0, std::ptr::null_mut());
            pg_sys::table_index_build_scan(
                table,
                relation.relation,
                info,
                true,
                false,
                Some(compare),
                state,
                scan,
            );
            comparison.detoaster.close();
        }
        pg_sys::UnregisterSnapshot(snapshot);
    }
    faults
}

#[pg_guard]
unsafe extern "C-unwind" fn compare(
    _index: pg_sys::Relation,
    pointer: pg_sys::ItemPointer,
    values: *mut Datum,
    nulls: *mut bool,
    _is_alive: bool,
    state: *mut c_void,
) {
    // SAFETY: `state` is what `find_faults` passed, and the arrays have one column.
    unsafe {
        let state = &mut *state.cast::<Comparison>();
        let value = (!*nulls).then(|| read_value(state.kind, state.detoaster.fetch(*values)));
        let fault = state.entries.compare(tid_of(*pointer), value.as_ref());
        state.faults.extend(fault.filter(|_| state.faults.len() < MOST_FAULTS));
    }
}
