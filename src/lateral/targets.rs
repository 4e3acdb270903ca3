//! The paths that take the place of the scan of the targets: one for the table, or for each of its partitions.

use super::form::{Form, uses_any};
use super::node;
use super::spec::{Expressions, Spec};
use crate::custom_scan::pack;
use crate::nodes::{Changed, items, list_of, new_node};
use crate::planner::costs::{NANOS_PER_COST, Prices, distance_nanos};
use crate::planner::{bitmap_path, shape, usable_index};
use crate::storage::Heap;
use pgrx::pg_sys::{self, IndexOptInfo, List, Node, Path, RelOptInfo, RestrictInfo};
use std::ptr::null_mut;

/// The matches that a row is taken to have within a radius.
const USUAL_MATCHES: f64 = 10.0;

struct Table {
    rel: *mut RelOptInfo,
    /// The steps down to it from the table that the query names.
    descent: Vec<*mut pg_sys::AppendRelInfo>,
    index: Option<pg_sys::Oid>,
    bitmap: Option<*mut pg_sys::BitmapHeapPath>,
    passing_rows: f64,
    pass_cost: f64,
}

pub struct Tables<'a> {
    form: &'a Form,
    tables: Vec<Table>,
    k: f64,
}

/// `tree` in terms of the partition that `descent` leads to.
unsafe fn translated<T>(form: &Form, descent: &[*mut pg_sys::AppendRelInfo], tree: *mut T) -> *mut T {
    // SAFETY: `tree` is an expression on the form's table, or a list of them.
    let step = |tree: *mut Node, step: &*mut _| unsafe {
        pg_sys::adjust_appendrel_attrs(form.root, tree, 1, &mut { *step })
    };
    descent.iter().fold(tree.cast(), step).cast()
}

