//! The `WITH` options. They are read when an index is built, so a change takes effect at the next REINDEX.

use super::{IndexRelation, METHODS};
use pgrx::pg_sys::{self, Datum};
use std::ffi::CStr;
use std::sync::OnceLock;
use vector_ann_search::hnsw;
use vector_ann_search::index::Options;
use vector_ann_search::ivfpq::MAX_LISTS;
use vector_ann_search::ivfpq::quantizer::MAX_CODE_BYTES;

pub struct IntegerOption {
    name: &'static CStr,
    purpose: &'static CStr,
    range: (u32, u32),
    field: fn(&mut Options) -> &mut Option<u32>,
}

pub const LISTS: IntegerOption = IntegerOption {
    name: c"lists",
    purpose: c"Number of lists",
    range: (1, MAX_LISTS),
    field: |all| &mut all.lists,
};
pub const CODE_BYTES: IntegerOption = IntegerOption {
    name: c"code_bytes",
    purpose: c"Size of a row's product code",
    range: (2, MAX_CODE_BYTES),
    field: |all| &mut all.code_bytes,
};
pub const M: IntegerOption = IntegerOption {
    name: c"m",
    purpose: c"Half the number of edges that a node can have",
    range: (*hnsw::M.start(), *hnsw::M.end()),
    field: |all| &mut all.m,
};
pub const EF_CONSTRUCTION: IntegerOption = IntegerOption {
    name: c"ef_construction",
    purpose: c"Number of candidates for a node's edges",
    range: (*hnsw::EF_CONSTRUCTION.start(), *hnsw::EF_CONSTRUCTION.end()),
    field: |all| &mut all.ef_construction,
};

pub type Parser = unsafe extern "C-unwind" fn(Datum, bool) -> *mut pg_sys::bytea;

/// One for each of `METHODS`. An index's routine is recognized by its parser.
pub static PARSERS: [Parser; METHODS.len()] = [parse::<0>, parse::<1>, parse::<2>];
static KINDS: OnceLock<[pg_sys::relopt_kind::Type; METHODS.len()]> = OnceLock::new();

pub fn define() {
    let define = |method: &super::AccessMethod| {
        // SAFETY: PostgreSQL copies the names. The default, zero, stands for "left out".
        unsafe {
            let (kind, lock) = (pg_sys::add_reloption_kind(), pg_sys::AccessExclusiveLock as i32);
            for IntegerOption { name, purpose, range: (least, most), .. } in method.options {
                pg_sys::add_int_reloption(
                    kind,
                    name.as_ptr(),
                    purpose.as_ptr(),
                    0,
                    *least as i32,
                    *most as i32,
                    lock,
                );
            }
            kind
        }
    };
    KINDS.get_or_init(|| METHODS.each_ref().map(define));
}

/// Parsed options are a length word and then an integer for each option.
unsafe extern "C-unwind" fn parse<const METHOD: usize>(options: Datum, validate: bool) -> *mut pg_sys::bytea {
    let parse = || {
        let element = |(at, option): (usize, &IntegerOption)| {
            let mut element = pg_sys::relopt_parse_elt::default();
            (element.optname, element.offset) = (option.name.as_ptr(), 4 * (at as i32 + 1));
            element.opttype = pg_sys::relopt_type::RELOPT_TYPE_INT;
            element
        };
        let table: Vec<_> = METHODS[METHOD].options.iter().enumerate().map(element).collect();
        let (kind, count) = (KINDS.get().expect("the library is loaded")[METHOD], table.len());
        // SAFETY: the table describes a struct of that size.
        unsafe {
            pg_sys::build_reloptions(options, validate, kind, 4 * (count + 1), table.as_ptr(), count as i32)
        }
        .into()
    };
    crate::fmgr::guarded(parse).cast_mut_ptr()
}

pub fn of(index: IndexRelation) -> Options {
    let mut options = Options::default();
    // SAFETY: the index is open, and its options are null or what `parse` returned.
    unsafe {
        let parsed = (*index.relation).rd_options.cast::<u32>();
        for (at, option) in index.method.options.iter().enumerate().filter(|_| !parsed.is_null()) {
            *(option.field)(&mut options) = Some(*parsed.add(at + 1)).filter(|value| *value > 0);
        }
    }
    options
}
