//! Which expressions mean on a shard what they mean here.

use super::option;
use crate::nodes::{contains, downcast, items, rewritten};
use crate::planner::order::is_same_for_every_row;
use crate::shards::{bytes, own_function};
use pgrx::pg_sys::{self, Node, NodeTag, Oid};
use std::ffi::c_char;
use std::ptr::null_mut;

pub fn is_postgres_fdw(server: Oid) -> bool {
    let (mut library, mut symbol) = (null_mut(), null_mut());
    // SAFETY: catalog look-ups of a server that a query reads, whose wrapper therefore has a handler.
    unsafe {
        let wrapper = pg_sys::GetForeignDataWrapper((*pg_sys::GetForeignServer(server)).fdwid);
        pg_sys::fmgr_symbol((*wrapper).fdwhandler, &mut library, &mut symbol);
        !symbol.is_null() && bytes(symbol) == b"postgres_fdw_handler"
    }
}

/// Whether a part of an expression is worked out here, and sent as a value.
///
/// # Safety
/// `node` is a part of a planned expression.
pub(super) unsafe fn is_sent_as_value(node: *mut Node) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        !matches!((*node).type_, NodeTag::T_List | NodeTag::T_CaseWhen | NodeTag::T_Const)
            && is_same_for_every_row(node)
            && !pg_sys::contain_subplans(node)
            && !pg_sys::contain_window_function(node)
    }
}

/// The extensions that a server's `extensions` option says it has.
pub struct Shippable(Vec<Oid>);

impl Shippable {
    /// `None` unless `table` is postgres_fdw's, on a server that has this extension.
    pub fn of(table: Oid) -> Option<Shippable> {
        // SAFETY: catalog look-ups of a foreign table. The list of names is split in a copy.
        unsafe {
            let server =
                Some((*pg_sys::GetForeignTable(table)).serverid).filter(|server| is_postgres_fdw(*server))?;
            let (listed, mut names) =
                (option((*pg_sys::GetForeignServer(server)).options, "extensions")?, null_mut());
            pg_sys::SplitIdentifierString(pg_sys::pstrdup(listed), b',' as c_char, &mut names);
            let known = items::<c_char>(names).map(|name| pg_sys::get_extension_oid(name, true));
            let shippable = Shippable(known.filter(|extension| *extension != Oid::INVALID).collect());
            shippable.has(pg_sys::ProcedureRelationId, own_function("shard_join")?).then_some(shippable)
        }
    }

    fn has(&self, catalog: Oid, object: Oid) -> bool {
        // SAFETY: a catalog look-up.
        object.to_u32() < pg_sys::FirstGenbkiObjectId
            || self.0.contains(&unsafe { pg_sys::getExtensionOfObject(catalog, object) })
    }

    /// # Safety
    /// `expression` is a planned expression on the table's row, or a list of them.
    pub unsafe fn allows(&self, expression: *mut Node) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let sent = rewritten(expression, &|node| {
                is_sent_as_value(node).then(|| {
                    pg_sys::makeNullConst(pg_sys::exprType(node), -1, pg_sys::exprCollation(node)).cast()
                })
            });
            !contains(sent, &|node| !self.allows_step(node)) && !pg_sys::contain_mutable_functions(sent)
        }
    }

    unsafe fn allows_step(&self, node: *mut Node) -> bool {
        use NodeTag::*;
        // SAFETY: the tag tells the type.
        unsafe {
            let is_known = match (*node).type_ {
                T_List | T_CaseWhen => return true,
                T_Var => {
                    let column = i32::from((*node.cast::<pg_sys::Var>()).varattno);
                    return column > 0 || column == pg_sys::TableOidAttributeNumber;
                }
                T_Const => is_portable(&*node.cast()),
                T_FuncExpr => {
                    self.has(pg_sys::ProcedureRelationId, (*node.cast::<pg_sys::FuncExpr>()).funcid)
                }
                T_OpExpr | T_DistinctExpr | T_NullIfExpr => {
                    self.has(pg_sys::OperatorRelationId, (*node.cast::<pg_sys::OpExpr>()).opno)
                }
                T_ScalarArrayOpExpr => {
                    self.has(pg_sys::OperatorRelationId, (*node.cast::<pg_sys::ScalarArrayOpExpr>()).opno)
                }
                T_CaseExpr => (*node.cast::<pg_sys::CaseExpr>()).arg.is_null(),
                T_BoolExpr | T_NullTest | T_BooleanTest | T_RelabelType | T_CoerceViaIO | T_ArrayExpr
                | T_CoalesceExpr | T_SubscriptingRef => true,
                _ => false,
            };
            is_known && self.has(pg_sys::TypeRelationId, pg_sys::exprType(node)) && has_usual_collation(node)
        }
    }
}

/// Not so for a value without a text form, or for a name of an object that this database has made.
unsafe fn is_portable(value: &pg_sys::Const) -> bool {
    // SAFETY: catalog look-ups.
    unsafe {
        let is_name = ![pg_sys::OIDOID, pg_sys::INT4OID].contains(&value.consttype)
            && pg_sys::IsBinaryCoercible(value.consttype, pg_sys::OIDOID);
        let is_built_in =
            !value.constisnull && value.constvalue.value() < pg_sys::FirstNormalObjectId as usize;
        pg_sys::get_typtype(value.consttype) as u8 != pg_sys::TYPTYPE_PSEUDO && (!is_name || is_built_in)
    }
}

/// Whether a step compares text as its columns do, so that the shard will without being told.
unsafe fn has_usual_collation(node: *mut Node) -> bool {
    // SAFETY: `node` is an expression.
    unsafe {
        let used = pg_sys::exprInputCollation(node);
        let has_column = |test: &dyn Fn(Oid) -> bool| {
            contains(node, &|part| downcast::<pg_sys::Var>(part).is_some_and(|var| test(var.varcollid)))
        };
        used == Oid::INVALID
            || !has_column(&|own| own != Oid::INVALID && own != used)
                && (used == pg_sys::DEFAULT_COLLATION_OID || has_column(&|own| own == used))
    }
}
