//! Offers the planner an approximate search for `ORDER BY distance LIMIT k`, and nowhere else.

pub mod costs;
pub mod order;
mod path;
mod resort;
pub mod shape;

pub use costs::{Prices, is_toasted};
pub use path::{bitmap_path, bitmap_plans, plan_search, usable_index};

use crate::shards;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, PlannerInfo, RelOptInfo};
use std::ffi::c_void;
use std::sync::OnceLock;

/// The hooks that were there before ours.
static EARLIER: OnceLock<(pg_sys::set_rel_pathlist_hook_type, pg_sys::create_upper_paths_hook_type)> =
    OnceLock::new();

/// Opening one of our indexes loads the library, which is in time for these hooks even in a first query.
pub fn install() {
    // SAFETY: hooks are set once, on the backend's thread.
    unsafe {
        EARLIER.get_or_init(|| (pg_sys::set_rel_pathlist_hook, pg_sys::create_upper_paths_hook));
        pg_sys::set_rel_pathlist_hook = Some(on_table);
        pg_sys::create_upper_paths_hook = Some(on_stage);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_table(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    number: pg_sys::Index,
    entry: *mut pg_sys::RangeTblEntry,
) {
    // SAFETY: the arguments are the planner's, and the other hook is guarded as pgrx guards its bindings.
    unsafe {
        if let Some((Some(earlier), _)) = EARLIER.get() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| earlier(root, rel, number, entry));
        }
        if !(*rel).indexlist.is_null() && (*entry).tablesample.is_null() && !pg_sys::is_dummy_rel(rel) {
            path::offer(&mut *root, &mut *rel, (*entry).relid);
        }
        if (*entry).relkind as u8 == pg_sys::RELKIND_FOREIGN_TABLE
            && !(*entry).inh
            && !pg_sys::is_dummy_rel(rel)
        {
            shards::search::offer(&mut *root, &mut *rel, (*entry).relid);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_stage(
    root: *mut PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
    extra: *mut c_void,
) {
    // SAFETY: as above.
    unsafe {
        if let Some((_, Some(earlier))) = EARLIER.get() {
            pg_sys::ffi::pg_guard_ffi_boundary(|| earlier(root, stage, input, output, extra));
        }
        if stage == pg_sys::UpperRelationKind::UPPERREL_ORDERED {
            shards::citus::check_settings_were_added(&*(*root).parse);
            shards::search::keep_limit_here(&*root, &mut *output);
        }
        if stage == pg_sys::UpperRelationKind::UPPERREL_FINAL {
            resort::add(&mut *root, &*output);
        }
    }
}
