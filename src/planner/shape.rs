//! Which queries may be approximate, and how many rows they need.

use crate::nodes::{call_of, cells, downcast, items, list_of, new_node};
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
            let (query, limited) = (&*root.parse, limited_query(root)?);
            if downcast::<pg_sys::Const>(limited.limitCount).is_some_and(|limit| limit.constisnull)
                || [limited.limitCount, limited.limitOffset]
                    .iter()
                    .any(|part| pg_sys::contain_volatile_functions(*part))
                || reads_every_row(root)
                || root.query_pathkeys.is_null()
            {
                return None;
            }
            let is_bounded = passes_rows_on(root);
            // The sort that a stream needs goes under the query's own LIMIT.
            if !is_bounded && query.limitCount.is_null() {
                return None;
            }
            let with_ties = limited.limitOption == pg_sys::LimitOption::LIMIT_OPTION_WITH_TIES;
            // Under a constant sort key, every row ties.
            if with_ties && root.sort_pathkeys.is_null() {
                return None;
            }
            let keys =
                [root.query_pathkeys, root.sort_pathkeys, limited.sortClause].map(|keys| cells(keys).len());
            if query.hasWindowFuncs {
                let is_prefix = |keys, of| pg_sys::pathkeys_contained_in(keys, of);
                // Above a join, only the LIMIT's own rows reach the window: too few to break ties among.
                let agrees = is_prefix(root.sort_pathkeys, root.window_pathkeys)
                    && (is_bounded || !with_ties)
                    || (is_prefix(root.window_pathkeys, root.sort_pathkeys) || sorts_by_rank(root))
                        && is_bounded;
                if !agrees || query.hasTargetSRFs || !only_ranks(root) {
                    return None;
                }
            }
            Some(Shape { is_bounded, ties: with_ties || keys.iter().any(|keys| *keys > 1) })
        }
    }
}

unsafe fn reads_every_row(root: &PlannerInfo) -> bool {
    // SAFETY: every planner has its query.
    let query = unsafe { &*root.parse };
    let groupings = [query.groupClause, query.groupingSets, query.distinctClause];
    query.hasAggs
        || is_for_min_or_max(root)
        || root.hasHavingQual
        || groupings.iter().any(|clause| !clause.is_null())
}

/// PostgreSQL tries these aggregates as ORDER BY with LIMIT 1. No other subquery is planned after its
/// parent's aggregates have been listed and before its parent's tables have.
fn is_for_min_or_max(root: &PlannerInfo) -> bool {
    // SAFETY: a parent outlasts the planning of its subqueries.
    unsafe { root.parent_root.as_ref() }
        .is_some_and(|parent| !parent.agginfos.is_null() && parent.simple_rel_array.is_null())
}

/// Whether each row that the query's one scan returns becomes one row of its result.
unsafe fn passes_rows_on(root: &PlannerInfo) -> bool {
    // SAFETY: every planner has its query, and a null set is an empty one.
    let (query, tables) = unsafe { (&*root.parse, pg_sys::bms_num_members(root.all_baserels)) };
    tables == 1 && query.rowMarks.is_null() && !query.hasTargetSRFs
}

/// The query whose LIMIT cuts `root`'s rows: its own, or the one around it if that takes them as they come,
/// as in `SELECT * FROM ordered_view LIMIT 10`.
unsafe fn limited_query<'a>(root: &PlannerInfo) -> Option<&'a pg_sys::Query> {
    // SAFETY: once a query has its set of relations, the only subqueries still to be planned are in FROM.
    unsafe {
        let query = &*root.parse;
        if !query.limitCount.is_null() {
            return Some(query);
        }
        let parent =
            root.parent_root.as_ref().filter(|parent| passes_rows_on(parent) && !reads_every_row(parent))?;
        let (outer, at) = (&*parent.parse, pg_sys::bms_singleton_member(parent.all_baserels) as usize);
        let (rel, entry) = (&**parent.simple_rel_array.add(at), &**parent.simple_rte_array.add(at));
        let is_inner_order = |key: *mut pg_sys::SortGroupClause| {
            let own = items::<pg_sys::SortGroupClause>(query.sortClause).next()?;
            let column = downcast::<pg_sys::Var>(pg_sys::get_sortgroupclause_expr(key, outer.targetList))?;
            // A key that the filter makes constant is dropped, and the distance may then come first.
            let is_same = column.varattno == (*pg_sys::get_sortgroupclause_tle(own, query.targetList)).resno
                && cells(root.sort_pathkeys).len() == cells(query.sortClause).len();
            Some(is_same && ((*key).sortop, (*key).nulls_first) == ((*own).sortop, (*own).nulls_first))
        };
        let takes_them = entry.rtekind == pg_sys::RTEKind::RTE_SUBQUERY
            && !entry.inh
            && rel.baserestrictinfo.is_null()
            && !outer.hasWindowFuncs
            && items(outer.sortClause).next().is_none_or(|key| is_inner_order(key) == Some(true));
        let is_shareable =
            ![outer.limitCount, outer.limitOffset].iter().any(|part| pg_sys::contain_subplans(*part));
        (takes_them && is_shareable && query.limitOffset.is_null() && !outer.limitCount.is_null())
            .then_some(outer)
    }
}

/// Whether the first sort key is a window function, ascending.
unsafe fn sorts_by_rank(root: &PlannerInfo) -> bool {
    // SAFETY: a sort clause refers to an entry of its query's target list.
    unsafe {
        items::<pg_sys::SortGroupClause>((*root.parse).sortClause).next().is_some_and(|key| {
            let expression = pg_sys::get_sortgroupclause_expr(key, root.processed_tlist);
            (*expression).type_ == pg_sys::NodeTag::T_WindowFunc
                && pg_sys::get_opcode((*key).sortop).to_u32() == pg_sys::F_INT8LT
        })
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
/// The query has a [`Shape`].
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
        let query = limited_query(root).expect("the query has a shape");
        if query.limitOffset.is_null() && downcast::<pg_sys::Const>(query.limitCount).is_some() {
            return query.limitCount;
        }
        let mut rows = extreme(IS_LEAST, query.limitCount, ALL_ROWS);
        if !query.limitOffset.is_null() {
            let skipped = extreme(IS_LEAST, extreme(IS_GREATEST, query.limitOffset, 0), ALL_ROWS);
            rows = call_of(pg_sys::F_INT8PL.into(), [rows, skipped]);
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
