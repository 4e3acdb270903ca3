//! Writes the SELECT that a shard runs. PostgreSQL prints every name and value in it.

use super::option;
use super::shippable::is_sent_as_value;
use crate::nodes::{copy, downcast, items, list_of, new_node, rewritten};
use crate::shards::{bytes, constant, portably, with_escaped_strings};
use pgrx::pg_sys::{self, Node, Oid, ScanState};
use std::collections::BTreeSet;
use std::ffi::c_char;

/// `SELECT outputs FROM table WHERE condition`, with the values that the parameters have now.
///
/// # Safety
/// `scan` has begun on a foreign table. Each expression is [shippable](super::Shippable::allows), or a whole row.
pub unsafe fn select(scan: &ScanState, outputs: &[*mut Node], condition: *mut Node) -> Vec<u8> {
    // SAFETY: the caller's promise.
    unsafe {
        let table = (*scan.ss_currentRelation).rd_id;
        let parts = with_values(scan, list_of(outputs.iter().copied().chain([condition])).cast());
        let columns: BTreeSet<i16> =
            items::<pg_sys::Var>(pg_sys::pull_var_clause(parts, 0)).map(|var| (*var).varattno).collect();
        let names = pg_sys::deparse_context_for(c"shard".as_ptr(), table);
        let print = |part| with_escaped_strings(bytes(pg_sys::deparse_expression(part, names, true, true)));
        let mut printed: Vec<_> = portably(|| items(parts.cast()).map(print).collect());
        let condition = printed.pop().expect("it comes last");
        let source = under_local_names(table, columns);
        [b"SELECT ", &printed.join(&b", "[..])[..], b" FROM (", &source, b") shard WHERE ", &condition]
            .concat()
    }
}

/// A SELECT of the remote table's `columns`. It names no others, so the user needs no right to them.
unsafe fn under_local_names(table: Oid, columns: BTreeSet<i16>) -> Vec<u8> {
    // SAFETY: catalog look-ups of a foreign table and its columns.
    unsafe {
        let quoted = |name: *mut c_char| bytes(pg_sys::quote_identifier(name));
        let renamed = |column| {
            let local = pg_sys::get_attname(table, column, false);
            let remote =
                option(pg_sys::GetForeignColumnOptions(table, column), "column_name").unwrap_or(local);
            [quoted(remote), b" AS ", quoted(local)].concat()
        };
        let columns = columns.into_iter().map(renamed).collect::<Vec<_>>().join(&b", "[..]);
        let options = (*pg_sys::GetForeignTable(table)).options;
        let schema = option(options, "schema_name")
            .unwrap_or_else(|| pg_sys::get_namespace_name(pg_sys::get_rel_namespace(table)));
        let name = option(options, "table_name").unwrap_or_else(|| pg_sys::get_rel_name(table));
        [b"SELECT ", &columns[..], b" FROM ", quoted(schema), b".", quoted(name)].concat()
    }
}

/// The same expressions, of constants and of the columns of table number 1.
unsafe fn with_values(scan: &ScanState, expressions: *mut Node) -> *mut Node {
    // SAFETY: as in `select`. The simplifier reads nothing of a planner but its parameters, which are none.
    unsafe {
        let table = scan.ss_currentRelation;
        let bound = rewritten(copy(expressions), &|node| match downcast::<pg_sys::Var>(node) {
            Some(var) => Some(column(table, var.varattno)),
            None => downcast::<pg_sys::Param>(node).map(|_| value_of(scan, node)),
        });
        // This leaves out what an OR or a CASE does not reach, and which might fail.
        let mut planner = pg_sys::PlannerGlobal::default();
        let mut root = pg_sys::PlannerInfo { glob: &mut planner, ..Default::default() };
        let simple = pg_sys::estimate_expression_value(&mut root, bound);
        rewritten(simple, &|node| is_sent_as_value(node).then(|| value_of(scan, node)))
    }
}

/// # Safety
/// `scan` has begun, and `expression` is one of its own that is the same for every row.
pub unsafe fn value_of(scan: &ScanState, expression: *mut Node) -> *mut Node {
    // SAFETY: the caller's promise.
    unsafe {
        let (context, mut is_null) = (scan.ps.ps_ExprContext, false);
        let compiled = pg_sys::ExecInitExprWithParams(expression.cast(), (*context).ecxt_param_list_info);
        let value = pg_sys::ExecEvalExpr(compiled, context, &mut is_null);
        constant(pg_sys::exprType(expression), (!is_null).then_some(value))
    }
}

/// A column, the whole row or `tableoid`.
unsafe fn column(table: pg_sys::Relation, number: i16) -> *mut Node {
    // SAFETY: the table is open. A column that was dropped has no type.
    unsafe {
        let oid = (*table).rd_id;
        match number {
            ..0 => constant(pg_sys::OIDOID, Some(oid.into())),
            0 => {
                let live = (1..=(*(*table).rd_rel).relnatts)
                    .filter(|at| pg_sys::get_atttype(oid, *at) != Oid::INVALID);
                let row = new_node::<pg_sys::RowExpr>();
                (row.args, row.row_typeid) = (list_of(live.map(|at| column(table, at))), pg_sys::RECORDOID);
                row.row_format = pg_sys::CoercionForm::COERCE_EXPLICIT_CALL;
                (&raw mut *row).cast()
            }
            _ => {
                let (mut type_oid, mut modifier, mut collation) = (Oid::INVALID, -1, Oid::INVALID);
                pg_sys::get_atttypetypmodcoll(oid, number, &mut type_oid, &mut modifier, &mut collation);
                pg_sys::makeVar(1, number, type_oid, modifier, collation, 0).cast()
            }
        }
    }
}
