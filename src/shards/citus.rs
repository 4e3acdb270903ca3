//! What Citus lacks: it takes no settings to its shards, and cannot call a function once for each shard.
//!
//! It does send a query's conditions and its SELECT list to every shard. So a search gets the settings as one
//! more condition. A join is the targets' SELECT with `vector_ann_shard_targets(key, vector, request)` as its
//! only column, which the shard's planner turns into one call of `vector_ann_shard_join`.

use super::{bytes, constant, own_function, portably, settings, sorts_by_distance, text_constant};
use crate::fmgr::exported_name;
use crate::nodes::{call_of, contains, copy, downcast, items, list_of, new_node};
use crate::settings::DEFAULT_RECALL;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, Datum, Node, Oid, Query, TargetEntry};
use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The hook that was there before ours. Citus is always loaded first, so ours sees a query before it does.
static EARLIER: OnceLock<pg_sys::planner_hook_type> = OnceLock::new();
/// False while the statement that loaded the library is planned, if its planning was what loaded it.
static HAS_SEEN_A_QUERY: AtomicBool = AtomicBool::new(false);

pub fn install() {
    // SAFETY: hooks are set once, on the backend's thread.
    unsafe {
        if EARLIER.get_or_init(|| pg_sys::planner_hook).is_some() {
            pg_sys::planner_hook = Some(on_query);
        }
    }
}

fn catalog(name: &CStr) -> Option<Oid> {
    // SAFETY: a catalog look-up.
    Some(unsafe { pg_sys::get_relname_relid(name.as_ptr(), pg_sys::PG_CATALOG_NAMESPACE.into()) })
        .filter(|oid| *oid != Oid::INVALID)
}

/// Whether Citus keeps the table's rows in shards. The table itself and its indexes are then empty.
pub fn is_distributed(table: Oid) -> bool {
    let listed = |(tables, index): (Oid, Oid)| {
        let (lock, mut key) = (pg_sys::AccessShareLock as i32, pg_sys::ScanKeyData::default());
        // SAFETY: the catalog's first column is a table's OID, and the index is on that column.
        unsafe {
            let equal = pg_sys::BTEqualStrategyNumber as u16;
            pg_sys::ScanKeyInit(&mut key, 1, equal, pg_sys::F_OIDEQ.into(), table.into());
            let tables = pg_sys::table_open(tables, lock);
            let scan = pg_sys::systable_beginscan(tables, index, true, null_mut(), 1, &mut key);
            let is_listed = !pg_sys::systable_getnext(scan).is_null();
            pg_sys::systable_endscan(scan);
            pg_sys::table_close(tables, lock);
            is_listed
        }
    };
    catalog(c"pg_dist_partition").zip(catalog(c"pg_dist_partition_logical_relid_index")).is_some_and(listed)
}

/// # Safety
/// `query` is a query.
pub unsafe fn reads_shards(query: *mut Query) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        contains(query.cast(), &|node| {
            downcast::<pg_sys::RangeTblEntry>(node).is_some_and(|entry| {
                entry.rtekind == pg_sys::RTEKind::RTE_RELATION && is_distributed(entry.relid)
            })
        })
    }
}

/// It has no guard, so that the planner's errors keep their position and context. It holds nothing to drop.
unsafe extern "C-unwind" fn on_query(
    query: *mut Query,
    text: *const c_char,
    options: i32,
    parameters: pg_sys::ParamListInfo,
) -> *mut pg_sys::PlannedStmt {
    let earlier = EARLIER.get().copied().flatten().expect("ours is installed only over another");
    // SAFETY: the arguments are the planner's.
    unsafe { earlier(prepare(query), text, options, parameters) }
}

#[pg_guard]
unsafe extern "C-unwind" fn prepare(query: *mut Query) -> *mut Query {
    HAS_SEEN_A_QUERY.store(true, Relaxed);
    if catalog(c"pg_dist_partition").is_none() {
        return query;
    }
    // SAFETY: a planner may change its query.
    unsafe {
        let writes = (*query).commandType != pg_sys::CmdType::CMD_SELECT || (*query).hasModifyingCTE;
        contains(query.cast(), &|node| {
            if let Some(search) = downcast::<Query>(node).filter(|level| is_search(level))
                && let Some(settings) = settings::as_expression(tie_to_rows(search).filter(|_| writes))
            {
                (*search.jointree).quals = pg_sys::make_and_qual((*search.jointree).quals, settings);
            }
            false
        });
        as_one_call(query).unwrap_or(query)
    }
}

/// In a write, Citus works out on the coordinator each call that mentions no column. This mentions one.
unsafe fn tie_to_rows(search: &Query) -> Option<*mut Node> {
    // SAFETY: without grouping, a query's WHERE can read what its columns do.
    unsafe {
        let mut columns = items::<pg_sys::Var>(pg_sys::pull_vars_of_level(search.targetList.cast(), 0));
        let column = copy(columns.next().filter(|_| search.groupClause.is_null())?);
        let test = new_node::<pg_sys::NullTest>();
        ((*column).varlevelsup, test.arg, test.location) = (0, column.cast(), -1);
        Some((&raw mut *test).cast())
    }
}

unsafe fn is_search(query: &Query) -> bool {
    // SAFETY: it only reads the query.
    unsafe { sorts_by_distance(query) && reads_shards((&raw const *query).cast_mut()) }
}

/// Refuses a search whose settings could not be added, rather than let the shards ignore them.
///
/// # Safety
/// `query` is being planned.
pub unsafe fn check_settings_were_added(query: &Query) {
    let is_missed = !HAS_SEEN_A_QUERY.load(Relaxed) && settings::current() != (DEFAULT_RECALL, [0; 4]);
    // SAFETY: the caller's promise.
    if is_missed && unsafe { is_search(query) } {
        raise!(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "vector_ann was loaded too late to send its settings to the shards";
            hint: "Run the statement again. To avoid this, set shared_preload_libraries = 'citus, vector_ann'.");
    }
}

