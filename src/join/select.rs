//! One side of the join: the user's SELECT, parsed, checked, planned and run.
//!
//! Its text goes to PostgreSQL's parser as it is. Privileges, row security and the snapshot are the
//! executor's to apply, just as if the SELECT had been run alone.

use super::keys::Keys;
use crate::nodes::{Changed, copy, downcast, in_context, items};
use crate::storage::{Detoaster, Heap};
use crate::types::Kind;
use pgrx::pg_sys::{self, Datum, NodeTag, Oid, TargetEntry, TupleTableSlot};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use vector_ann_search::join::Key;

const EXAMPLE: &str =
    "Each side yields a key and then a vector, as in 'SELECT id, embedding FROM items WHERE year = 2010'.";

pub struct Select<'a> {
    name: &'static str,
    text: &'a CStr,
    /// After rewriting, so with views and row security in it.
    pub query: *mut pg_sys::Query,
    pub key_type: Oid,
    pub kind: Kind,
}

/// # Safety
/// `query` is a SELECT.
pub unsafe fn columns(query: *mut pg_sys::Query) -> Vec<*mut TargetEntry> {
    // SAFETY: the caller's promise.
    unsafe { items::<TargetEntry>((*query).targetList).filter(|column| !(**column).resjunk).collect() }
}

fn type_name(type_oid: Oid) -> String {
    // SAFETY: a catalog look-up that returns a string.
    unsafe { CStr::from_ptr(pg_sys::format_type_be(type_oid)) }.to_string_lossy().into_owned()
}

/// Makes an error's position point into `text`, and not into the statement that called the join.
unsafe extern "C-unwind" fn point_into(text: *mut c_void) {
    // SAFETY: PostgreSQL calls this while it builds an error, with the text that `Select::parse` gave.
    unsafe {
        let position = pg_sys::geterrposition();
        if position > 0 {
            pg_sys::errposition(0);
            pg_sys::internalerrposition(position);
            pg_sys::internalerrquery(text.cast());
        }
    }
}

