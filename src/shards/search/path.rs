//! The path that asks a shard for its first rows, and the plan node made from it.

use super::{METHODS, Spec};
use crate::custom_scan::pack;
use crate::nodes::{cells, contains, copy, downcast, items, list_of, new_node};
use crate::planner::order::first_sort_key;
use crate::planner::shape::{self, Shape};
use crate::shards::foreign::{Shippable, is_postgres_fdw};
use crate::shards::{is_distance, parts, parts_of, sorts_by_distance};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, List, Node, Oid, PlannerInfo, RelOptInfo, RestrictInfo};

unsafe extern "C-unwind" {
    fn get_partition_qual_relid(table: Oid) -> *mut Node;
}

/// # Safety
/// The planner has just made the paths of `rel`, which is the foreign table `table`.
pub unsafe fn offer(root: &mut PlannerInfo, rel: &mut RelOptInfo, table: Oid) -> Option<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let shape = Shape::of(root).filter(|shape| shape.is_bounded && rel.lateral_relids.is_null())?;
        let (key, descends, nulls_first) = first_sort_key(root, rel)?;
        let distances: Vec<_> = parts(key).into_iter().filter(|part| is_distance(*part)).collect();
        let shippable = distances.first().and_then(|_| Shippable::of(table))?;
        let condition: *mut Node =
            pg_sys::make_ands_explicit(pg_sys::extract_actual_clauses(rel.baserestrictinfo, false)).cast();
        let (rows, columns) =
            (shape::rows_needed(root), parts_of::<pg_sys::Var>((*rel.reltarget).exprs.cast()));
        let named = columns.iter().filter(|column| (***column).varattno != 0).map(|column| column.cast());
        // The shard may test conditions in any order, and a user's own could tell of a row that a policy hides.
        let may_go_first =
            |condition| pg_sys::restriction_is_securely_promotable(condition, &raw const *rel as *mut _);
        if !items(rel.baserestrictinfo).all(may_go_first)
            || !shippable.allows(list_of(named.chain([key, rows, condition])).cast())
        {
            return None;
        }
        let parents = rel.top_parent_relids;
        let parent = if parents.is_null() { rel.relid as i32 } else { pg_sys::bms_next_member(parents, -1) };
        let spec = Spec {
            user: rel.userid.to_u32(),
            to_parent: parent - rel.relid as i32,
            may_be_skipped: may_be_skipped(rel, table),
            ties: shape.ties,
            descends,
            nulls_first,
        };
        let row = list_of(
            [key, rows, condition]
                .into_iter()
                .chain(distances)
                .chain(columns.into_iter().map(<*mut _>::cast)),
        );

        // The other paths make the same round trips, and then fetch more rows.
        let rival =
            items::<pg_sys::Path>(rel.pathlist).map(|path| (*path).startup_cost).fold(f64::MAX, f64::min);
        let custom = new_node::<pg_sys::CustomPath>();
        let path = &mut custom.path;
        (path.pathtype, path.parent, path.pathtarget) =
            (pg_sys::NodeTag::T_CustomScan, &raw mut *rel, rel.reltarget);
        path.pathkeys = list_of(items::<pg_sys::PathKey>(root.query_pathkeys).take(1));
        path.rows = rel.rows.min(shape::estimate(root, rows));
        (path.startup_cost, path.total_cost) =
            (0.5 * rival, 0.5 * rival + path.rows * pg_sys::cpu_operator_cost);
        (custom.flags, custom.methods) = (pg_sys::CUSTOMPATH_SUPPORT_PROJECTION, METHODS.of_path());
        custom.custom_private = list_of([pack(&spec), row]);
        pg_sys::add_path(rel, &raw mut custom.path);
        Some(())
    }
}

/// Whether the table is behind a one-time filter, or can be pruned by a value that only the running plan has.
unsafe fn may_be_skipped(rel: &RelOptInfo, table: Oid) -> bool {
    // SAFETY: as in `offer`.
    unsafe {
        let is_late = |node: *mut Node| {
            downcast::<pg_sys::Param>(node)
                .is_some_and(|value| value.paramkind == pg_sys::ParamKind::PARAM_EXEC)
        };
        let is_in_bounds = |node: *mut Node| {
            downcast::<pg_sys::Var>(node).is_some_and(|own| {
                contains(pg_sys::ffi::pg_guard_ffi_boundary(|| get_partition_qual_relid(table)), &|part| {
                    downcast::<pg_sys::Var>(part).is_some_and(|key| key.varattno == own.varattno)
                })
            })
        };
        items::<RestrictInfo>(rel.baserestrictinfo).any(|condition| {
            let clause = (*condition).clause.cast();
            (*condition).pseudoconstant || contains(clause, &is_late) && contains(clause, &is_in_bounds)
        })
    }
}

/// Stops postgres_fdw from sending the LIMIT itself, which would make a search that lacks the caller's settings.
///
/// # Safety
/// `sorted` is `root`'s relation for its ORDER BY.
pub unsafe fn keep_limit_here(root: &PlannerInfo, sorted: &mut RelOptInfo) {
    // SAFETY: the caller's promise.
    unsafe {
        if !sorted.fdwroutine.is_null()
            && Shape::of(root).is_some()
            && sorts_by_distance(&*root.parse)
            && is_postgres_fdw(sorted.serverid)
        {
            sorted.fdwroutine = std::ptr::null_mut();
        }
    }
}

#[pg_guard]
pub(super) unsafe extern "C-unwind" fn plan(
    _root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    path: *mut pg_sys::CustomPath,
    columns: *mut List,
    _conditions: *mut List,
    _children: *mut List,
) -> *mut pg_sys::Plan {
    // SAFETY: `offer` made the path.
    unsafe {
        let [spec, row] = cells((*path).custom_private) else { unreachable!("the path has two parts") };
        let row = copy(row.ptr_value.cast::<List>());
        let entry = |(part, number)| pg_sys::makeTargetEntry(part, number, std::ptr::null_mut(), false);
        let scan = new_node::<pg_sys::CustomScan>();
        (scan.scan.scanrelid, scan.scan.plan.targetlist) = ((*rel).relid, columns);
        (scan.custom_private, scan.custom_scan_tlist) =
            (spec.ptr_value.cast(), list_of(items(row).zip(1..).map(entry)));
        // The planner looks only here for the parameters whose change must start the node again.
        scan.custom_exprs = list_of(parts_of::<pg_sys::Param>(row.cast()));
        (scan.flags, scan.methods) = ((*path).flags, METHODS.of_plan());
        &raw mut scan.scan.plan
    }
}
