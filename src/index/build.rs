//! CREATE INDEX.

use super::{IndexRelation, OrRaise, options};
use crate::error::keeping_errors_whole;
use crate::fmgr::guarded;
use crate::storage::{Detoaster, Work, tid_of, with_job};
use crate::types::Kind;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Datum};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::rc::Rc;
use vector_ann_search::Value;
use vector_ann_search::index::Builder;
use vector_ann_search::job::{Job, Phase};
use vector_ann_search::store::Store;

/// In the order of `Phase`.
const PHASES: [&CStr; 6] =
    [c"reading rows", c"training", c"assigning rows", c"linking", c"writing pages", c"calibrating"];
/// PostgreSQL's own first phase is "initializing".
const FIRST_PHASE: i64 = 2;

pub fn phase_number(phase: Phase) -> i64 {
    FIRST_PHASE + phase as i64
}

pub extern "C-unwind" fn phase_name(number: i64) -> *mut c_char {
    let name = usize::try_from(number.wrapping_sub(FIRST_PHASE)).ok().and_then(|at| PHASES.get(at));
    name.map_or(null_mut(), |name| name.as_ptr().cast_mut())
}

/// The value of an index's column.
///
/// # Safety
/// `datum` is of that kind.
pub unsafe fn read_value(kind: Kind, datum: Datum) -> Value<'static> {
    // SAFETY: the caller's promise.
    let value = unsafe { kind.value(datum) };
    let (found, most) = (value.dimensions(), value.max_dimensions());
    if !(1..=most).contains(&found) {
        raise!(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "this index takes 1 to {most} dimensions, not {found}");
    }
    value
}

struct Reader<'a> {
    index: IndexRelation,
    job: &'a Job<'a>,
    builder: Builder<'a>,
    kind: Kind,
    detoaster: Detoaster,
    rows: usize,
}

#[pg_guard]
unsafe extern "C-unwind" fn add_row(
    _index: pg_sys::Relation,
    pointer: pg_sys::ItemPointer,
    values: *mut Datum,
    nulls: *mut bool,
    _is_alive: bool,
    reader: *mut c_void,
) {
    // SAFETY: `reader` is what `build` passed, and the arrays have one column.
    unsafe {
        let reader = &mut *reader.cast::<Reader>();
        let value = (!*nulls).then(|| read_value(reader.kind, reader.detoaster.fetch(*values)));
        reader.builder.add(tid_of(*pointer), value.as_ref()).or_raise(reader.index);
        if reader.rows.is_multiple_of(1024) {
            reader.job.host.progress(Phase::Reading, reader.rows, 0);
        }
        reader.rows += 1;
    }
}

fn new_builder<'a>(index: IndexRelation, store: Rc<dyn Store>, job: &'a Job) -> Builder<'a> {
    Builder::new(store, index.algorithm(), index.distance().metric, options::of(index), job)
}

pub unsafe extern "C-unwind" fn build(
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    info: *mut pg_sys::IndexInfo,
) -> *mut pg_sys::IndexBuildResult {
    // SAFETY: both relations are open, and `reader` outlives the scan that calls back with it.
    let build = |job: &Job| unsafe {
        let index = IndexRelation::own(index);
        let (builder, kind) = (new_builder(index, Rc::new(index.buffers()), job), index.distance().kind);
        let mut reader = Reader { index, job, builder, kind, detoaster: Detoaster::new(), rows: 0 };
        let state = (&raw mut reader).cast();
        // Starting where another scan is would make the index differ from one build to the next.
        let rows = pg_sys::table_index_build_scan(
            table,
            index.relation,
            info,
            false,
            true,
            Some(add_row),
            state,
            null_mut(),
        );
        reader.detoaster.close();
        reader.builder.finish().or_raise(index);
        let result = pg_sys::palloc(size_of::<pg_sys::IndexBuildResult>()).cast::<pg_sys::IndexBuildResult>();
        result.write(pg_sys::IndexBuildResult { heap_tuples: rows, index_tuples: reader.rows as f64 });
        result
    };
    guarded(|| keeping_errors_whole(|| with_job(Work::Build, build)))
}

/// Writes what an unlogged index becomes after a crash.
#[pg_guard]
pub unsafe extern "C-unwind" fn build_empty(index: pg_sys::Relation) {
    // SAFETY: the index is open, and has an init fork.
    unsafe {
        let index = IndexRelation::own(index);
        let store = Rc::new(index.buffers().on_init_fork());
        new_builder(index, store.clone(), &Job::small()).finish().or_raise(index);
        pg_sys::log_newpage_range(
            index.relation,
            pg_sys::ForkNumber::INIT_FORKNUM,
            0,
            store.page_count(),
            true,
        );
    }
}
