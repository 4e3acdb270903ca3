//! The search's path, and the plan node made from it.

use super::costs::{NANOS_PER_COST, Prices, distance_nanos};
use super::order::{Measure, Monotone, Threshold, first_sort_key};
use super::shape::{self, Shape};
use crate::custom_scan::pack;
use crate::index::{Distance, IndexRelation};
use crate::nodes::{cells, downcast, items, list_of, new_node};
use crate::scan::{self, Expressions, Spec};
use crate::storage::Heap;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, IndexOptInfo, List, Path, PlannerInfo, RelOptInfo};
use std::ptr::null_mut;

/// The distance of one of our indexes that the query may use, and whether the index has lists.
///
/// # Safety
/// The planner holds a lock on `index`.
pub unsafe fn usable_index(index: &IndexOptInfo) -> Option<(Distance, bool)> {
    // SAFETY: the caller's promise.
    unsafe {
        let covers_the_query = index.indpred.is_null() || index.predOK;
        if !(pg_sys::enable_indexscan && index.amcanorderbyop && !index.hypothetical && covers_the_query) {
            return None;
        }
        let relation = pg_sys::index_open(index.indexoid, pg_sys::NoLock as i32);
        let ours = IndexRelation::new(relation).map(|index| (index.distance(), index.has_lists()));
        pg_sys::index_close(relation, pg_sys::NoLock as i32);
        ours
    }
}

/// One of a table's indexes that can give the query's order.
pub struct Match {
    index: *mut IndexOptInfo,
    distance: Distance,
    has_lists: bool,
    measure: Measure,
    descends: bool,
    nulls_first: bool,
}

/// # Safety
/// `rel` is one of `root`'s relations, and its paths have been made.
pub unsafe fn matches(root: &mut PlannerInfo, rel: &mut RelOptInfo) -> Vec<Match> {
    // SAFETY: the caller's promise. The planner holds a lock on each index of the list.
    unsafe {
        let indexes = items::<IndexOptInfo>(rel.indexlist);
        let matched = |index: *mut IndexOptInfo| {
            let (distance, has_lists) = usable_index(&*index)?;
            let (key, descends, nulls_first) = first_sort_key(root, rel)?;
            let measure =
                Monotone::of(key, index, distance.function).filter(|key| key.falls == descends)?.measure;
            Some(Match { index, distance, has_lists, measure, descends, nulls_first })
        };
        indexes.filter_map(matched).collect()
    }
}

/// # Safety
/// The planner has just made `rel`'s own paths.
pub unsafe fn offer(root: &mut PlannerInfo, rel: &mut RelOptInfo, table: pg_sys::Oid) {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(shape) = Shape::of(root).filter(|_| rel.lateral_relids.is_null()) else { return };
        for matched in matches(root, rel).into_iter().filter(|_| Heap::is_standard_table(table)) {
            let path = search_path(root, rel, &shape, matched);
            pg_sys::add_path(rel, path);
        }
    }
}

unsafe fn search_path(
    root: &mut PlannerInfo,
    rel: &mut RelOptInfo,
    shape: &Shape,
    Match { index, distance: Distance { function, kind, metric }, has_lists, measure, descends, nulls_first }: Match,
) -> *mut Path {
    // SAFETY: as in `offer`.
    unsafe {
        // Past an outer join, a row that a search missed would turn into a row of NULLs.
        let conditions =
            items::<pg_sys::RestrictInfo>(rel.baserestrictinfo).filter(|_| root.join_info_list.is_null());
        let threshold = conditions
            .filter_map(|condition| Threshold::of((*condition).clause.cast(), index, function, measure.query))
            .next();
        let rows = shape::rows_needed(root);
        let k = shape::estimate(root, rows);

        let bitmap = bitmap_path(root, rel);
        let bitmap_rows = bitmap.map_or(0.0, |(_, _, share)| share * rel.tuples);
        let prices = Prices {
            table_rows: (*index).tuples.max(1.0),
            table_pages: rel.pages as f64,
            passing_rows: rel.rows,
            candidate: if has_lists { Prices::LIST_CANDIDATE } else { Prices::GRAPH_CANDIDATE },
            test: rel.baserestrictcost.per_tuple / pg_sys::cpu_operator_cost.max(1e-9) * 10.0,
            distance: distance_nanos(kind, measure.column),
            bitmap: bitmap.map_or(f64::INFINITY, |(_, cost, _)| 8000.0 + 40.0 * bitmap_rows + 20.0 * cost),
            bitmap_rows,
        };
        let spec = Spec {
            index: (*index).indexoid,
            kind,
            metric,
            is_bounded: shape.is_bounded,
            ties: shape.ties,
            nan_first: descends,
            nulls_first,
            skips_nulls: rules_out_null(rel, measure.column),
            threshold: threshold.as_ref().map_or((1.0, 0.0), |threshold| (threshold.scale, threshold.shift)),
            prices,
        };
        let bound = threshold.map_or(null_mut(), |threshold| threshold.bound);
        let expressions =
            Expressions { call: measure.call, column: measure.column, query: measure.query, rows, bound };

        // The search falls back on the exact plans' own steps, so it is never much worse than they are, and
        // where the estimates are wrong it is far better. So it undercuts them.
        let rival = cheapest_exact(root, rel, k);
        let custom = new_node::<pg_sys::CustomPath>();
        let path = &mut custom.path;
        (path.pathtype, path.parent, path.pathtarget) =
            (pg_sys::NodeTag::T_CustomScan, &raw mut *rel, rel.reltarget);
        path.pathkeys = list_of(items::<pg_sys::PathKey>(root.query_pathkeys).take(1));
        path.startup_cost = (prices.best(k) / NANOS_PER_COST).min(0.9 * rival);
        path.rows = if shape.is_bounded { rel.rows.min(k) } else { rel.rows };
        let each_row =
            if shape.is_bounded { pg_sys::cpu_tuple_cost } else { prices.table_rows / rel.rows.max(1.0) };
        path.total_cost = path.startup_cost
            + (path.rows * each_row).min(if shape.is_bounded {
                0.05 * rival
            } else {
                4.0 * cheapest_exact(root, rel, f64::INFINITY) + rel.rows
            });
        custom.flags = pg_sys::CUSTOMPATH_SUPPORT_PROJECTION;
        custom.custom_paths = list_of(bitmap.map(|(path, ..)| path));
        custom.custom_private = list_of([pack(&spec), expressions.to_list()]);
        custom.methods = scan::METHODS.of_path();
        (&raw mut *custom).cast()
    }
}

