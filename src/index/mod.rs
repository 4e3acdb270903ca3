//! The index access methods. They share every callback; [`METHODS`] holds what differs.

mod build;
mod distance;
mod errors;
mod options;
mod scan;
mod write;

pub use build::{phase_number, read_value};
pub use distance::Distance;
pub use errors::{OrRaise, run_on};
pub use options::define as define_options;

use crate::nodes::new_node;
use crate::settings::{HNSW_EF_SEARCH, IVFFLAT_PROBES, IVFPQ_PROBES, TARGET_RECALL};
use crate::storage::Buffers;
use pgrx::pg_sys::{self, Oid};
use pgrx::{GucSetting, pg_guard};
use std::ffi::{CStr, CString};
use std::ptr::fn_addr_eq;
use std::rc::Rc;
use vector_ann_search::index::{Effort, Index, MethodId};

/// What pgvector gives an `ivfflat` index that names no number.
const PGVECTOR_LISTS: u32 = 100;

pub struct AccessMethod {
    id: MethodId,
    /// The setting that, if not zero, takes over from the target recall.
    knob: &'static GucSetting<i32>,
    options: &'static [options::IndexOption],
}

static METHODS: [AccessMethod; 3] = [
    AccessMethod {
        id: MethodId::Ivfpq,
        knob: &IVFPQ_PROBES,
        options: &[options::LISTS, options::CODE_BYTES, options::ROTATION, options::REFINE],
    },
    // pgvector's name for its inverted index.
    AccessMethod { id: MethodId::Ivfpq, knob: &IVFFLAT_PROBES, options: &[options::LISTS] },
    AccessMethod {
        id: MethodId::Hnsw,
        knob: &HNSW_EF_SEARCH,
        options: &[options::M, options::EF_CONSTRUCTION],
    },
];

sql_functions! {
    fn ivfpq_handler() -> *mut pg_sys::IndexAmRoutine { routine(0) }
    fn ivfflat_handler() -> *mut pg_sys::IndexAmRoutine { routine(1) }
    fn hnsw_handler() -> *mut pg_sys::IndexAmRoutine { routine(2) }
}

fn routine(method: usize) -> *mut pg_sys::IndexAmRoutine {
    let routine = new_node::<pg_sys::IndexAmRoutine>();
    (routine.amcanorderbyop, routine.amoptionalkey, routine.amusemaintenanceworkmem) = (true, true, true);
    routine.ambuild = Some(build::build);
    routine.ambuildempty = Some(build::build_empty);
    routine.ambuildphasename = Some(build::phase_name);
    routine.aminsert = Some(write::insert);
    routine.ambulkdelete = Some(write::bulk_delete);
    routine.amvacuumcleanup = Some(write::clean_up);
    routine.amcostestimate = Some(scan::estimate_cost);
    routine.amoptions = Some(options::PARSERS[method]);
    routine.amvalidate = Some(validate);
    routine.ambeginscan = Some(scan::begin);
    routine.amrescan = Some(scan::rescan);
    routine.amgettuple = Some(scan::next);
    routine.amendscan = Some(scan::end);
    routine
}

/// An operator class is one of our distances as its ordering operator, and nothing else.
#[pg_guard]
unsafe extern "C-unwind" fn validate(class: Oid) -> bool {
    // SAFETY: catalog look-ups.
    unsafe {
        Distance::of_family(pg_sys::get_opclass_family(class), pg_sys::get_opclass_input_type(class))
            .is_some()
    }
}

/// An open index of one of our methods.
#[derive(Clone, Copy)]
pub struct IndexRelation {
    pub relation: pg_sys::Relation,
    method: &'static AccessMethod,
}

impl IndexRelation {
    /// # Safety
    /// `relation` is open and locked for as long as the result, or anything opened from it, is used.
    pub unsafe fn new(relation: pg_sys::Relation) -> Option<IndexRelation> {
        // SAFETY: the caller's promise; only an index has a routine.
        let routine = unsafe { (*relation).rd_indam.as_ref()? };
        let is_its_parser =
            |parser: &options::Parser| routine.amoptions.is_some_and(|its| fn_addr_eq(its, *parser));
        Some(IndexRelation { relation, method: &METHODS[options::PARSERS.iter().position(is_its_parser)?] })
    }

    /// # Safety
    /// As for [`IndexRelation::new`], in one of our methods' callbacks.
    unsafe fn own(relation: pg_sys::Relation) -> IndexRelation {
        // SAFETY: the caller's promise.
        unsafe { IndexRelation::new(relation) }.expect("the index is ours")
    }

    /// For messages.
    pub fn name(self) -> String {
        crate::error::shown(&self.name_as_stored())
    }

    pub fn name_as_stored(self) -> CString {
        // SAFETY: the index is open, and a name ends in a zero byte.
        unsafe { CStr::from_ptr((*(*self.relation).rd_rel).relname.data.as_ptr()) }.to_owned()
    }

    pub fn distance(self) -> Distance {
        // SAFETY: the index is open, and has one column.
        let (family, input) = unsafe { (*(*self.relation).rd_opfamily, *(*self.relation).rd_opcintype) };
        Distance::of_family(family, input).unwrap_or_else(|| {
            raise!(ERRCODE_INVALID_OBJECT_DEFINITION, "the operator class of index \"{}\" has no distance", self.name();
                hint: "Use one of the extension's operator classes, such as vector_l2_ops.")
        })
    }

    /// `ivfflat` on bits is a graph: lists would hold a byte for each bit, and could not take 64,000 of them.
    fn algorithm(self) -> MethodId {
        // SAFETY: the index is open, and has one column.
        if unsafe { *(*self.relation).rd_opcintype } == pg_sys::BITOID {
            MethodId::Hnsw
        } else {
            self.method.id
        }
    }

    pub fn has_lists(self) -> bool {
        self.algorithm() == MethodId::Ivfpq
    }

    pub fn buffers(self) -> Buffers {
        // SAFETY: the promise made to `new`.
        unsafe { Buffers::new(self.relation) }
    }

    pub fn open(self) -> Index {
        self.guard(|| Index::open(Rc::new(self.buffers()))).or_raise(self)
    }

    /// What the settings ask of a search; `None` is exact.
    pub fn effort(self) -> Option<Effort> {
        let target = TARGET_RECALL.get() as f32;
        let recall = match self.method.knob.get() {
            0 => target,
            // A graph has no lists to probe. Its misses fall as theirs would, and to none at the last list.
            probes if self.algorithm() != self.method.id => {
                let lists = options::of(self).lists.unwrap_or(PGVECTOR_LISTS);
                1.0 - (1.0 - target) * (1.0 - probes as f32 / lists as f32).max(0.0).powi(6)
            }
            manual => return Some(Effort::Manual(manual as u32)),
        };
        (recall < 1.0).then_some(Effort::Recall(recall))
    }

    /// # Safety
    /// `snapshot` is the search's.
    pub unsafe fn note_scan(self, snapshot: pg_sys::Snapshot) {
        // SAFETY: the index is open.
        unsafe { crate::storage::note_scan(self.relation, snapshot) };
    }
}
