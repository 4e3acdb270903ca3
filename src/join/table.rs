//! One table's rows as a join's targets, given a filter and a vector as expressions on a row.

use crate::storage::{Detoaster, FILTER_BYTES, Heap, Row, row_bytes};
use crate::types::{Kind, with_bits, with_sparse};
use pgrx::pg_sys::{self, Datum, ExprState};
use std::ptr::null_mut;
use vector_ann_search::join::{Estimate, Key, Layout, Source, Table, Visit, VisitRow};
use vector_ann_search::{Result, Tid};

/// What a unit of the planner's cost for a scan takes, when everything is cached.
pub const NANOS_PER_COST: f64 = 450.0;

/// # Safety
/// `table` is open.
pub unsafe fn table_rows(table: pg_sys::Relation) -> f64 {
    let (mut pages, mut rows, mut all_visible) = (0, 0.0, 0.0);
    // SAFETY: the caller's promise.
    unsafe { pg_sys::estimate_rel_size(table, null_mut(), &mut pages, &mut rows, &mut all_visible) };
    rows
}

/// A type, and how its values are handed to the join.
#[derive(Clone, Copy)]
pub struct Format {
    pub kind: Kind,
    pub layout: Layout,
}

impl From<Kind> for Format {
    /// For a join with values of the same type.
    fn from(kind: Kind) -> Format {
        let layout = match kind {
            Kind::Vector | Kind::Halfvec => Layout::Dense,
            Kind::Sparsevec => Layout::Sparse,
            Kind::Bit => Layout::Bits,
        };
        Format { kind, layout }
    }
}

/// Turns stored values into the vectors that the join takes.
pub struct Reader {
    pub format: Format,
    detoaster: Detoaster,
    /// The one that was read last.
    pub vector: Vec<f32>,
}

impl Reader {
    /// # Safety
    /// The current memory context lasts until [`Reader::close`].
    pub unsafe fn new(format: Format) -> Reader {
        // SAFETY: the caller's promise.
        Reader { format, detoaster: unsafe { Detoaster::new() }, vector: Vec::new() }
    }

    /// # Safety
    /// `value` is of the reader's kind, from a row that is visible.
    pub unsafe fn read(&mut self, value: Datum) -> &[f32] {
        // SAFETY: the caller's promise.
        unsafe {
            let (value, words) = (self.detoaster.fetch(value), &mut self.vector);
            match self.format.layout {
                Layout::Dense => self.format.kind.read(value, words),
                Layout::Bits => with_bits(value, |bits| Layout::pack_bits(bits.len, bits.bytes, words)),
                Layout::Sparse => with_sparse(value, |sparse| {
                    Layout::pack_sparse(sparse.dimensions, (sparse.indices, sparse.values), words)
                }),
            }
        }
        if self.format.layout.dimensions(&self.vector) == 0 {
            raise!(ERRCODE_DATA_EXCEPTION, "a vector must have at least 1 dimension");
        }
        &self.vector
    }

    pub fn close(&mut self) {
        self.detoaster.close();
    }
}

pub struct Rows {
    pub heap: Heap,
    pub row: Row,
    /// It comes before any other expression, since it may be row security.
    pub filter: *mut ExprState,
    pub column: *mut ExprState,
    pub reader: Reader,
}

impl Rows {
    /// # Safety
    /// `scan` has been started on a [standard](Heap::is_standard) table. It and the current memory context
    /// last until [`Rows::close`]. `column` is an expression of that format on its row.
    pub unsafe fn new(scan: &mut pg_sys::ScanState, column: *mut pg_sys::Node, format: Format) -> Rows {
        // SAFETY: the caller's promise.
        unsafe {
            (*scan.ps.ps_ExprContext).ecxt_scantuple = scan.ss_ScanTupleSlot;
            Rows {
                heap: Heap::new(scan.ss_currentRelation, (*scan.ps.state).es_snapshot, scan.ss_ScanTupleSlot),
                row: Row::new(scan.ps.ps_ExprContext),
                filter: scan.ps.qual,
                column: pg_sys::ExecInitExpr(column.cast(), &mut scan.ps),
                reader: Reader::new(format),
            }
        }
    }

