//! Builds and prices the nested loop that works in batches.

use super::form::{Form, Sides};
use super::spec::Reading;
use super::{batch, targets};
use crate::custom_scan::pack;
use crate::nodes::{downcast, in_context, items, list_of, new_node};
use pgrx::pg_sys::{self, NodeTag, Path, PlannerInfo};
use std::ptr::null_mut;

/// The first batch where not all the rows may be wanted, and nothing says how many.
const FIRST_BATCH: f64 = 16.0;

/// # Safety
/// The planner has just made its own paths for this join.
pub unsafe fn offer(sides: &Sides) -> Option<()> {
    // SAFETY: the caller's promise. A subquery's paths scan paths of its own planner.
    unsafe {
        let (root, inner) = (&mut *sides.root, &*sides.inner);
        let form = match inner.rtekind {
            // With one outer row there is nothing to share.
            _ if (*sides.outer).rows <= 1.0 => None,
            pg_sys::RTEKind::RTE_SUBQUERY => Form::nearest(sides),
            pg_sys::RTEKind::RTE_RELATION => Form::within(sides),
            _ => None,
        }?;
        let tables = targets::Tables::of(&form)?;
        let parameter = new_parameter(root);
        let inner_path = if inner.rtekind == pg_sys::RTEKind::RTE_RELATION {
            tables.path(inner.reltarget, null_mut(), parameter)
        } else {
            let scan = downcast::<pg_sys::SubqueryScanPath>(items::<Path>(inner.pathlist).next()?)?;
            let scan = duplicate(scan);
            (*scan).subpath = with_join((*scan).subpath, &form, &tables, parameter)?;
            scan.cast()
        };
        let needs = (*inner_path).param_info.as_ref().map_or(null_mut(), |needs| needs.ppi_req_outer);
        if !pg_sys::bms_is_subset(needs, (*sides.outer).relids) {
            return None;
        }

        let is_usable = |path: &*mut Path| (**path).param_info.is_null();
        for outer in items::<Path>((*sides.outer).pathlist).filter(is_usable) {
            let order = pg_sys::build_join_pathkeys(root, sides.joined, sides.kind, (*outer).pathkeys);
            let first_batch = first_batch(root, order, (*sides.joined).rows / (*outer).rows);
            let custom = new_node::<pg_sys::CustomPath>();
            custom.path = Path { type_: NodeTag::T_CustomPath, pathtype: NodeTag::T_CustomScan, ..*outer };
            (custom.path.parallel_aware, custom.path.parallel_safe, custom.path.parallel_workers) =
                (false, false, 0);
            custom.path.total_cost += (*outer).rows * pg_sys::cpu_operator_cost;
            let reading =
                Reading { parameter, function: form.distance.function, first_size: first_batch as usize };
            custom.custom_private = list_of([pack(&reading), list_of(form.outer.iter().copied())]);
            (custom.custom_paths, custom.methods) = (list_of([outer]), batch::METHODS.of_path());

            let (batched, mut workspace) = (&raw mut custom.path, pg_sys::JoinCostWorkspace::default());
            pg_sys::initial_cost_nestloop(root, &mut workspace, sides.kind, batched, inner_path, sides.extra);
            let path = pg_sys::create_nestloop_path(
                root,
                sides.joined,
                sides.kind,
                &mut workspace,
                sides.extra,
                batched,
                inner_path,
                (*sides.extra).restrictlist,
                order,
                null_mut(),
            );
            let path = &mut (*path).jpath.path;
            let first = first_batch.min((*outer).rows);
            let outer_cost = |rows: f64| {
                (*outer).startup_cost
                    + (custom.path.total_cost - (*outer).startup_cost) * rows / (*outer).rows
            };
            path.startup_cost = outer_cost(first) + tables.cost(first);
            path.total_cost = outer_cost((*outer).rows) + tables.cost((*outer).rows);
            pg_sys::add_path(sides.joined, path);
        }
        Some(())
    }
}

/// How many outer rows to read first. Batches grow from there.
unsafe fn first_batch(root: &PlannerInfo, order: *mut pg_sys::List, rows_each: f64) -> f64 {
    // SAFETY: `root` is the planner's.
    let reads_all = unsafe {
        let query = &*root.parse;
        query.hasAggs && query.groupClause.is_null()
            || !pg_sys::pathkeys_contained_in(root.query_pathkeys, order)
    };
    match root.tuple_fraction {
        _ if reads_all => f64::INFINITY,
        ..=0.0 => f64::INFINITY,
        ..1.0 => FIRST_BATCH,
        rows => (rows / rows_each.max(1.0)).ceil(),
    }
}

/// A place among the executor's parameters, which no expression uses.
unsafe fn new_parameter(root: &mut PlannerInfo) -> i32 {
    // SAFETY: the list must outlive the genetic optimizer's short-lived contexts.
    unsafe {
        let (_context, types) = (in_context(root.planner_cxt), &mut (*root.glob).paramExecTypes);
        *types = pg_sys::lappend_oid(*types, pg_sys::InvalidOid);
        (**types).length - 1
    }
}

/// A shallow copy.
unsafe fn duplicate<T: Copy>(path: *const T) -> *mut T {
    // SAFETY: it points at a whole `T`.
    unsafe {
        let copy = pg_sys::palloc(size_of::<T>()).cast::<T>();
        copy.write(*path);
        copy
    }
}

/// A copy of the subquery's `path`, with the join in the place of the table's scan and its sort.
unsafe fn with_join(
    path: *mut Path,
    form: &Form,
    tables: &targets::Tables,
    parameter: i32,
) -> Option<*mut Path> {
    macro_rules! above {
        ($type:ident) => {{
            let step = duplicate(path.cast::<pg_sys::$type>());
            (*step).subpath = with_join((*step).subpath, form, tables, parameter)?;
            (*step).path.startup_cost = (*(*step).subpath).startup_cost;
            (*step).path.total_cost = (*(*step).subpath).total_cost;
            Some(step.cast())
        }};
    }
    // SAFETY: the tag tells the type, and an incremental sort begins as a sort does.
    unsafe {
        let is_sort = matches!((*path).type_, NodeTag::T_SortPath | NodeTag::T_IncrementalSortPath);
        let scan = if is_sort { (*path.cast::<pg_sys::SortPath>()).subpath } else { path };
        match (*path).type_ {
            _ if (*scan).parent == form.table => {
                Some(tables.path((*path).pathtarget, (*path).pathkeys, parameter))
            }
            NodeTag::T_LimitPath => above!(LimitPath),
            NodeTag::T_ProjectionPath => above!(ProjectionPath),
            NodeTag::T_WindowAggPath => above!(WindowAggPath),
            _ if is_sort => {
                let input = with_join(scan, form, tables, parameter)?;
                Some(
                    pg_sys::create_sort_path(form.root, (*path).parent, input, (*path).pathkeys, -1.0).cast(),
                )
            }
            _ => None,
        }
    }
}
