//! One side of the join: the user's SELECT, parsed, checked and planned.
//!
//! Its text goes to PostgreSQL's parser as it is. Privileges, row security and the snapshot are the
//! executor's to apply, just as if the SELECT had been run alone.

use super::arguments::Side;
use super::table::Format;
use crate::error::{amending_errors, append, shown};
use crate::nodes::{Changed, contains, copy, downcast, items};
use crate::types::Kind;
use pgrx::pg_sys::{self, NodeTag, Oid, TargetEntry};
use std::ffi::CStr;
use std::ptr::null_mut;
use vector_ann_search::codec::Metric;
use vector_ann_search::join::Layout;

const EXAMPLE: &str =
    "Each side yields a key and then a vector, as in 'SELECT id, embedding FROM items WHERE year = 2010'.";

pub struct Select<'a> {
    name: &'static str,
    pub text: &'a CStr,
    /// After rewriting, so with views and row security in it.
    pub query: *mut pg_sys::Query,
    /// Without its domain, and `bigint` for any integer.
    pub key_type: Oid,
    pub format: Format,
}

/// # Safety
/// `query` is a SELECT.
pub unsafe fn columns(query: *mut pg_sys::Query) -> Vec<*mut TargetEntry> {
    // SAFETY: the caller's promise.
    unsafe { items::<TargetEntry>((*query).targetList).filter(|column| !(**column).resjunk).collect() }
}

pub fn type_name(type_oid: Oid) -> String {
    // SAFETY: a catalog look-up that returns a string.
    shown(unsafe { CStr::from_ptr(pg_sys::format_type_be(type_oid)) })
}

/// Says which argument a parser's error is about. Its position is in that text, and not in the statement.
fn naming_argument<T>(name: &str, text: &CStr, parse: impl FnOnce() -> T) -> T {
    let amend = |report: &mut pg_sys::ErrorData| {
        // SAFETY: it is one of a report's texts.
        unsafe {
            append(&mut report.detail, b"\n", &[b"In ", name.as_bytes(), b": ", text.to_bytes()].concat())
        };
        if report.cursorpos > 0 {
            report.internalpos = std::mem::take(&mut report.cursorpos);
            report.internalquery = text.as_ptr().cast_mut();
        }
    };
    amending_errors(amend, parse)
}

/// The one SELECT that the argument `name` must be, which only reads, after rewriting.
pub fn parse_select(name: &str, text: &CStr, example: &str) -> *mut pg_sys::Query {
    let refuse =
        |cause: &str| -> ! { raise!(ERRCODE_INVALID_PARAMETER_VALUE, "{name} {cause}"; hint: "{example}") };
    // SAFETY: each step takes what the one before returned.
    unsafe {
        if !text
            .to_bytes()
            .trim_ascii()
            .iter()
            .any(|byte| byte.is_ascii_whitespace() || b"(*'".contains(byte))
        {
            refuse("must be a SELECT, not a name");
        }
        let statements: Vec<_> =
            items::<pg_sys::RawStmt>(naming_argument(name, text, || pg_sys::pg_parse_query(text.as_ptr())))
                .collect();
        let statement = match statements[..] {
            [one] if (*(*one).stmt).type_ == NodeTag::T_SelectStmt => one,
            _ => refuse("must be one SELECT"),
        };
        let queries = naming_argument(name, text, || {
            pg_sys::pg_analyze_and_rewrite_fixedparams(statement, text.as_ptr(), null_mut(), 0, null_mut())
        });
        match items::<pg_sys::Query>(queries).collect::<Vec<_>>()[..] {
            [one]
                if (*one).commandType == pg_sys::CmdType::CMD_SELECT
                    && !(*one).hasModifyingCTE
                    && (*one).rowMarks.is_null() =>
            {
                one
            }
            _ => raise!(ERRCODE_READ_ONLY_SQL_TRANSACTION, "{name} must only read";
                    hint: "Leave out INTO, FOR UPDATE, and any WITH that changes data."),
        }
    }
}