impl<'a> Select<'a> {
    /// The key is cast to `key_type`, if it can be without being asked.
    pub fn parse(name: &'static str, text: &'a CStr, key_type: Oid) -> Select<'a> {
        let refuse = |cause: &str| -> ! {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "{name} {cause}"; hint: "{EXAMPLE}")
        };
        // SAFETY: each step takes what the one before returned, and `context` outlives its place on the stack.
        unsafe {
            let (previous, argument) = (pg_sys::error_context_stack, text.as_ptr().cast_mut().cast());
            let mut context =
                pg_sys::ErrorContextCallback { previous, callback: Some(point_into), arg: argument };
            let _context = Changed::new(&raw mut pg_sys::error_context_stack, &raw mut context);
            if !text
                .to_bytes()
                .trim_ascii()
                .iter()
                .any(|byte| byte.is_ascii_whitespace() || b"(*'".contains(byte))
            {
                refuse("must be a SELECT, not a name");
            }
            let statements: Vec<_> =
                items::<pg_sys::RawStmt>(pg_sys::pg_parse_query(text.as_ptr())).collect();
            let statement = match statements[..] {
                [one] if (*(*one).stmt).type_ == NodeTag::T_SelectStmt => one,
                _ => refuse("must be one SELECT"),
            };
            let queries = pg_sys::pg_analyze_and_rewrite_fixedparams(
                statement,
                text.as_ptr(),
                null_mut(),
                0,
                null_mut(),
            );
            let query = match items::<pg_sys::Query>(queries).collect::<Vec<_>>()[..] {
                [one]
                    if (*one).commandType == pg_sys::CmdType::CMD_SELECT
                        && !(*one).hasModifyingCTE
                        && (*one).rowMarks.is_null() =>
                {
                    one
                }
                _ => raise!(ERRCODE_READ_ONLY_SQL_TRANSACTION, "{name} must only read";
                    hint: "Leave out INTO, FOR UPDATE, and any WITH that changes data."),
            };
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
            let is_integer = [pg_sys::INT2OID, pg_sys::INT4OID, pg_sys::INT8OID]
                .contains(&pg_sys::getBaseType(own_key_type));
            if pg_sys::getBaseType(own_key_type) != pg_sys::getBaseType(key_type)
                && !(is_integer && key_type == pg_sys::INT8OID)
            {
                raise!(ERRCODE_DATATYPE_MISMATCH, "the key of {name} must be {}, not {}", type_name(key_type), type_name(own_key_type);
                    hint: "{EXAMPLE}");
            }
            Select { name, text, query, key_type, kind }
        }
    }

    pub fn check_comparable(&self, other: &Select) {
        if (self.kind == Kind::Bit) != (other.kind == Kind::Bit) {
            raise!(
                ERRCODE_DATATYPE_MISMATCH,
                "{} of type {} cannot be compared with {} of type {}",
                self.name,
                self.kind.name(),
                other.name,
                other.kind.name()
            );
        }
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

/// A plan that has been started, which checks its privileges.
pub struct Running {
    pub description: *mut pg_sys::QueryDesc,
    kind: Kind,
    /// For whatever one row needs.
    row_context: *mut pg_sys::ExprContext,
    detoaster: Detoaster,
    vector: Vec<f32>,
}

impl Running {
    pub fn start(side: &Select, plan: *mut pg_sys::PlannedStmt) -> Running {
        // SAFETY: the plan is the side's, and a function's caller has an active snapshot.
        unsafe {
            let (snapshot, nowhere) = (pg_sys::GetActiveSnapshot(), pg_sys::None_Receiver);
            let description = pg_sys::CreateQueryDesc(
                plan,
                side.text.as_ptr(),
                snapshot,
                null_mut(),
                nowhere,
                null_mut(),
                null_mut(),
                0,
            );
            pg_sys::ExecutorStart(description, pg_sys::EXEC_FLAG_SKIP_TRIGGERS as i32);
            (*(*description).estate).es_direction = pg_sys::ScanDirection::ForwardScanDirection;
            let row_context = pg_sys::CreateExprContext((*description).estate);
            Running {
                description,
                kind: side.kind,
                row_context,
                detoaster: Detoaster::new(),
                vector: Vec::new(),
            }
        }
    }

    /// The plan's only node, if that is a sequential scan.
    pub fn plain_scan<'a>(&self) -> Option<&'a mut pg_sys::ScanState> {
        // SAFETY: the plan has been started.
        unsafe { downcast::<pg_sys::SeqScanState>((*self.description).planstate) }.map(|scan| &mut scan.ss)
    }

    /// The plan's next row.
    fn next(&mut self) -> Option<*mut TupleTableSlot> {
        // SAFETY: the plan has been started, and nodes run in their executor's memory context.
        unsafe {
            let _context = in_context((*(*self.description).estate).es_query_cxt);
            let row = pg_sys::ExecProcNode((*self.description).planstate);
            row.as_ref().is_some_and(|row| row.tts_flags as u32 & pg_sys::TTS_FLAG_EMPTY == 0).then_some(row)
        }
    }

    /// Calls `visit` with each of the plan's rows. A sequential scan is run by our own loop, which prefetches.
    pub fn for_each<E>(
        &mut self,
        row_bytes: usize,
        mut visit: impl FnMut(&mut Running, *mut TupleTableSlot) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(scan) = self.plain_scan() else {
            while let Some(row) = self.next() {
                visit(self, row)?;
            }
            return Ok(());
        };
        // SAFETY: the scan has been started, so its table is open and its slot suits it.
        unsafe {
            let mut heap =
                Heap::new(scan.ss_currentRelation, (*scan.ps.state).es_snapshot, scan.ss_ScanTupleSlot);
            let outcome = heap.scan(row_bytes, || output_of(scan).map_or(Ok(()), |row| visit(self, row)));
            heap.close();
            outcome
        }
    }

    /// Frees what the last row needed, and allocates for the next until the result is dropped.
    pub fn for_row(&self) -> Changed<pg_sys::MemoryContext> {
        // SAFETY: the context lasts until `close`.
        unsafe {
            let context = (*self.row_context).ecxt_per_tuple_memory;
            if !(*context).isReset {
                pg_sys::MemoryContextReset(context);
            }
            in_context(context)
        }
    }

    /// # Safety
    /// `value` is of the side's kind, from a row that is visible.
    pub unsafe fn read_vector(&mut self, value: Datum) -> &[f32] {
        // SAFETY: the caller's promise.
        unsafe { self.kind.read(self.detoaster.fetch(value), &mut self.vector) };
        if self.vector.is_empty() {
            raise!(ERRCODE_DATA_EXCEPTION, "a vector must have at least 1 dimension");
        }
        &self.vector
    }

    /// Reads a row's vector, and returns its key. A row whose vector is NULL has no neighbours, and is none.
    ///
    /// # Safety
    /// `row` is one of the side's rows.
    pub unsafe fn read_row(&mut self, row: *mut TupleTableSlot, keys: &Keys) -> Option<Key> {
        let _context = self.for_row();
        // SAFETY: the caller's promise.
        unsafe {
            let [key, vector] = first_columns(row);
            self.read_vector(vector?);
            Some(keys.number(key))
        }
    }

    /// The key of the next row that has a vector.
    pub fn next_vector(&mut self, keys: &Keys) -> Option<Key> {
        loop {
            let row = self.next()?;
            // SAFETY: the row is the plan's.
            if let Some(key) = unsafe { self.read_row(row, keys) } {
                return Some(key);
            }
        }
    }

    /// The vector that was read last.
    pub fn vector(&self) -> &[f32] {
        &self.vector
    }

    pub fn close(mut self) {
        self.detoaster.close();
        // SAFETY: the plan has been started, and is not used again.
        unsafe {
            pg_sys::ExecutorFinish(self.description);
            pg_sys::ExecutorEnd(self.description);
            pg_sys::FreeQueryDesc(self.description);
        }
    }
}

/// What `scan` would output for the row in its slot, if the row passes its filter.
///
/// # Safety
/// `scan` has been started, and its slot holds a row.
#[inline]
pub unsafe fn output_of(scan: &mut pg_sys::ScanState) -> Option<*mut TupleTableSlot> {
    // SAFETY: the caller's promise.
    unsafe {
        let (node, context) = (&scan.ps, &mut *{ scan.ps.ps_ExprContext });
        if !(*context.ecxt_per_tuple_memory).isReset {
            pg_sys::MemoryContextReset(context.ecxt_per_tuple_memory);
        }
        context.ecxt_scantuple = scan.ss_ScanTupleSlot;
        let passes = node.qual.is_null() || pg_sys::ExecQual(node.qual, context);
        passes.then(|| {
            if node.ps_ProjInfo.is_null() {
                scan.ss_ScanTupleSlot
            } else {
                pg_sys::ExecProject(node.ps_ProjInfo)
            }
        })
    }
}

/// # Safety
/// `row` holds a row of two columns or more.
#[inline]
pub unsafe fn first_columns(row: *mut TupleTableSlot) -> [Option<Datum>; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        if (*row).tts_nvalid < 2 {
            pg_sys::slot_getsomeattrs_int(row, 2);
        }
        [0, 1].map(|at| (!*(*row).tts_isnull.add(at)).then(|| *(*row).tts_values.add(at)))
    }
}