impl<'a> Tables<'a> {
    /// `None` if some of the rows are not in ordinary tables.
    ///
    /// # Safety
    /// The paths of the form's table have been made.
    pub unsafe fn of(form: &'a Form) -> Option<Tables<'a>> {
        let rows = form.expressions.rows;
        // SAFETY: the caller's promise.
        unsafe {
            let k = if rows.is_null() { USUAL_MATCHES } else { shape::estimate(&mut *form.root, rows) };
            let mut tables = Tables { form, tables: Vec::new(), k };
            tables.add(form.table, Vec::new())?;
            Some(tables).filter(|tables| !tables.tables.is_empty())
        }
    }

    unsafe fn add(&mut self, rel: *mut RelOptInfo, descent: Vec<*mut pg_sys::AppendRelInfo>) -> Option<()> {
        // SAFETY: as in `of`. The planner holds a lock on each table, and has no `rel` for a pruned partition.
        unsafe {
            if rel.is_null() || pg_sys::is_dummy_rel(rel) {
                return Some(());
            }
            let root = &*self.form.root;
            let entry = &**root.simple_rte_array.add((*rel).relid as usize);
            if entry.rtekind != pg_sys::RTEKind::RTE_RELATION || !entry.tablesample.is_null() {
                return None;
            }
            if entry.inh {
                let steps = items::<pg_sys::AppendRelInfo>(root.append_rel_list);
                return steps.filter(|step| (**step).parent_relid == (*rel).relid).try_for_each(|step| {
                    let child = *root.simple_rel_array.add((*step).child_relid as usize);
                    self.add(child, [&descent[..], &[step]].concat())
                });
            }
            Heap::is_standard_table(entry.relid)
                .then(|| self.tables.push(Table::new(self.form, &mut *rel, descent)))
        }
    }

    /// What joining so many queries costs.
    pub fn cost(&self, queries: f64) -> f64 {
        let Form { distance, expressions, group_share, matching_share, .. } = *self.form;
        // SAFETY: the column is of the distance's kind, and the rest are plain reads.
        unsafe {
            let nanos = distance_nanos(distance.kind, expressions.column);
            let measure = nanos / 25.0 * pg_sys::cpu_operator_cost;
            // Vectors that are in memory are compared quickly, and by a matrix product if queries are many.
            let pair = measure / (queries * group_share).clamp(4.0, 50.0);
            let each = |table: &Table| {
                let (rel, targets) = (&*table.rel, table.passing_rows * group_share);
                let read = table.passing_rows * (queries * group_share).min(1.0) * measure;
                let all_pairs = table.pass_cost + read + queries * targets * pair;
                let prices = Prices {
                    table_rows: rel.tuples.max(1.0),
                    table_pages: rel.pages as f64,
                    passing_rows: targets,
                    candidate: Prices::LIST_CANDIDATE,
                    test: 10.0,
                    distance: nanos,
                    bitmap: f64::INFINITY,
                    bitmap_rows: 0.0,
                };
                // The join falls back on one search a query, and mostly does far better.
                let search = prices.search(self.k, targets * matching_share, false) / NANOS_PER_COST;
                let by_index = table
                    .index
                    .filter(|_| !expressions.rows.is_null())
                    .map(|_| search * (1.0 + queries / 2.0));
                all_pairs.min(by_index.unwrap_or(f64::INFINITY))
                    + queries * self.k.min(targets) * pg_sys::cpu_tuple_cost
            };
            self.tables.iter().map(each).sum()
        }
    }

    /// The neighbours of the current outer row, as the columns `output` in the order `order`.
    ///
    /// # Safety
    /// Both are in terms of the form's table.
    pub unsafe fn path(&self, output: *mut pg_sys::PathTarget, order: *mut List, batch: i32) -> *mut Path {
        let Form { root, table: parent, .. } = *self.form;
        // SAFETY: the caller's promise.
        unsafe {
            let paths: Vec<_> =
                self.tables.iter().map(|table| self.table_path(table, output, batch)).collect();
            let path = if self.tables[0].rel == parent {
                let is_sorted = !self.form.expressions.rows.is_null();
                (*{ paths[0] }).pathkeys =
                    list_of(items::<Node>((*root).query_pathkeys).take(is_sorted.into()));
                paths[0]
            } else {
                let (paths, none) = (list_of(paths), null_mut());
                let append =
                    pg_sys::create_append_path(root, parent, paths, none, none, null_mut(), 0, false, -1.0);
                (*append).path.pathtarget = output;
                append.cast()
            };
            if pg_sys::pathkeys_contained_in(order, (*path).pathkeys) {
                return path;
            }
            pg_sys::create_sort_path(root, parent, path, order, -1.0).cast()
        }
    }

    unsafe fn table_path(&self, table: &Table, output: *mut pg_sys::PathTarget, batch: i32) -> *mut Path {
        let form = self.form;
        // SAFETY: as in `path`.
        unsafe {
            let entry = &**(*form.root).simple_rte_array.add((*form.table).relid as usize);
            let spec = Spec {
                index: table.index,
                function: form.distance.function,
                batch,
                tables: self.tables.len(),
                ties: form.ties,
                nan_first: form.nan_first,
                nulls_first: form.nulls_first,
                hides_rows: !entry.securityQuals.is_null(),
                threshold: form.threshold,
                passing_rows: table.passing_rows,
                group_share: form.group_share,
                matching_share: form.matching_share,
                pass_cost: table.pass_cost,
            };
            let expressions = translated(form, &table.descent, form.expressions.to_list());
            let custom = new_node::<pg_sys::CustomPath>();
            let path = &mut custom.path;
            (path.pathtype, path.parent) = (pg_sys::NodeTag::T_CustomScan, table.rel);
            path.pathtarget = pg_sys::copy_pathtarget(output);
            (*path.pathtarget).exprs = translated(form, &table.descent, (*output).exprs);
            // The batch's cost is the nested loop's.
            (path.rows, path.total_cost) = (self.k, self.k * pg_sys::cpu_tuple_cost);
            custom.flags = pg_sys::CUSTOMPATH_SUPPORT_PROJECTION;
            custom.custom_paths = list_of(table.bitmap);
            custom.custom_private = list_of([pack(&spec), expressions, pack(&form.parameters)]);
            custom.methods = node::METHODS.of_path();
            (&raw mut *custom).cast()
        }
    }
}

impl Table {
    unsafe fn new(form: &Form, rel: &mut RelOptInfo, descent: Vec<*mut pg_sys::AppendRelInfo>) -> Table {
        // SAFETY: as in `Tables::of`. The planner holds a lock on each index of the list.
        unsafe {
            let Expressions { column, .. } = form.expressions;
            let column = translated(form, &descent, column);
            let serving = |index: *mut IndexOptInfo| {
                let (distance, has_lists) = usable_index(&*index)?;
                let serves = distance.function == form.distance.function
                    && pg_sys::match_index_to_operand(column, 0, index);
                serves.then_some((has_lists, (*index).indexoid))
            };
            let index =
                items(rel.indexlist).filter_map(serving).max_by_key(|found| found.0).map(|found| found.1);

            let shared = |conditions: *mut List| {
                let is_shared =
                    |condition: &*mut RestrictInfo| !uses_any((**condition).clause.cast(), &form.parameters);
                list_of(items(conditions).filter(is_shared))
            };
            let filter = shared(rel.baserestrictinfo);
            let share = pg_sys::clauselist_selectivity(
                form.root,
                filter,
                0,
                pg_sys::JoinType::JOIN_INNER,
                null_mut(),
            );
            let by_table = rel.pages as f64 * pg_sys::seq_page_cost
                + rel.tuples
                    * (pg_sys::cpu_tuple_cost
                        + pg_sys::cpu_operator_cost * items::<Node>(filter).len() as f64);

            // The planner makes index paths once more, as if the table had only the conditions that all queries share.
            let _paths = [&raw mut rel.pathlist, &raw mut rel.partial_pathlist, &raw mut rel.joininfo]
                .map(|list| Changed::new(list, null_mut()));
            let _flags = [&raw mut rel.has_eclass_joins, &raw mut rel.consider_parallel]
                .map(|flag| Changed::new(flag, false));
            let others = items::<IndexOptInfo>(rel.indexlist).filter(|index| !(**index).amcanorderbyop);
            let _indexes = Changed::new(&raw mut rel.indexlist, list_of(others));
            let _filters: Vec<_> = items::<IndexOptInfo>(rel.indexlist)
                .map(|index| {
                    Changed::new(&raw mut (*index).indrestrictinfo, shared((*index).indrestrictinfo))
                })
                .chain([Changed::new(&raw mut rel.baserestrictinfo, filter)])
                .collect();
            pg_sys::create_index_paths(form.root, rel);
            let bitmap = bitmap_path(&mut *form.root, rel)
                .map(|(path, cost, share)| (path, cost + share * rel.tuples * (pg_sys::seq_page_cost / 2.0)));
            let bitmap = bitmap.filter(|(_, cost)| *cost < by_table);
            Table {
                rel,
                descent,
                index,
                bitmap: bitmap.map(|(path, _)| path),
                passing_rows: (share * rel.tuples).max(1.0),
                pass_cost: bitmap.map_or(by_table, |(_, cost)| cost),
            }
        }
    }
}
