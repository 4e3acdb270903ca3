//! The node that reads the outer rows ahead, and returns them unchanged.

use super::spec::Reading;
use crate::custom_scan::{Callbacks, Methods, Node, begin_child, rescan_child, unpack};
use crate::index::{Distance, OrRaise};
use crate::join::table::Reader;
use crate::nodes::{copy, filled, items, new_node};
use crate::settings::JOIN_MEMORY;
use crate::storage::Row;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomScanState, ExprState, List, TupleTableSlot};
use std::ptr::null_mut;
use vector_ann_search::Result;
use vector_ann_search::join::{Layout, Queries};

/// Each batch may pass over the targets again, so batches grow quickly.
const GROWTH: usize = 16;

pub(super) static METHODS: Methods =
    Methods::new(c"kNN Batch", Callbacks { plan, begin, next, rescan, end, explain: None });

/// Stands for the values that a target must share with a query.
pub type Group = u64;

/// `None` if one of the values is NULL, which equals nothing.
#[inline]
pub fn group_of(row: Row, hashes: &[*mut ExprState]) -> Option<Group> {
    hashes.iter().try_fold(0, |group: Group, hash| {
        let hash = row.with(*hash, |hash| hash)?.value() as u32;
        Some(group.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(hash.into()))
    })
}

/// Which set holds a vector, and where.
type Place = (usize, u32);

#[derive(Default)]
pub struct Batch {
    /// Differs from that of every earlier batch.
    pub number: usize,
    /// The row that the nested loop is at.
    pub current: usize,
    rows: Vec<(Option<Group>, Option<Place>)>,
    /// One for each number of dimensions, which groups may differ in.
    sets: Vec<Queries>,
    bytes: usize,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn group(&self, at: usize) -> Option<Group> {
        self.rows[at].0
    }

    /// All the batch's vectors that have as many dimensions as this row's.
    pub fn set(&self, at: usize) -> Option<&Queries> {
        self.rows[at].1.map(|(set, _)| &self.sets[set])
    }

    pub fn vector(&self, at: usize) -> Option<&[f32]> {
        self.rows[at].1.map(|(set, place)| self.sets[set].get(place))
    }

    fn push(&mut self, group: Option<Group>, vector: Option<&[f32]>, layout: Layout) -> Result<()> {
        let mut add = |vector: &[f32]| -> Result<_> {
            let set = self.sets.iter().position(|set| set.check(vector).is_ok()).unwrap_or_else(|| {
                self.sets.push(Queries::new(layout));
                self.sets.len() - 1
            });
            self.sets[set].push(vector)?;
            Ok((set, self.sets[set].len() as u32 - 1))
        };
        let place = vector.map(&mut add).transpose()?;
        self.bytes += 64 + vector.map_or(0, size_of_val);
        self.rows.try_reserve(1)?;
        self.rows.push((group, place));
        Ok(())
    }
}

struct State {
    batch: Batch,
    parameter: usize,
    first_size: usize,
    size: usize,
    child: *mut pg_sys::PlanState,
    is_exhausted: bool,
    /// The batch's rows, how many of them have been returned, and a slot to read them into.
    rows: *mut pg_sys::Tuplestorestate,
    returned: usize,
    slot: *mut TupleTableSlot,
    vector: *mut ExprState,
    hashes: Vec<*mut ExprState>,
    reader: Reader,
}

#[pg_guard]
unsafe extern "C-unwind" fn plan(
    _root: *mut pg_sys::PlannerInfo,
    _rel: *mut pg_sys::RelOptInfo,
    path: *mut pg_sys::CustomPath,
    columns: *mut List,
    _conditions: *mut List,
    children: *mut List,
) -> *mut pg_sys::Plan {
    // SAFETY: `path::offer` made the path. Its one child tests the conditions.
    unsafe {
        let (node, mut private) = (new_node::<pg_sys::CustomScan>(), items((*path).custom_private));
        let child = items::<pg_sys::Plan>(children).next().expect("the path has a child");
        (node.scan.plan.targetlist, node.custom_scan_tlist) = (columns, copy((*child).targetlist));
        [node.custom_private, node.custom_exprs] = [(); 2].map(|()| private.next().unwrap_or(null_mut()));
        (node.custom_plans, node.methods) = (children, METHODS.of_plan());
        (&raw mut *node).cast()
    }
}

