//! The `WITH` options. They are read when an index is built, so a change takes effect at the next REINDEX.

use super::{IndexRelation, METHODS};
use pgrx::pg_sys::{self, Datum};
use std::ffi::CStr;
use std::sync::OnceLock;
use vector_ann_search::hnsw;
use vector_ann_search::index::{Options, RotationChoice};
use vector_ann_search::ivfpq::MAX_LISTS;
use vector_ann_search::ivfpq::quantizer::MAX_CODE_BYTES;

pub struct IndexOption {
    name: &'static CStr,
    purpose: &'static CStr,
    values: Values,
    /// Takes the parsed value.
    set: fn(&mut Options, u32),
}

enum Values {
    /// Zero stands for "left out".
    Range(u32, u32),
    /// It is on by default.
    Switch,
    /// The names, of which the first is the default, and a sentence that lists them.
    Names(&'static [&'static CStr], &'static CStr),
}

fn given(value: u32) -> Option<u32> {
    (value > 0).then_some(value)
}

pub const LISTS: IndexOption = IndexOption {
    name: c"lists",
    purpose: c"Number of lists",
    values: Values::Range(1, MAX_LISTS),
    set: |all, value| all.lists = given(value),
};
pub const CODE_BYTES: IndexOption = IndexOption {
    name: c"code_bytes",
    purpose: c"Size of a row's product code",
    values: Values::Range(2, MAX_CODE_BYTES),
    set: |all, value| all.code_bytes = given(value),
};
pub const ROTATION: IndexOption = IndexOption {
    name: c"rotation",
    purpose: c"Rotation that comes before product codes",
    values: Values::Names(
        &[c"auto", c"fixed", c"learned"],
        c"Valid values are \"auto\", \"fixed\" and \"learned\".",
    ),
    set: |all, at| {
        all.rotation = [RotationChoice::Auto, RotationChoice::Fixed, RotationChoice::Learned][at as usize]
    },
};
pub const REFINE: IndexOption = IndexOption {
    name: c"refine",
    purpose: c"Keeps an int8 code of every row",
    values: Values::Switch,
    set: |all, value| all.is_compact = value == 0,
};
pub const M: IndexOption = IndexOption {
    name: c"m",
    purpose: c"Half the number of edges that a node can have",
    values: Values::Range(*hnsw::M.start(), *hnsw::M.end()),
    set: |all, value| all.m = given(value),
};
pub const EF_CONSTRUCTION: IndexOption = IndexOption {
    name: c"ef_construction",
    purpose: c"Number of candidates for a node's edges",
    values: Values::Range(*hnsw::EF_CONSTRUCTION.start(), *hnsw::EF_CONSTRUCTION.end()),
    set: |all, value| all.ef_construction = given(value),
};

pub type Parser = unsafe extern "C-unwind" fn(Datum, bool) -> *mut pg_sys::bytea;

/// One for each of `METHODS`. An index's routine is recognized by its parser.
pub static PARSERS: [Parser; METHODS.len()] = [parse::<0>, parse::<1>, parse::<2>];
static KINDS: OnceLock<[pg_sys::relopt_kind::Type; METHODS.len()]> = OnceLock::new();

pub fn define() {
    let define = |method: &super::AccessMethod| {
        // SAFETY: PostgreSQL copies an option's name. It keeps the list of its values, which is never freed.
        unsafe {
            let (kind, lock) = (pg_sys::add_reloption_kind(), pg_sys::AccessExclusiveLock as i32);
            for IndexOption { name, purpose, values, .. } in method.options {
                let (name, purpose) = (name.as_ptr(), purpose.as_ptr());
                match values {
                    Values::Range(least, most) => {
                        pg_sys::add_int_reloption(kind, name, purpose, 0, *least as i32, *most as i32, lock)
                    }
                    Values::Switch => pg_sys::add_bool_reloption(kind, name, purpose, true, lock),
                    Values::Names(names, detail) => {
                        let names = names.iter().map(|name| name.as_ptr()).chain([std::ptr::null()]);
                        let member =
                            |(string_val, symbol_val)| pg_sys::relopt_enum_elt_def { string_val, symbol_val };
                        let members = names.zip(0..).map(member).collect::<Vec<_>>().leak();
                        pg_sys::add_enum_reloption(
                            kind,
                            name,
                            purpose,
                            members.as_mut_ptr(),
                            0,
                            detail.as_ptr(),
                            lock,
                        );
                    }
                }
            }
            kind
        }
    };
    KINDS.get_or_init(|| METHODS.each_ref().map(define));
}

/// Parsed options are a length word and then a word for each option, which starts as zero.
unsafe extern "C-unwind" fn parse<const METHOD: usize>(options: Datum, validate: bool) -> *mut pg_sys::bytea {
    let parse = || {
        let element = |(at, option): (usize, &IndexOption)| {
            let mut element = pg_sys::relopt_parse_elt::default();
            (element.optname, element.offset) = (option.name.as_ptr(), 4 * (at as i32 + 1));
            element.opttype = match option.values {
                Values::Range(..) => pg_sys::relopt_type::RELOPT_TYPE_INT,
                Values::Switch => pg_sys::relopt_type::RELOPT_TYPE_BOOL,
                Values::Names(..) => pg_sys::relopt_type::RELOPT_TYPE_ENUM,
            };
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
    crate::fmgr::guarded::<Datum>(parse).cast_mut_ptr()
}

pub fn of(index: IndexRelation) -> Options {
    let mut options = Options::default();
    // SAFETY: the index is open, and its options are null or what `parse` returned.
    unsafe {
        let parsed = (*index.relation).rd_options.cast::<u32>();
        for (at, option) in index.method.options.iter().enumerate().filter(|_| !parsed.is_null()) {
            (option.set)(&mut options, *parsed.add(at + 1));
        }
    }
    options
}
