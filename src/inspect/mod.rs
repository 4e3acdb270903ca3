//! Functions that tell users about an index, and one that adapts it to their queries.

mod check;
mod info;
mod queries;
mod recall;
mod refine;

use crate::error::{keeping_errors_whole, shown};
use crate::fmgr::{Call, RowSet};
use crate::index::IndexRelation;
use pgrx::pg_sys::{self, Datum, Oid};

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    /// For the owner alone, and under VACUUM's lock.
    Maintain,
}

/// One of our indexes and its table. An error closes them when it aborts the transaction.
struct Opened {
    index: IndexRelation,
    table: pg_sys::Relation,
    lock: pg_sys::LOCKMODE,
}

/// Lends `inspect` one of our indexes and its table.
fn with_index<T>(index: Oid, inspect: impl FnOnce(IndexRelation, pg_sys::Relation) -> T) -> T {
    let opened = Opened::new(index, Access::Read);
    let outcome = opened.as_owner(|| inspect(opened.index, opened.table));
    opened.close();
    outcome
}

impl Opened {
    /// An index knows of every row, so the caller must be able to read them all.
    fn new(index: Oid, access: Access) -> Opened {
        // SAFETY: catalog look-ups. The table is locked before its index, as everywhere.
        unsafe {
            let name = pg_sys::get_rel_name(index);
            let name = if name.is_null() { index.to_string() } else { shown(std::ffi::CStr::from_ptr(name)) };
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
            #[cfg(feature = "pg15")]
            let is_owner = || pg_sys::pg_class_ownercheck(index, pg_sys::GetUserId());
            #[cfg(not(feature = "pg15"))]
            let is_owner =
                || pg_sys::object_ownercheck(pg_sys::RelationRelationId, index, pg_sys::GetUserId());
            if access == Access::Maintain && !is_owner() {
                raise!(ERRCODE_INSUFFICIENT_PRIVILEGE, "must be owner of index {name}");
            }
            let may_select = pg_sys::pg_class_aclcheck(table, pg_sys::GetUserId(), pg_sys::ACL_SELECT as _)
                == pg_sys::AclResult::ACLCHECK_OK;
            let row_security = pg_sys::check_enable_rls(table, pg_sys::InvalidOid, true);
            if !may_select || row_security == pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32 {
                raise!(ERRCODE_INSUFFICIENT_PRIVILEGE, "permission denied for index {name}";
                hint: "It takes SELECT on the whole table, with no row security in the way.");
            }
            let lock = if access == Access::Read {
                pg_sys::AccessShareLock
            } else {
                pg_sys::ShareUpdateExclusiveLock
            } as i32;
            let (table, relation) = (pg_sys::table_open(table, lock), pg_sys::index_open(index, lock));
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
            Opened { index, table, lock }
        }
    }

    fn close(self) {
        // SAFETY: `new` opened both.
        unsafe {
            pg_sys::index_close(self.index.relation, self.lock);
            pg_sys::table_close(self.table, self.lock);
        }
    }

    /// Runs `evaluate` as PostgreSQL runs an index's expressions. They are the table owner's code, which must not
    /// get the caller's rights. An error puts everything back when it aborts the transaction.
    fn as_owner<T>(&self, evaluate: impl FnOnce() -> T) -> T {
        let (mut user, mut context) = (Oid::INVALID, 0);
        // SAFETY: the table is open.
        unsafe {
            pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
            let restricted = context | pg_sys::SECURITY_RESTRICTED_OPERATION as i32;
            pg_sys::SetUserIdAndSecContext((*(*self.table).rd_rel).relowner, restricted);
            let level = pg_sys::NewGUCNestLevel();
            #[cfg(not(any(feature = "pg15", feature = "pg16")))]
            pg_sys::RestrictSearchPath();
            let outcome = keeping_errors_whole(|| self.index.guard(evaluate));
            pg_sys::AtEOXact_GUC(false, level);
            pg_sys::SetUserIdAndSecContext(user, context);
            outcome
        }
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
    let set = unsafe { RowSet::new(call) };
    rows.into_iter().for_each(|row| set.add(row));
    Datum::null()
}