unsafe fn begin(node: *mut CustomScanState, executor: *mut pg_sys::EState, flags: i32) {
    // SAFETY: `plan` made the plan, and the current memory context is the executor's.
    unsafe {
        let scan = &mut (*node).ss;
        let plan = &*scan.ps.plan.cast::<pg_sys::CustomScan>();
        let Reading { parameter, function, first_size } = unpack(plan.custom_private);
        let child = begin_child(node, flags);
        let mut hashes: Vec<_> =
            items(plan.custom_exprs).map(|each| pg_sys::ExecInitExpr(each, &mut scan.ps)).collect();
        let shape = (*scan.ss_ScanTupleSlot).tts_tupleDescriptor;
        let state = State {
            batch: Batch::default(),
            parameter: parameter as usize,
            first_size,
            size: first_size,
            child,
            is_exhausted: false,
            rows: pg_sys::tuplestore_begin_heap(false, false, JOIN_MEMORY.get() / 4),
            returned: 0,
            slot: pg_sys::ExecInitExtraTupleSlot(executor, shape, &raw const pg_sys::TTSOpsMinimalTuple),
            vector: hashes.remove(0),
            hashes,
            reader: Reader::new(Distance::of_function(function).expect("it is a distance").kind.into()),
        };
        Node::begin(node, state);
    }
}

/// Makes the node's own slot refer to the values of `row`, and frees what the row before it needed.
unsafe fn load(scan: &mut pg_sys::ScanState, row: *mut TupleTableSlot) -> Row {
    // SAFETY: both slots have the child's columns, and `row` stays as it is while they are used.
    unsafe {
        let own = &mut *pg_sys::ExecClearTuple(scan.ss_ScanTupleSlot);
        let columns = (*own.tts_tupleDescriptor).natts as usize;
        pg_sys::slot_getallattrs(row);
        own.tts_values.copy_from_nonoverlapping((*row).tts_values, columns);
        own.tts_isnull.copy_from_nonoverlapping((*row).tts_isnull, columns);
        (*scan.ps.ps_ExprContext).ecxt_scantuple = pg_sys::ExecStoreVirtualTuple(own);
        let loaded = Row::new(scan.ps.ps_ExprContext);
        loaded.reset();
        loaded
    }
}

impl State {
    unsafe fn clear(&mut self) {
        // SAFETY: the node has begun.
        unsafe {
            pg_sys::ExecClearTuple(self.slot);
            pg_sys::tuplestore_clear(self.rows);
        }
        (self.batch, self.returned) = (Batch { number: self.batch.number + 1, ..Batch::default() }, 0);
    }

    unsafe fn fill(&mut self, scan: &mut pg_sys::ScanState) {
        let (memory, layout) = ((JOIN_MEMORY.get() as usize) << 10, self.reader.format.layout);
        // SAFETY: the node has begun, and the vector is of the reader's kind.
        unsafe {
            self.clear();
            while self.batch.len() < self.size && self.batch.bytes < memory / 8 {
                let Some(row) = filled(pg_sys::ExecProcNode(self.child)) else {
                    self.is_exhausted = true;
                    break;
                };
                pg_sys::tuplestore_puttupleslot(self.rows, row);
                let row = load(scan, row);
                let vector = row.with(self.vector, |value| value.map(|value| self.reader.read(value)));
                self.batch.push(group_of(row, &self.hashes), vector, layout).or_raise(None);
            }
        }
        self.size = self.size.saturating_mul(GROWTH);
    }
}

unsafe fn next(node: *mut CustomScanState) -> *mut TupleTableSlot {
    // SAFETY: the node has begun, and the parameter is its own.
    unsafe {
        let (state, scan) = (Node::<State>::state(node), &mut (*node).ss);
        if state.returned == state.batch.len() && !state.is_exhausted {
            state.fill(scan);
        }
        if state.returned == state.batch.len() {
            return null_mut();
        }
        (state.batch.current, state.returned) = (state.returned, state.returned + 1);
        (*(*scan.ps.state).es_param_exec_vals.add(state.parameter)).value = (&raw const state.batch).into();
        pg_sys::tuplestore_gettupleslot(state.rows, true, false, state.slot);
        load(scan, state.slot);
        if scan.ps.ps_ProjInfo.is_null() {
            scan.ss_ScanTupleSlot
        } else {
            pg_sys::ExecProject(scan.ps.ps_ProjInfo)
        }
    }
}

unsafe fn rescan(node: *mut CustomScanState) {
    // SAFETY: the node has begun.
    unsafe {
        let state = Node::<State>::state(node);
        state.clear();
        (state.size, state.is_exhausted) = (state.first_size, false);
        rescan_child(node);
    }
}

unsafe fn end(node: *mut CustomScanState) {
    // SAFETY: the node has begun, and is not used again.
    unsafe {
        let state = Node::<State>::state(node);
        state.reader.close();
        pg_sys::ExecClearTuple(state.slot);
        pg_sys::tuplestore_end(state.rows);
        pg_sys::ExecEndNode(state.child);
    }
}
