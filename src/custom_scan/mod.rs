//! What our plan nodes share: their callbacks, their state, and the ways of their child nodes.

mod explain;
mod table;

pub use explain::Lines;
pub use table::{Hit, prepare_table_scan};

use crate::error::keeping_errors_whole;
use crate::fmgr::guarded;
use crate::nodes::{cells, items, list_of, owned_by_context};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomPath, CustomScanState, List, PlanState, PlannerInfo, RelOptInfo};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use vector_ann_search::store::{decode, encode};

type Plan = unsafe extern "C-unwind" fn(
    *mut PlannerInfo,
    *mut RelOptInfo,
    *mut CustomPath,
    *mut List,
    *mut List,
    *mut List,
) -> *mut pg_sys::Plan;

/// Those that run the node need no guard of their own.
pub struct Callbacks {
    pub plan: Plan,
    pub begin: unsafe fn(*mut CustomScanState, *mut pg_sys::EState, i32),
    pub next: unsafe fn(*mut CustomScanState) -> *mut pg_sys::TupleTableSlot,
    pub rescan: unsafe fn(*mut CustomScanState),
    pub end: unsafe fn(*mut CustomScanState),
    pub explain:
        Option<unsafe extern "C-unwind" fn(*mut CustomScanState, *mut List, *mut pg_sys::ExplainState)>,
}

/// A node's callbacks as the planner and the executor take them.
#[repr(C)]
pub struct Methods {
    /// It comes first, so that a plan's pointer to it leads to the rest.
    plan: pg_sys::CustomScanMethods,
    run: pg_sys::CustomExecMethods,
    path: pg_sys::CustomPathMethods,
    callbacks: Callbacks,
}
// SAFETY: it never changes, and its pointers are to statics.
unsafe impl Sync for Methods {}

impl Methods {
    pub const fn new(name: &'static CStr, callbacks: Callbacks) -> Methods {
        Methods {
            plan: pg_sys::CustomScanMethods {
                CustomName: name.as_ptr(),
                CreateCustomScanState: Some(create),
            },
            run: pg_sys::CustomExecMethods {
                CustomName: name.as_ptr(),
                BeginCustomScan: Some(begin),
                ExecCustomScan: Some(next),
                EndCustomScan: Some(end),
                ReScanCustomScan: Some(rescan),
                ExplainCustomScan: callbacks.explain,
                // SAFETY: every other field is an optional callback, for which zeros mean none.
                ..unsafe { std::mem::zeroed() }
            },
            path: pg_sys::CustomPathMethods {
                CustomName: name.as_ptr(),
                PlanCustomPath: Some(callbacks.plan),
                ReparameterizeCustomPathByChild: None,
            },
            callbacks,
        }
    }

    pub fn of_path(&'static self) -> *const pg_sys::CustomPathMethods {
        &self.path
    }

    pub fn of_plan(&'static self) -> *const pg_sys::CustomScanMethods {
        std::ptr::from_ref(self).cast()
    }

    /// Lets a parallel worker find the node by its name.
    pub fn register(&'static self) {
        // SAFETY: the methods are static.
        unsafe { pg_sys::RegisterCustomScanMethods(self.of_plan()) };
    }
}

/// Defines what the executor calls for one of the [`Callbacks`] that may run a user's code.
macro_rules! entry {
    ($name:ident($($argument:ident: $type:ty),*) $(-> $out:ty)?) => {
        unsafe extern "C-unwind" fn $name(node: *mut CustomScanState, $($argument: $type),*) $(-> $out)? {
            // SAFETY: the plan's methods came from `Methods::of_plan`, and the arguments are the executor's.
            let run = || unsafe {
                let methods = (*(*node).ss.ps.plan.cast::<pg_sys::CustomScan>()).methods.cast::<Methods>();
                ((*methods).callbacks.$name)(node, $($argument),*)
            };
            guarded(|| keeping_errors_whole(run))
        }
    };
}

entry!(begin(executor: *mut pg_sys::EState, flags: i32));
entry!(next() -> *mut pg_sys::TupleTableSlot);
entry!(rescan());
entry!(end());

/// A node's state as PostgreSQL sees it, and ours.
#[repr(C)]
pub struct Node<T> {
    base: CustomScanState,
    state: *mut T,
}

#[pg_guard]
unsafe extern "C-unwind" fn create(plan: *mut pg_sys::CustomScan) -> *mut pg_sys::Node {
    // SAFETY: the plan's methods came from `Methods::of_plan`. Zeros are a valid state, which starts with its tag.
    unsafe {
        let node = pg_sys::palloc0(size_of::<Node<c_void>>()).cast::<CustomScanState>();
        (*node).ss.ps.type_ = pg_sys::NodeTag::T_CustomScanState;
        (*node).methods = &(*(*plan).methods.cast::<Methods>()).run;
        #[cfg(not(feature = "pg15"))]
        if (*plan).scan.scanrelid > 0 {
            (*node).slotOps = &raw const pg_sys::TTSOpsBufferHeapTuple;
        }
        node.cast()
    }
}

impl<T> Node<T> {
    /// # Safety
    /// `node` runs a plan that has [`Methods`].
    pub unsafe fn begin(node: *mut CustomScanState, state: T) {
        // SAFETY: the caller's promise.
        unsafe { (*node.cast::<Node<T>>()).state = owned_by_context(state) };
    }

    /// # Safety
    /// `node` has been through [`Node::begin`] for this type.
    pub unsafe fn state<'a>(node: *mut CustomScanState) -> &'a mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *(*node.cast::<Node<T>>()).state }
    }
}

/// Starts the node's one child, and returns it; null if there is none.
///
/// # Safety
/// The node is about to begin.
pub unsafe fn begin_child(node: *mut CustomScanState, flags: i32) -> *mut PlanState {
    // SAFETY: the caller's promise.
    unsafe {
        let (plan, executor) = ((*node).ss.ps.plan.cast::<pg_sys::CustomScan>(), (*node).ss.ps.state);
        let child =
            items((*plan).custom_plans).next().map(|child| pg_sys::ExecInitNode(child, executor, flags));
        (*node).custom_ps = list_of(child);
        child.unwrap_or(null_mut())
    }
}

/// # Safety
/// The node has been through [`begin_child`].
pub unsafe fn rescan_child(node: *mut CustomScanState) {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(child) = items::<PlanState>((*node).custom_ps).next() else { return };
        if !(*node).ss.ps.chgParam.is_null() {
            pg_sys::UpdateChangedParamSet(child, (*node).ss.ps.chgParam);
        }
        // With changed parameters it starts again by itself when it is next run.
        if (*child).chgParam.is_null() {
            pg_sys::ExecReScan(child);
        }
    }
}

/// Plain data as a list of integers, which PostgreSQL can copy and print with a plan.
pub fn pack(value: &impl Serialize) -> *mut List {
    let mut bytes = encode(value);
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    // SAFETY: it appends integers to a list of them.
    let append = |list, word: &[u8; 4]| unsafe { pg_sys::lappend_int(list, i32::from_le_bytes(*word)) };
    bytes.as_chunks().0.iter().fold(null_mut(), append)
}

/// # Safety
/// `list` came from [`pack`].
pub unsafe fn unpack<T: DeserializeOwned>(list: *const List) -> T {
    // SAFETY: the caller's promise.
    let words: Vec<_> = unsafe { cells(list).iter().map(|cell| cell.int_value.to_le_bytes()).collect() };
    decode(0, words.as_flattened()).expect("it was packed as this type")
}