/// Whether no row passes `rel`'s filter in which `column` is NULL.
unsafe fn rules_out_null(rel: &RelOptInfo, column: *mut pg_sys::Node) -> bool {
    let test = new_node::<pg_sys::NullTest>();
    (test.arg, test.nulltesttype, test.location) = (column.cast(), pg_sys::NullTestType::IS_NOT_NULL, -1);
    // SAFETY: as in `offer`.
    unsafe { pg_sys::predicate_implied_by(list_of([&raw mut *test]), rel.baserestrictinfo, false) }
}

/// The least that an exact plan costs for the first `k` rows. One that has the order stops after them.
unsafe fn cheapest_exact(root: &PlannerInfo, rel: &RelOptInfo, k: f64) -> f64 {
    // SAFETY: as in `offer`.
    unsafe {
        let cost = |path: &Path| {
            let is_ordered =
                items::<pg_sys::PathKey>(path.pathkeys).next() == items(root.query_pathkeys).next();
            let share = if is_ordered { (k / path.rows).min(1.0) } else { 1.0 };
            path.startup_cost + share * (path.total_cost - path.startup_cost)
        };
        let paths = items::<Path>(rel.pathlist).chain(items(rel.partial_pathlist)).map(|path| &*path);
        let exact =
            paths.filter(|path| path.param_info.is_null() && path.pathtype != pg_sys::NodeTag::T_CustomScan);
        exact.map(cost).fold(f64::MAX, f64::min)
    }
}

/// The cheapest way to a bitmap of the filter's rows, its cost, and the share of the table that it holds.
///
/// # Safety
/// The planner has made `rel`'s index paths.
pub unsafe fn bitmap_path(
    root: &mut PlannerInfo,
    rel: &mut RelOptInfo,
) -> Option<(*mut pg_sys::BitmapHeapPath, f64, f64)> {
    // SAFETY: as in `offer`. The list is in the order of cost.
    unsafe {
        let source =
            items::<Path>(rel.pathlist).filter(|path| (**path).param_info.is_null()).find_map(|path| {
                let from_index = downcast::<pg_sys::IndexPath>(path).filter(|path| {
                    let index = &*path.indexinfo;
                    index.amhasgetbitmap
                        && path.indexorderbys.is_null()
                        && !(path.indexclauses.is_null() && index.indpred.is_null())
                });
                downcast::<pg_sys::BitmapHeapPath>(path)
                    .map(|path| path.bitmapqual)
                    .or(from_index.map(|_| path))
            });
        let (source, mut cost, mut share) = (source.filter(|_| pg_sys::enable_bitmapscan)?, 0.0, 0.0);
        pg_sys::cost_bitmap_tree_node(source, &mut cost, &mut share);
        // A path of its own, since the planner frees those that it finds no better than another.
        Some((pg_sys::create_bitmap_heap_path(root, rel, source, null_mut(), 1.0, 0), cost, share))
    }
}

/// Of each plan made from a [`bitmap_path`], the part that makes the bitmap.
///
/// # Safety
/// Each is a bitmap scan, perhaps under a one-time filter.
pub unsafe fn bitmap_plans(scans: *mut List) -> *mut List {
    // SAFETY: the caller's promise.
    unsafe {
        list_of(items::<pg_sys::Plan>(scans).map(|mut scan| {
            while (*scan).type_ != pg_sys::NodeTag::T_BitmapHeapScan {
                scan = (*scan).lefttree;
            }
            (*scan).lefttree
        }))
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn plan_search(
    _root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    path: *mut pg_sys::CustomPath,
    columns: *mut List,
    conditions: *mut List,
    children: *mut List,
) -> *mut pg_sys::Plan {
    // SAFETY: `search_path` made the path, and a child is a bitmap scan, perhaps under a one-time filter.
    unsafe {
        let node = new_node::<pg_sys::CustomScan>();
        (node.scan.scanrelid, node.scan.plan.targetlist) = ((*rel).relid, columns);
        node.scan.plan.qual = pg_sys::extract_actual_clauses(conditions, false);
        let [spec, expressions] = cells((*path).custom_private) else {
            unreachable!("the path has two parts")
        };
        (node.custom_private, node.custom_exprs) = (spec.ptr_value.cast(), expressions.ptr_value.cast());
        node.custom_plans = bitmap_plans(children);
        (node.flags, node.methods) = ((*path).flags, scan::METHODS.of_plan());
        (&raw mut *node).cast()
    }
}
