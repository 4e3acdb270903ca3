//! A side's keys as the 64-bit numbers that the join carries about.
//!
//! A small value is its own number. Any other is kept in a spool, and its number says where.

use super::select::{Select, columns, type_name};
use crate::index::OrRaise;
use crate::nodes::in_context;
use pgrx::pg_sys::{self, Datum};
use std::cell::RefCell;
use vector_ann_search::Tid;
use vector_ann_search::job::Job;
use vector_ann_search::join::Key;
use vector_ann_search::spool::Spool;
use zerocopy::{FromBytes, IntoBytes};

/// Added to a small value, so that numbers sort as integer keys do.
const BIAS: i64 = 1 << 62;
const SPOOLED: u64 = 1 << 63;
const NULL: u64 = u64::MAX;

pub struct Keys<'a> {
    len: i16,
    by_value: bool,
    /// Each value's length in a word, and then its bytes, padded to whole words.
    spool: RefCell<Spool<'a>>,
}

impl<'a> Keys<'a> {
    pub fn new(side: &Select, job: &'a Job) -> Keys<'a> {
        let (mut len, mut by_value) = (0, false);
        // SAFETY: a catalog look-up.
        unsafe { pg_sys::get_typlenbyval(side.key_type, &mut len, &mut by_value) };
        Keys { len, by_value, spool: RefCell::new(Spool::new(job.host, 8, job.memory / 16)) }
    }

    /// # Safety
    /// `value` has the side's key type. A copy of it may be left in the current memory context.
    #[inline]
    pub unsafe fn number(&self, value: Option<Datum>) -> Key {
        let Some(value) = value else { return Tid(NULL) };
        if self.by_value && (-BIAS..BIAS).contains(&(value.value() as i64)) {
            return Tid((value.value() as i64 + BIAS) as u64);
        }
        let word = value.value();
        // SAFETY: the caller's promise; the type's length says how to measure the value.
        let bytes = unsafe {
            match self.len {
                _ if self.by_value => word.as_bytes(),
                -1 => {
                    let whole = pg_sys::pg_detoast_datum(value.cast_mut_ptr());
                    std::slice::from_raw_parts(whole.cast(), pgrx::varsize_any(whole))
                }
                -2 => std::ffi::CStr::from_ptr(value.cast_mut_ptr()).to_bytes_with_nul(),
                len => std::slice::from_raw_parts(value.cast_mut_ptr(), len as usize),
            }
        };
        let mut words = vec![bytes.len() as u64; 1 + bytes.len().div_ceil(8)];
        words[1..].as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        let mut spool = self.spool.borrow_mut();
        let start = spool.len() as u64;
        spool.extend(words.as_bytes()).or_raise(None);
        Tid(SPOOLED | start)
    }

    #[inline]
    pub fn with_value<T>(&self, key: Key, read: impl FnOnce(Option<Datum>) -> T) -> T {
        match key.0 {
            NULL => read(None),
            small @ ..SPOOLED => read(Some((small as i64 - BIAS).into())),
            spooled => {
                let (spool, start) = (self.spool.borrow(), (spooled - SPOOLED) as usize + 1);
                let len =
                    u64::read_from_bytes(&spool.read(start - 1..start).or_raise(None)).unwrap_or(0) as usize;
                let mut words = vec![0u64; len.div_ceil(8)];
                words
                    .as_mut_bytes()
                    .copy_from_slice(&spool.read(start..start + len.div_ceil(8)).or_raise(None));
                read(Some(if self.by_value { words[0].into() } else { words.as_ptr().into() }))
            }
        }
    }
}

/// Tells whether a query and a target have the same key. Two NULLs are the same.
pub struct Equality {
    is_integer: bool,
    function: *mut pg_sys::FmgrInfo,
    collation: pg_sys::Oid,
    context: pg_sys::MemoryContext,
}

impl Equality {
    pub fn new(queries: &Select, targets: &Select) -> Equality {
        // SAFETY: catalog look-ups. The type cache's entries last as long as the backend.
        unsafe {
            let common = [[queries, targets], [targets, queries]]
                .into_iter()
                .find(|[from, to]| pg_sys::IsBinaryCoercible(from.key_type, to.key_type));
            let entry = common.map(|[_, to]| {
                &mut *pg_sys::lookup_type_cache(to.key_type, pg_sys::TYPECACHE_EQ_OPR_FINFO as i32)
            });
            let Some(entry) = entry.filter(|entry| entry.eq_opr != pg_sys::InvalidOid) else {
                raise!(ERRCODE_DATATYPE_MISMATCH, "keys of types {} and {} cannot be tested for equality",
                    type_name(queries.key_type), type_name(targets.key_type);
                    hint: "To leave out a row's own key, both sides need keys of one type that has an = operator.");
            };
            let own = pg_sys::exprCollation((*columns(targets.query)[0]).expr.cast());
            Equality {
                is_integer: targets.key_type == pg_sys::INT8OID,
                function: &raw mut entry.eq_opr_finfo,
                collation: if own == pg_sys::InvalidOid { entry.typcollation } else { own },
                context: (*pg_sys::CreateStandaloneExprContext()).ecxt_per_tuple_memory,
            }
        }
    }

    #[inline]
    pub fn holds(&self, (queries, query): (&Keys, Key), (targets, target): (&Keys, Key)) -> bool {
        queries.with_value(query, |query| {
            targets.with_value(target, |target| match query.zip(target).filter(|_| !self.is_integer) {
                None => query == target,
                // SAFETY: the function takes two keys, and nothing that it allocates is kept.
                Some((query, target)) => unsafe {
                    pg_sys::MemoryContextReset(self.context);
                    let _context = in_context(self.context);
                    pg_sys::FunctionCall2Coll(self.function, self.collation, query, target).value() != 0
                },
            })
        })
    }
}
