//! Runs plain SQL's nearest-neighbour joins in batches.
//!
//! The plan stays PostgreSQL's own nested loop, so join types, output columns, privileges and row security
//! are what they would have been. Two nodes are put into it:
//!
//! ```text
//! Nested Loop
//!   ->  kNN Batch          reads the outer rows ahead, and keeps their vectors
//!   ->  Limit
//!         ->  kNN Join     joins a whole batch when first asked, then returns each row's own neighbours
//! ```

mod answers;
mod batch;
mod explain;
mod form;
mod members;
mod node;
mod path;
mod search;
mod spec;
mod targets;

use crate::settings::ENABLE_KNN_JOIN;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, JoinType, RelOptInfo};
use std::sync::OnceLock;

/// The hook that was there before ours.
static EARLIER: OnceLock<pg_sys::set_join_pathlist_hook_type> = OnceLock::new();

/// A distance's support function loads the library before joins are planned, even in a first query.
pub fn install() {
    batch::METHODS.register();
    node::METHODS.register();
    // SAFETY: hooks are set once, on the backend's thread.
    unsafe {
        EARLIER.get_or_init(|| pg_sys::set_join_pathlist_hook);
        pg_sys::set_join_pathlist_hook = Some(on_join);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_join(
    root: *mut pg_sys::PlannerInfo,
    joined: *mut RelOptInfo,
    outer: *mut RelOptInfo,
    inner: *mut RelOptInfo,
    kind: JoinType::Type,
    extra: *mut pg_sys::JoinPathExtraData,
) {
    // SAFETY: the arguments are the planner's, and the other hook is guarded as pgrx guards its bindings.
    unsafe {
        if let Some(Some(earlier)) = EARLIER.get() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| earlier(root, joined, outer, inner, kind, extra));
        }
        if ENABLE_KNN_JOIN.get()
            && matches!(
                kind,
                JoinType::JOIN_INNER | JoinType::JOIN_LEFT | JoinType::JOIN_SEMI | JoinType::JOIN_ANTI
            )
            && (*inner).reloptkind == pg_sys::RelOptKind::RELOPT_BASEREL
            && (*joined).lateral_relids.is_null()
            && pg_sys::bms_is_subset((*inner).lateral_relids, (*outer).relids)
        {
            path::offer(&form::Sides { root, joined, outer, inner, kind, extra });
        }
    }
}
