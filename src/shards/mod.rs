//! Searches and joins of a table that lies on several servers.
//!
//! Citus and postgres_fdw own the connections, credentials and remote transactions. So a shard sees this
//! transaction's writes, and an error or a cancel is cleaned up as for any other query of theirs.
//!
//! | | postgres_fdw | Citus |
//! |---|---|---|
//! | a search | [`search`] asks each shard for the LIMIT's rows | Citus does that, and [`citus`] adds the settings |
//! | a join | [`join`], through [`foreign`] | [`join`], through [`citus`] |

pub mod citus;
pub mod foreign;
pub mod join;
pub mod naming;
pub mod search;
pub mod settings;

use crate::fmgr::exported_name;
use crate::nodes::{Tagged, binary_call, bytes, contains, downcast, items};
use pgrx::PgMemoryContexts;
use pgrx::pg_sys::{self, Node, Oid};
use std::cell::RefCell;
use std::ffi::CString;
use std::mem::ManuallyDrop;

pub fn install() {
    search::METHODS.register();
    citus::install();
}

/// The extension's function `vector_ann_<name>`, in whichever schema it is.
fn own_function(name: &str) -> Option<Oid> {
    let (full_name, none) = (c_string(format!("vector_ann_{name}")), pg_sys::Datum::null());
    // SAFETY: the cache's members are rows of `pg_proc`, which start with their OID.
    let namesakes: Vec<Oid> = unsafe {
        let cache = pg_sys::SysCacheIdentifier::PROCNAMEARGSNSP as i32;
        let list = pg_sys::SearchSysCacheList(cache, 1, full_name.as_ptr().into(), none, none);
        let members = (*list).members.as_slice((*list).n_members as usize).iter();
        let oids =
            members.map(|member| *pg_sys::GETSTRUCT(&raw mut (**member).tuple).cast::<Oid>()).collect();
        pg_sys::ReleaseCatCacheList(list);
        oids
    };
    namesakes.into_iter().find(|function| exported_name(*function).is_some_and(|own| own == name))
}

/// A function's name with its schema, quoted.
fn qualified_name(function: Oid) -> Vec<u8> {
    // SAFETY: catalog look-ups of a function that exists.
    unsafe {
        let schema = pg_sys::get_namespace_name(pg_sys::get_func_namespace(function));
        bytes(pg_sys::quote_qualified_identifier(schema, pg_sys::get_func_name(function))).to_vec()
    }
}

/// # Safety
/// `value` is of that type, and lasts as long as the result.
unsafe fn constant(type_oid: Oid, value: Option<pg_sys::Datum>) -> *mut Node {
    // SAFETY: the caller's promise.
    unsafe {
        let node = pg_sys::makeNullConst(type_oid, -1, pg_sys::get_typcollation(type_oid));
        ((*node).constvalue, (*node).constisnull) = (value.unwrap_or(pg_sys::Datum::null()), value.is_none());
        node.cast()
    }
}

fn text_constant(text: &[u8]) -> *mut Node {
    // SAFETY: PostgreSQL copies the bytes, and refuses too many.
    unsafe {
        let len = i32::try_from(text.len()).unwrap_or(i32::MAX / 2);
        constant(pg_sys::TEXTOID, Some(pg_sys::cstring_to_text_with_len(text.as_ptr().cast(), len).into()))
    }
}

/// Every node of an expression.
///
/// # Safety
/// `tree` is null, an expression or a list of them.
unsafe fn parts(tree: *mut Node) -> Vec<*mut Node> {
    let all = RefCell::new(Vec::new());
    // SAFETY: the caller's promise.
    unsafe { contains(tree, &|part| (all.borrow_mut().push(part), false).1) };
    all.into_inner()
}

/// # Safety
/// As for [`parts`].
unsafe fn parts_of<T: Tagged>(tree: *mut Node) -> Vec<*mut T> {
    // SAFETY: the caller's promise.
    unsafe { parts(tree).into_iter().filter_map(|part| downcast(part).map(std::ptr::from_mut)).collect() }
}

/// # Safety
/// `expression` is a node.
unsafe fn is_distance(expression: *mut Node) -> bool {
    // SAFETY: the caller's promise.
    unsafe { binary_call(expression) }
        .filter(|(function, _)| function.to_u32() >= pg_sys::FirstNormalObjectId)
        .and_then(|(function, _)| exported_name(function))
        .is_some_and(|name| name.ends_with("_distance") || name.ends_with("_inner_product"))
}

/// # Safety
/// `query` is a query.
unsafe fn sorts_by_distance(query: &pg_sys::Query) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        items::<pg_sys::TargetEntry>(query.targetList)
            .filter(|column| (**column).ressortgroupref != 0)
            .any(|column| contains((*column).expr.cast(), &|node| is_distance(node)))
    }
}

/// Runs `print` under settings with which values and names read back the same in any session.
fn portably<T>(print: impl FnOnce() -> T) -> T {
    let settings = [
        (c"datestyle", c"ISO"),
        (c"intervalstyle", c"postgres"),
        (c"extra_float_digits", c"3"),
        (c"standard_conforming_strings", c"on"),
        (c"search_path", c"pg_catalog, pg_temp"),
    ];
    // SAFETY: this is how a function's SET clause works. After an error, the transaction puts them back.
    unsafe {
        let level = pg_sys::NewGUCNestLevel();
        for (name, value) in settings {
            let (context, source) = (pg_sys::GucContext::PGC_USERSET, pg_sys::GucSource::PGC_S_SESSION);
            let action = pg_sys::GucAction::GUC_ACTION_SAVE;
            pg_sys::set_config_option(name.as_ptr(), value.as_ptr(), context, source, action, true, 0, false);
        }
        let printed = print();
        pg_sys::AtEOXact_GUC(true, level);
        printed
    }
}

/// SQL that PostgreSQL has printed [`portably`], with each string as `E'...'`. A backslash in that form
/// means the same whatever the shard's `standard_conforming_strings` is.
fn with_escaped_strings(printed: &[u8]) -> Vec<u8> {
    let (mut sql, mut open_quote) = (Vec::with_capacity(printed.len() + 16), None);
    for &byte in printed {
        match (open_quote, byte) {
            (None, b'\'' | b'"') => {
                // A doubled quote goes on with the string that it seemed to end.
                sql.extend((byte == b'\'' && sql.last() != Some(&b'\'')).then_some(b'E'));
                open_quote = Some(byte);
            }
            (Some(b'\''), b'\\') => sql.push(b'\\'),
            (Some(quote), _) if quote == byte => open_quote = None,
            _ => {}
        }
        sql.push(byte);
    }
    sql
}

/// Runs `work` with a memory context that is freed afterwards. After an error, its parent frees it, once the
/// engines have cleaned up.
fn with_memory<T>(work: impl FnOnce(pg_sys::MemoryContext) -> T) -> T {
    let memory = ManuallyDrop::new(PgMemoryContexts::new("vector_ann shards"));
    let result = work(memory.value());
    drop(ManuallyDrop::into_inner(memory));
    result
}

fn c_string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).expect("PostgreSQL's strings have no zero byte")
}