impl<'a> Select<'a> {
    pub fn parse(side: &'a Side) -> Select<'a> {
        let (name, text) = (side.name, side.text.as_c_str());
        let query = parse_select(name, text, EXAMPLE);
        // SAFETY: the query is a SELECT.
        unsafe {
            let types: Vec<Oid> =
                columns(query).iter().map(|column| pg_sys::exprType((**column).expr.cast())).collect();
            let shape = || types.iter().map(|each| type_name(*each)).collect::<Vec<_>>().join(", ");
            let Some((own_key_type, kind)) = types
                .first()
                .copied()
                .zip(types.get(1).filter(|_| types.len() == 2).and_then(|vector| Kind::of(*vector)))
            else {
                raise!(ERRCODE_DATATYPE_MISMATCH, "{name} must yield (key, vector), not ({})", shape(); hint: "{EXAMPLE}");
            };
            // Smaller integers are held sign-extended, so they are bigints already.
            let base = pg_sys::getBaseType(own_key_type);
            let base =
                if [pg_sys::INT2OID, pg_sys::INT4OID].contains(&base) { pg_sys::INT8OID } else { base };
            if let Some(wanted) = side.key_type
                && !pg_sys::IsBinaryCoercible(own_key_type, wanted)
                && base != wanted
            {
                let own = type_name(own_key_type);
                let call = match name {
                    "rows" => format!("knn_graph(NULL::{own}, rows, k => 5)"),
                    _ => format!("knn_join(NULL::{own}, queries, NULL::{own}, targets, k => 5)"),
                };
                raise!(ERRCODE_DATATYPE_MISMATCH, "the key of {name} must be {}, not {own}", type_name(wanted);
                    hint: "For other keys, put each key's type before its SELECT, as in {call}.");
            }
            Select { name, text, query, key_type: base, format: kind.into() }
        }
    }

    /// Runs `work`, which runs this side's plan, and says so in the context of any error that comes of that.
    pub fn reading<T>(&self, work: impl FnOnce() -> T) -> T {
        let line = || format!("while reading {}", self.name);
        // SAFETY: it is one of a report's texts.
        amending_errors(|report| unsafe { append(&mut report.context, b"\n", line().as_bytes()) }, work)
    }

    pub fn is_volatile(&self) -> bool {
        // SAFETY: it only reads the query.
        unsafe { pg_sys::contain_volatile_functions(self.query.cast()) }
    }

    /// Whether row security or a view keeps some of a table's rows from the user.
    pub fn hides_rows(&self) -> bool {
        // SAFETY: it only reads the query.
        unsafe {
            contains(self.query.cast(), &|node| {
                downcast::<pg_sys::RangeTblEntry>(node).is_some_and(|entry| {
                    let is_view = entry.rtekind == pg_sys::RTEKind::RTE_SUBQUERY
                        && entry.relid != Oid::INVALID
                        || entry.relkind as u8 == pg_sys::RELKIND_VIEW;
                    is_view || entry.security_barrier || !entry.securityQuals.is_null()
                })
            })
        }
    }

    /// Checks that the sides can be compared under `metric`, and gives them one layout.
    pub fn agree(&mut self, other: Option<&mut Select>, metric: Metric) {
        let is_bit = self.format.kind == Kind::Bit;
        if let Some(other) = other.filter(|other| other.format.layout != self.format.layout) {
            if is_bit || other.format.kind == Kind::Bit {
                let [own, others] = [self.format, other.format].map(|format| format.kind.name());
                raise!(
                    ERRCODE_DATATYPE_MISMATCH,
                    "{} of type {own} cannot be compared with {} of type {others}",
                    self.name,
                    other.name
                );
            }
            (self.format.layout, other.format.layout) = (Layout::Dense, Layout::Dense);
        }
        if is_bit != metric.is_for_bits() {
            raise!(ERRCODE_DATATYPE_MISMATCH, "the metric does not apply to type {}", self.format.kind.name();
                hint: "Use 'hamming' or 'jaccard' for bit, and 'l2', 'cosine', 'ip' or 'l1' for the other types.");
        }
    }

    /// Whether an index on this side's type holds its values as the join has them.
    pub fn suits_index(&self) -> bool {
        self.format.layout == Format::from(self.format.kind).layout
    }

    /// With `plainly`, a single table is read by a sequential scan, whose filter is then the whole filter.
    pub fn plan(&self, plainly: bool) -> *mut pg_sys::PlannedStmt {
        self.plan_query(self.query, plainly)
    }

    pub fn plan_query(&self, query: *mut pg_sys::Query, plainly: bool) -> *mut pg_sys::PlannedStmt {
        use pg_sys::{
            enable_bitmapscan, enable_indexonlyscan, enable_indexscan, enable_seqscan, enable_tidscan,
        };
        // SAFETY: the planner gets a copy to scribble on, and the settings are put back.
        unsafe {
            let others = [
                &raw mut enable_indexscan,
                &raw mut enable_indexonlyscan,
                &raw mut enable_bitmapscan,
                &raw mut enable_tidscan,
            ];
            let _only_plain = plainly.then(|| {
                (Changed::new(&raw mut enable_seqscan, true), others.map(|other| Changed::new(other, false)))
            });
            pg_sys::pg_plan_query(copy(query), self.text.as_ptr(), 0, null_mut())
        }
    }
}
