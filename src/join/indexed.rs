//! Finds an index that holds the target side's vectors, and rewrites the SELECT to return row pointers.

use super::select::{Select, columns};
use crate::index::IndexRelation;
use crate::nodes::{cells, contains, copy, downcast, items, list_of, uncast};
use crate::shards::citus;
use crate::storage::Heap;
use pgrx::pg_sys::{self, Node, Query, TargetEntry};
use std::ptr::null_mut;
use vector_ann_search::codec::Metric;

const LOCK: pg_sys::LOCKMODE = pg_sys::AccessShareLock as pg_sys::LOCKMODE;

pub struct Indexed {
    pub table: pg_sys::Relation,
    pub index: IndexRelation,
    /// The vector, as an expression on the table's row.
    pub column: *mut Node,
    /// The SELECT with the row's `ctid` in the place of the vector. It still needs the vector's privileges.
    pub pointers: *mut Query,
}

impl Indexed {
    pub fn find(side: &Select, metric: Metric) -> Option<Indexed> {
        if !side.suits_index() {
            return None;
        }
        // SAFETY: it changes a copy of the side's query, whose second column is the vector.
        unsafe {
            let pointers = copy(side.query);
            let vector = &mut *columns(pointers)[1];
            // A column that the query sorts by must stay what it is.
            let (pointer, indexed) =
                trace(pointers, vector.expr.cast(), metric).filter(|_| vector.ressortgroupref == 0)?;
            vector.expr = pointer.cast();
            Some(Indexed { pointers, ..indexed })
        }
    }

    pub fn close(self) {
        // SAFETY: `trace` opened them. The locks last until the transaction ends.
        unsafe {
            pg_sys::index_close(self.index.relation, pg_sys::NoLock as i32);
            pg_sys::table_close(self.table, pg_sys::NoLock as i32);
        }
    }
}

/// Follows `vector`, an expression of `query`, down through subqueries to an indexed table. Returns an
/// expression of `query` for that table's `ctid`.
unsafe fn trace(query: *mut Query, vector: *mut Node, metric: Metric) -> Option<(*mut pg_sys::Var, Indexed)> {
    // SAFETY: `query` is a rewritten SELECT, whose tables the rewriter has locked.
    unsafe {
        pg_sys::check_stack_depth();
        let query = &mut *query;
        let merges_rows = query.hasAggs
            || !query.setOperations.is_null()
            || [query.groupClause, query.groupingSets, query.distinctClause]
                .iter()
                .any(|clause| !clause.is_null());
        let has_var = |tree: *mut Node, test: &dyn Fn(&pg_sys::Var) -> bool| {
            contains(tree, &|node| downcast::<pg_sys::Var>(node).is_some_and(|var| test(var)))
        };
        if merges_rows
            || has_var(vector, &|var| var.varlevelsup > 0)
            || !query.havingQual.is_null()
            || query.hasWindowFuncs && pg_sys::contain_windowfuncs(vector)
        {
            return None;
        }
        let var = downcast::<pg_sys::Var>(items::<Node>(pg_sys::pull_var_clause(vector, 0)).next()?)?;
        let entry = &mut *items::<pg_sys::RangeTblEntry>(query.rtable).nth(var.varno as usize - 1)?;
        let (place, indexed) = match entry.rtekind {
            pg_sys::RTEKind::RTE_RELATION => {
                let table = pg_sys::table_open(entry.relid, pg_sys::NoLock as i32);
                let column = uncast(pg_sys::eval_const_expressions(null_mut(), copy(vector)));
                let filter = pg_sys::eval_const_expressions(null_mut(), copy((*query.jointree).quals));
                let filter = pg_sys::make_ands_implicit(pg_sys::canonicalize_qual(filter.cast(), false));
                let has_children = entry.inh && (*(*table).rd_rel).relhassubclass;
                let stands_alone = !has_children && !citus::is_distributed(entry.relid);
                let Some(index) =
                    stands_alone.then(|| index_on(table, var.varno, column, filter, metric)).flatten()
                else {
                    pg_sys::table_close(table, pg_sys::NoLock as i32);
                    return None;
                };
                (
                    pg_sys::SelfItemPointerAttributeNumber as i16,
                    Indexed { table, index, column, pointers: null_mut() },
                )
            }
            pg_sys::RTEKind::RTE_SUBQUERY if uncast(vector) == (&raw mut *var).cast() && var.varattno > 0 => {
                // One more column would change the subquery's whole row.
                if has_var((&raw mut *query).cast(), &|other| other.varattno == 0 && other.varno == var.varno)
                {
                    return None;
                }
                let inner = &mut *entry.subquery;
                let outputs = columns(inner);
                let (pointer, indexed) =
                    trace(inner, (**outputs.get(var.varattno as usize - 1)?).expr.cast(), metric)?;
                // Hidden sort columns must stay last.
                let added = pg_sys::makeTargetEntry(pointer.cast(), 0, c"ctid".as_ptr().cast_mut(), false);
                let all: Vec<*mut TargetEntry> = items(inner.targetList).collect();
                inner.targetList =
                    list_of(outputs.iter().chain([&added]).chain(&all[outputs.len()..]).copied());
                items::<TargetEntry>(inner.targetList)
                    .zip(1..)
                    .for_each(|(column, number)| (*column).resno = number);
                let name = pg_sys::makeString(c"ctid".as_ptr().cast_mut());
                (*entry.eref).colnames = pg_sys::lappend((*entry.eref).colnames, name.cast());
                ((*added).resno, indexed)
            }
            _ => return None,
        };
        let pointer = &mut *copy(var);
        (pointer.varattno, pointer.varattnosyn, pointer.varnosyn) = (place, place, pointer.varno as u32);
        (pointer.vartype, pointer.vartypmod, pointer.varcollid) = (pg_sys::TIDOID, -1, pg_sys::InvalidOid);
        Some((pointer, indexed))
    }
}