    /// Loads each row that passes the filter, of the whole table or `among` some, and shows `visit` its
    /// position in those and where indexes point for it. `row_bytes` says how much of a row is read.
    pub fn for_each<E>(
        &mut self,
        among: Option<&[Tid]>,
        row_bytes: usize,
        mut visit: impl FnMut(usize, Tid, &mut Loaded) -> Result<(), E>,
    ) -> Result<(), E> {
        let (heap, filter) = (&self.heap, self.filter);
        let mut loaded = Loaded { row: self.row, column: self.column, reader: &mut self.reader };
        match among {
            Some(tids) => heap.fetch_each(tids, |at| {
                loaded.row.reset();
                if loaded.row.passes(filter) { visit(at, tids[at], &mut loaded) } else { Ok(()) }
            }),
            // SAFETY: the promise made to `new`; the scan loads each row that it shows.
            None => unsafe {
                heap.scan(filter, loaded.row.context(), row_bytes, || {
                    loaded.row.reset();
                    visit(0, heap.loaded_root(), &mut loaded)
                })
            },
        }
    }

    /// # Safety
    /// Nothing is read afterwards.
    pub unsafe fn close(&mut self) {
        self.reader.close();
    }
}

/// A row that has passed the filter.
pub struct Loaded<'a> {
    pub row: Row,
    column: *mut ExprState,
    reader: &'a mut Reader,
}

impl Loaded<'_> {
    pub fn is_null(&self) -> bool {
        self.row.with(self.column, |value| value.is_none())
    }

    #[inline]
    pub fn vector(&mut self) -> Option<&[f32]> {
        // SAFETY: the promise made to `Rows::new`.
        self.row.with(self.column, |value| Some(unsafe { self.reader.read(value?) }))
    }
}

/// Tells which of the rows that pass the filter are targets.
pub trait Choice {
    /// The row's key, if it is a target.
    fn key(&self, row: Row, tid: Tid) -> Option<Key>;

    /// Some rows that include every target, if they are known or can be found without a scan.
    fn among(&mut self, _rows: &mut Rows) -> Result<Option<std::rc::Rc<[Tid]>>> {
        Ok(None)
    }
}

pub struct TableTargets<'a, C> {
    pub rows: &'a mut Rows,
    pub choice: C,
    pub estimate: Estimate,
}

impl<C: Choice> Table for TableTargets<'_, C> {
    fn fetch(&mut self, tids: &[Tid], _test: bool, visit: VisitRow) -> Result<()> {
        self.rows.for_each(Some(tids), 0, |at, tid, loaded| {
            let target = self.choice.key(loaded.row, tid).and_then(|key| Some((key, loaded.vector()?)));
            target.map_or(Ok(()), |(key, vector)| visit(at, key, vector))
        })
    }
}

impl<C: Choice> Source for TableTargets<'_, C> {
    fn estimate(&self) -> Estimate {
        self.estimate
    }

    fn read(&mut self, visit: Visit) -> Result<()> {
        let among = self.choice.among(self.rows)?;
        self.rows.for_each(
            among.as_deref(),
            row_bytes(self.estimate.rows, self.estimate.table_rows),
            |_, tid, loaded| {
                let target = self.choice.key(loaded.row, tid).and_then(|key| Some((key, loaded.vector()?)));
                target.map_or(Ok(()), |(key, vector)| visit(key, vector))
            },
        )
    }

    fn select(&mut self, visit: &mut dyn FnMut(Tid, Key) -> Result<()>) -> Result<()> {
        let among = self.choice.among(self.rows)?;
        self.rows.for_each(among.as_deref(), FILTER_BYTES, |_, tid, loaded| {
            self.choice.key(loaded.row, tid).map_or(Ok(()), |key| visit(tid, key))
        })
    }
}