/// Whether the rows of a SELECT are simply those that it has on each shard.
///
/// # Safety
/// `query` is a SELECT.
pub unsafe fn splits(query: &Query) -> bool {
    let lists = [query.groupClause, query.groupingSets, query.distinctClause];
    let nodes = [query.havingQual, query.setOperations, query.limitCount, query.limitOffset];
    !(query.hasAggs || query.hasWindowFuncs || query.hasTargetSRFs)
        && lists.iter().all(|list| list.is_null())
        && nodes.iter().all(|node| node.is_null())
}

/// Replaces the query's columns, and drops its order.
unsafe fn select_only<const N: usize>(query: &mut Query, columns: [*mut Node; N]) {
    // SAFETY: they are expressions of the query.
    unsafe {
        let entry = |(column, number): (*mut Node, i16)| {
            pg_sys::makeTargetEntry(column.cast(), number, pg_sys::pstrdup(c"part".as_ptr()), false)
        };
        (query.targetList, query.sortClause) = (list_of(columns.into_iter().zip(1..).map(entry)), null_mut());
        query.hasTargetSRFs = columns.iter().any(|column| pg_sys::expression_returns_set(*column));
    }
}

/// A SELECT of every shard's replies to the request `$1`. Citus would quote a constant, for each shard to parse.
///
/// # Safety
/// `targets` is a SELECT of a key and a vector that [`splits`].
pub unsafe fn replies_query(targets: *mut Query) -> *mut Query {
    let function = own_function("shard_targets").expect("it is installed with the join");
    // SAFETY: the caller's promise. The function's last argument is a `vector`.
    unsafe {
        let (mut types, mut count, mut input, mut parameter) = (null_mut(), 0, Oid::INVALID, Oid::INVALID);
        pg_sys::get_func_signature(function, &mut types, &mut count);
        let vector = *types.add(count as usize - 1);
        pg_sys::getTypeInputInfo(vector, &mut input, &mut parameter);
        // Parsing this constant loads the library on the shard, in time for `on_query`.
        let loader = pg_sys::OidInputFunctionCall(input, c"[0]".as_ptr().cast_mut(), parameter, -1);
        let (query, request) = (copy(targets), new_node::<pg_sys::Param>());
        (request.paramkind, request.paramid) = (pg_sys::ParamKind::PARAM_EXTERN, 1);
        (request.paramtype, request.paramtypmod, request.location) = (pg_sys::TEXTOID, -1, -1);
        request.paramcollid = pg_sys::DEFAULT_COLLATION_OID;
        let columns = items::<TargetEntry>((*query).targetList).take(2).map(|column| (*column).expr.cast());
        let call =
            call_of(function, columns.chain([(&raw mut *request).cast(), constant(vector, Some(loader))]));
        select_only(&mut *query, [call]);
        query
    }
}

/// What a shard runs in the place of a [`replies_query`].
unsafe fn as_one_call(query: *mut Query) -> Option<*mut Query> {
    // SAFETY: `query` is the planner's to change, and the new one has one column of the same type.
    unsafe {
        let columns: Vec<_> = items::<TargetEntry>((*query).targetList).collect();
        let [column] = columns[..] else { return None };
        let call = downcast::<pg_sys::FuncExpr>((*column).expr).filter(|call| call.funcretset)?;
        let [key, vector, request, _] = items::<Node>(call.args).collect::<Vec<_>>()[..] else { return None };
        if exported_name(call.funcid)? != "shard_targets"
            || (*query).commandType != pg_sys::CmdType::CMD_SELECT
            || !matches!((*request).type_, pg_sys::NodeTag::T_Const | pg_sys::NodeTag::T_Param)
            || !splits(&Query { hasTargetSRFs: false, ..*query })
            || reads_shards(query)
        {
            return None;
        }
        select_only(&mut *query, [key, vector]);
        let printed = portably(|| bytes(pg_sys::pg_get_querydef(query, false)));
        let targets = text_constant(&super::with_escaped_strings(printed));
        let one_call = new_node::<Query>();
        (one_call.commandType, one_call.canSetTag) = (pg_sys::CmdType::CMD_SELECT, (*query).canSetTag);
        one_call.jointree = pg_sys::makeFromExpr(null_mut(), null_mut());
        select_only(one_call, [call_of(own_function("shard_join")?, [targets, request])]);
        Some(one_call)
    }
}

/// Citus runs a plan's subqueries from its hook on `ExecutorRun`, which a caller of `ExecProcNode` passes by.
///
/// # Safety
/// The plan has been started, and has not been run.
pub unsafe fn run_subqueries(description: *mut pg_sys::QueryDesc) {
    let nowhere = pg_sys::ScanDirection::NoMovementScanDirection;
    // SAFETY: the caller's promise. In this direction PostgreSQL itself does nothing.
    unsafe {
        if catalog(c"pg_dist_partition").is_some() {
            #[cfg(feature = "pg18")]
            pg_sys::ExecutorRun(description, nowhere, 0);
            #[cfg(not(feature = "pg18"))]
            pg_sys::ExecutorRun(description, nowhere, 0, false);
            (*(*description).estate).es_direction = pg_sys::ScanDirection::ForwardScanDirection;
        }
    }
}

sql_functions! {
    fn shard_targets() -> Datum {
        raise!(ERRCODE_FEATURE_NOT_SUPPORTED, "vector_ann_shard_targets cannot be called directly";
            hint: "Use knn_join.")
    }
}
