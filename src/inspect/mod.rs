//! Functions that tell users about an index.

mod check;
mod info;
mod recall;

use crate::fmgr::Call;
use crate::index::IndexRelation;
use pgrx::pg_sys::{self, Datum, Oid};

const LOCK: pg_sys::LOCKMODE = pg_sys::AccessShareLock as pg_sys::LOCKMODE;

/// Lends `inspect` one of our indexes and its table. An index knows of every row, so the caller must be
/// able to read them all.
fn with_index<T>(index: Oid, inspect: impl FnOnce(IndexRelation, pg_sys::Relation) -> T) -> T {
    // SAFETY: catalog look-ups. The table is locked before its index, as everywhere, and both stay open.
    unsafe {
        let name = pg_sys::get_rel_name(index);
        let name = if name.is_null() {
            index.to_string().into()
        } else {
            std::ffi::CStr::from_ptr(name).to_string_lossy()
        };
        let refuse = |hint: &str| -> ! {
            raise!(ERRCODE_WRONG_OBJECT_TYPE, "\"{name}\" is not an hnsw or ivfpq index"; hint: "{hint}")
        };
        match pg_sys::get_rel_relkind(index) as u8 {
            pg_sys::RELKIND_INDEX => {}
            pg_sys::RELKIND_PARTITIONED_INDEX => {
                refuse("Name each partition's index: pg_partition_tree() lists them.")
            }
            _ => refuse("Name the index, not its table."),
        }
        let table = pg_sys::IndexGetRelation(index, false);
        let may_select = pg_sys::pg_class_aclcheck(table, pg_sys::GetUserId(), pg_sys::ACL_SELECT as _)
            == pg_sys::AclResult::ACLCHECK_OK;
        let row_security = pg_sys::check_enable_rls(table, pg_sys::InvalidOid, true);
        if !may_select || row_security == pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32 {
            raise!(ERRCODE_INSUFFICIENT_PRIVILEGE, "permission denied for index {name}";
                hint: "It takes SELECT on the whole table, with no row security in the way.");
        }
        let (table, relation) = (pg_sys::table_open(table, LOCK), pg_sys::index_open(index, LOCK));
        let index = IndexRelation::new(relation)
            .unwrap_or_else(|| refuse("Its method is not one of this extension's."));
        let persistence = (*(*relation).rd_rel).relpersistence as u8;
        if !(*(*relation).rd_index).indisvalid
            || persistence == pg_sys::RELPERSISTENCE_TEMP && !(*relation).rd_islocaltemp
            || persistence == pg_sys::RELPERSISTENCE_UNLOGGED && pg_sys::RecoveryInProgress()
        {
            raise!(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "index \"{name}\" cannot be read here";
                detail: "It is not valid, is another session's temporary index, or is unlogged on a standby.");
        }
        let outcome = as_owner(table, || index.guard(|| inspect(index, table)));
        pg_sys::index_close(relation, LOCK);
        pg_sys::table_close(table, LOCK);
        outcome
    }
}

/// Runs `evaluate` as PostgreSQL runs an index's expressions. They are the table owner's code, which must not
/// get the caller's rights. An error puts everything back when it aborts the transaction.
///
/// # Safety
/// `table` is open.
unsafe fn as_owner<T>(table: pg_sys::Relation, evaluate: impl FnOnce() -> T) -> T {
    let (mut user, mut context) = (Oid::INVALID, 0);
    // SAFETY: the caller's promise.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
        let restricted = context | pg_sys::SECURITY_RESTRICTED_OPERATION as i32;
        pg_sys::SetUserIdAndSecContext((*(*table).rd_rel).relowner, restricted);
        let level = pg_sys::NewGUCNestLevel();
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        pg_sys::RestrictSearchPath();
        let outcome = evaluate();
        pg_sys::AtEOXact_GUC(false, level);
        pg_sys::SetUserIdAndSecContext(user, context);
        outcome
    }
}

/// Returns `rows` from a function that returns a set.
///
/// # Safety
/// The function's SQL declaration has `N` columns, of the values' types.
unsafe fn return_rows<const N: usize>(
    call: Call,
    rows: impl IntoIterator<Item = [Option<Datum>; N]>,
) -> Datum {
    // SAFETY: the caller's promise.
    unsafe {
        pg_sys::InitMaterializedSRF(call.0, 0);
        let out = &*(*call.0).resultinfo.cast::<pg_sys::ReturnSetInfo>();
        for row in rows {
            let (mut values, mut nulls) =
                (row.map(|value| value.unwrap_or(Datum::null())), row.map(|value| value.is_none()));
            pg_sys::tuplestore_putvalues(out.setResult, out.setDesc, values.as_mut_ptr(), nulls.as_mut_ptr());
        }
    }
    Datum::null()
}
