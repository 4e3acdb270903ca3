//! Keeps the order above a search that streams.
//!
//! Under a join or row locks, a search cannot know how many rows will be needed, and it may find a near row
//! after it has returned farther ones. Dropping that row could leave the answer short. So it is returned,
//! and the plan takes the LIMIT's rows from the stream and sorts them before anything depends on the order.

use super::shape::{self, Shape};
use crate::nodes::{downcast, items};
use pgrx::pg_sys::{self, NodeTag, Path, PlannerInfo, RelOptInfo};
use std::ptr::null_mut;

/// # Safety
/// `output` is the query's final relation.
pub unsafe fn add(root: &mut PlannerInfo, output: &RelOptInfo) {
    // SAFETY: the caller's promise. The first slot of the planner's array is unused, and others may be.
    unsafe {
        let rels = root.simple_rel_array;
        let mut tables = (1..root.simple_rel_array_size as usize).filter_map(|at| (*rels.add(at)).as_mut());
        if Shape::of(root).is_none_or(|shape| shape.is_bounded)
            || tables.all(|table| super::path::matches(root, table).is_empty())
        {
            return;
        }
        for top in items::<Path>(output.pathlist).filter_map(|path| downcast::<pg_sys::LimitPath>(path)) {
            let window = std::iter::successors(Some(top.subpath), |path| below(*path))
                .find_map(|path| downcast::<pg_sys::WindowAggPath>(path));
            let (input, keys) = match window {
                Some(window) => (&mut window.subpath, root.window_pathkeys),
                None => (&mut top.subpath, root.sort_pathkeys),
            };
            let mut steps = std::iter::successors(Some(*input), |path| below(*path));
            if steps.any(|path| matches!((*path).type_, NodeTag::T_SortPath | NodeTag::T_GatherMergePath)) {
                continue;
            }
            let (rel, rows) = ((**input).parent, shape::rows_needed(root));
            let k = shape::estimate(root, rows) as i64;
            let taken = pg_sys::create_limit_path(root, rel, *input, null_mut(), rows, top.limitOption, 0, k);
            let sorted = pg_sys::create_sort_path(root, rel, taken.cast(), keys, -1.0);
            ((*taken).path.pathtarget, (*sorted).path.pathtarget) =
                ((**input).pathtarget, (**input).pathtarget);
            let locks = downcast::<pg_sys::LockRowsPath>(*input).filter(|_| root.parent_root.is_null());
            *input = sorted.cast();
            // WHERE CURRENT OF takes a cursor's row to be the one locked last, so each is locked again as it leaves.
            if let Some(locks) = locks {
                *input =
                    pg_sys::create_lockrows_path(root, rel, *input, locks.rowMarks, locks.epqParam).cast();
            }
        }
    }
}

/// The input of a step that the planner may put between a join and the LIMIT.
unsafe fn below(path: *mut Path) -> Option<*mut Path> {
    // SAFETY: the tag tells the type.
    unsafe {
        Some(match (*path).type_ {
            NodeTag::T_ProjectionPath => (*path.cast::<pg_sys::ProjectionPath>()).subpath,
            NodeTag::T_ProjectSetPath => (*path.cast::<pg_sys::ProjectSetPath>()).subpath,
            NodeTag::T_LockRowsPath => (*path.cast::<pg_sys::LockRowsPath>()).subpath,
            NodeTag::T_SortPath | NodeTag::T_IncrementalSortPath => {
                (*path.cast::<pg_sys::SortPath>()).subpath
            }
            _ => return None,
        })
    }
}