/// Opens an index on `column` that holds every row which passes `filter`. Both call the table `number`.
///
/// # Safety
/// `table` is open, and `filter` is a list of conditions.
pub unsafe fn index_on(
    table: pg_sys::Relation,
    number: i32,
    column: *mut Node,
    filter: *mut pg_sys::List,
    metric: Metric,
) -> Option<IndexRelation> {
    // SAFETY: the caller's promise. A stored expression or predicate calls its table 1, and comes as a copy.
    unsafe {
        let renumbered = |stored: *mut pg_sys::List| {
            pg_sys::ChangeVarNodes(stored.cast(), 1, number, 0);
            stored
        };
        let serves = |index: IndexRelation| {
            let (relation, facts) = (index.relation, &*(*index.relation).rd_index);
            let is_on_column = match downcast::<pg_sys::Var>(column) {
                Some(var) => var.varattno > 0 && var.varattno == facts.indkey.values.as_slice(1)[0],
                None => items(renumbered(pg_sys::RelationGetIndexExpressions(relation)))
                    .any(|key| pg_sys::equal(uncast(key).cast(), column.cast())),
            };
            // An index built past broken update chains is not for snapshots older than it.
            let made = pg_sys::htup::HeapTupleHeaderGetXmin((*(*relation).rd_indextuple).t_data);
            let is_too_new =
                facts.indcheckxmin && !pg_sys::TransactionIdPrecedes(made, pg_sys::TransactionXmin);
            let predicate = renumbered(pg_sys::RelationGetIndexPredicate(relation));
            facts.indisvalid
                && !is_too_new
                && is_on_column
                && index.distance().metric == metric
                && (predicate.is_null() || pg_sys::predicate_implied_by(predicate, filter, false))
        };

        let mut found: Vec<IndexRelation> = Vec::new();
        for oid in cells(pg_sys::RelationGetIndexList(table))
            .iter()
            .filter(|_| Heap::is_standard(table) && pg_sys::enable_indexscan)
        {
            let relation = pg_sys::index_open(oid.oid_value, LOCK);
            match IndexRelation::new(relation).filter(|index| serves(*index)) {
                Some(index) => found.push(index),
                None => pg_sys::index_close(relation, LOCK),
            }
        }
        found.sort_by_key(|index| index.has_lists());
        let index = found.pop();
        found.iter().for_each(|other| pg_sys::index_close(other.relation, LOCK));
        index
    }
}
