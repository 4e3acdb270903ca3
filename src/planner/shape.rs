//! Which queries may be approximate, and how many rows they need.

use crate::nodes::{cells, downcast, items, list_of, new_node};
use pgrx::pg_sys::{self, Node, PlannerInfo};

/// Stands for "no LIMIT", and leaves room to add an OFFSET.
const ALL_ROWS: i64 = i64::MAX / 2;
/// A LIMIT that is a parameter is taken to be this.
const USUAL_LIMIT: f64 = 10.0;
/// The window functions whose value for a row depends only on the rows before it.
const RANKINGS: [u32; 3] = [pg_sys::F_ROW_NUMBER, pg_sys::F_RANK_, pg_sys::F_DENSE_RANK_];

pub struct Shape {
    /// Nothing between the scan and the LIMIT drops rows, so the scan's first batch is all that is needed.
    /// Otherwise it streams, and a sort above the join or the row locks restores the order.
    pub is_bounded: bool,
    /// Rows that tie with the last one matter.
    pub ties: bool,
}

impl Shape {
    /// # Safety
    /// `root` has got as far as its query's path keys.
    pub unsafe fn of(root: &PlannerInfo) -> Option<Shape> {
        // SAFETY: the caller's promise.
        unsafe {
            let query = &*root.parse;
            let reads_every_row = query.hasAggs
                || root.hasHavingQual
                || [query.groupClause, query.groupingSets, query.distinctClause]
                    .iter()
                    .any(|clause| !clause.is_null());
            if query.limitCount.is_null()
                || downcast::<pg_sys::Const>(query.limitCount).is_some_and(|limit| limit.constisnull)
                || [query.limitCount, query.limitOffset]
                    .iter()
                    .any(|part| pg_sys::contain_volatile_functions(*part))
                || reads_every_row
                || root.query_pathkeys.is_null()
            {
                return None;
            }
            let is_bounded = pg_sys::bms_membership(root.all_baserels)
                == pg_sys::BMS_Membership::BMS_SINGLETON
                && query.rowMarks.is_null()
                && !query.hasTargetSRFs;
            let with_ties = query.limitOption == pg_sys::LimitOption::LIMIT_OPTION_WITH_TIES;
            let (keys, sort_keys) = (cells(root.query_pathkeys).len(), cells(root.sort_pathkeys).len());
            if query.hasWindowFuncs {
                let is_prefix = |keys, of| pg_sys::pathkeys_contained_in(keys, of);
                // Above a join, only the LIMIT's own rows reach the window: too few to break ties among.
                let agrees = is_prefix(root.sort_pathkeys, root.window_pathkeys)
                    && (is_bounded || !with_ties)
                    || is_prefix(root.window_pathkeys, root.sort_pathkeys) && is_bounded;
                if !agrees || query.hasTargetSRFs || !only_ranks(root) {
                    return None;
                }
            }
            Some(Shape { is_bounded, ties: with_ties || keys > 1 || sort_keys > 1 })
        }
    }
}

/// Whether there is one window, over all the rows, and it only numbers them.
unsafe fn only_ranks(root: &PlannerInfo) -> bool {
    // SAFETY: the target list's window functions refer to the query's window clauses.
    unsafe {
        let windows = (*root.parse).windowClause;
        let found = &*pg_sys::find_window_functions(root.processed_tlist.cast(), cells(windows).len() as u32);
        let functions_of =
            |window: *mut pg_sys::WindowClause| *found.windowFuncs.add((*window).winref as usize);
        let used: Vec<_> = items(windows).filter(|window| !functions_of(*window).is_null()).collect();
        let [window] = used[..] else { return false };
        (*window).partitionClause.is_null()
            && !(*window).orderClause.is_null()
            && items::<pg_sys::WindowFunc>(functions_of(window))
                .all(|call| RANKINGS.contains(&(*call).winfnoid.to_u32()))
    }
}

/// LIMIT plus OFFSET, as a `bigint` expression that is never null and cannot overflow.
///
/// # Safety
/// The query has a LIMIT.
pub unsafe fn rows_needed(root: &mut PlannerInfo) -> *mut Node {
    use pg_sys::MinMaxOp::{IS_GREATEST, IS_LEAST};
    // SAFETY: both parts are `bigint` expressions, and these nodes take and return that type.
    unsafe {
        let constant = |value: i64| {
            pg_sys::makeConst(pg_sys::INT8OID, -1, pg_sys::InvalidOid, 8, value.into(), false, true)
        };
        let extreme = |which, part: *mut Node, bound| {
            let node = new_node::<pg_sys::MinMaxExpr>();
            (node.minmaxtype, node.op, node.location) = (pg_sys::INT8OID, which, -1);
            node.args = list_of([part, constant(bound).cast()]);
            (&raw mut *node).cast::<Node>()
        };
        let query = &*root.parse;
        if query.limitOffset.is_null() && downcast::<pg_sys::Const>(query.limitCount).is_some() {
            return query.limitCount;
        }
        let mut rows = extreme(IS_LEAST, query.limitCount, ALL_ROWS);
        if !query.limitOffset.is_null() {
            let parts =
                list_of([rows, extreme(IS_LEAST, extreme(IS_GREATEST, query.limitOffset, 0), ALL_ROWS)]);
            let (none, call) = (pg_sys::InvalidOid, pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
            rows = pg_sys::makeFuncExpr(pg_sys::F_INT8PL.into(), pg_sys::INT8OID, parts, none, none, call)
                .cast();
        }
        pg_sys::eval_const_expressions(root, rows)
    }
}

/// # Safety
/// `rows` came from [`rows_needed`].
pub unsafe fn estimate(root: &mut PlannerInfo, rows: *mut Node) -> f64 {
    // SAFETY: the caller's promise.
    let known = unsafe { downcast::<pg_sys::Const>(pg_sys::estimate_expression_value(root, rows)) };
    known.map_or(USUAL_LIMIT, |rows| (rows.constvalue.value() as i64).max(1) as f64)
}
