//! Takes the caller's settings to a shard, as a condition that is true, and that is tested once before the scan.

use super::{constant, own_function, qualified_name};
use crate::fmgr::Call;
use crate::nodes::{Changed, call_of, downcast, in_context, items, owned_by_context};
use crate::settings::{
    FILTER_STRATEGY, FilterStrategy, HNSW_EF_SEARCH, IVFFLAT_PROBES, IVFPQ_PROBES, MAX_EF_SEARCH,
    TARGET_RECALL,
};
use pgrx::pg_sys::{self, Node};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use vector_ann_search::ivfpq::MAX_LISTS;

/// Whether a cached plan may hold the settings' values.
static ARE_PLANNED: AtomicBool = AtomicBool::new(false);

/// Each setting but the recall, and its greatest value.
fn integers() -> [(*mut i32, i32); 4] {
    [
        (FILTER_STRATEGY.as_ptr(), FilterStrategy::Exact as i32),
        (IVFPQ_PROBES.as_ptr(), MAX_LISTS as i32),
        (IVFFLAT_PROBES.as_ptr(), MAX_LISTS as i32),
        (HNSW_EF_SEARCH.as_ptr(), MAX_EF_SEARCH),
    ]
}

/// Whoever turns index scans off wants the exact answer.
pub fn current() -> (f64, [i32; 4]) {
    // SAFETY: plain reads of settings, on the backend's thread.
    unsafe {
        if pg_sys::enable_indexscan {
            (TARGET_RECALL.get(), integers().map(|(setting, _)| *setting))
        } else {
            (1.0, [0; 4])
        }
    }
}

/// The condition, for SQL that is sent at once.
pub fn as_text() -> Vec<u8> {
    let (recall, [a, b, c, d]) = current();
    let function = own_function("shard_settings").expect("a search was planned, so the extension exists");
    [qualified_name(function), format!("({recall}, {a}, {b}, {c}, {d}, true)").into()].concat()
}

/// The condition, for a plan. The plan is made again once a setting has changed.
///
/// # Safety
/// `tie` is a boolean expression. It is never worked out: the shard's planner drops it.
pub unsafe fn as_expression(tie: Option<*mut Node>) -> Option<*mut Node> {
    let ((recall, others), function) = (current(), own_function("shard_settings")?);
    ARE_PLANNED.store(true, Relaxed);
    // SAFETY: the function takes a float, four integers and a boolean.
    unsafe {
        let recall = constant(pg_sys::FLOAT8OID, Some(recall.to_bits().into()));
        let others = others.map(|value| constant(pg_sys::INT4OID, Some(value.into())));
        let tie = tie.unwrap_or_else(|| pg_sys::makeBoolConst(true, false));
        Some(call_of(function, [recall].into_iter().chain(others).chain([tie])))
    }
}

/// The settings' assign hook.
pub unsafe extern "C-unwind" fn on_change<T>(_value: T, _extra: *mut c_void) {
    if ARE_PLANNED.swap(false, Relaxed) {
        // SAFETY: it only marks plans as stale, and cannot fail.
        unsafe { pg_sys::ResetPlanCache() };
    }
}

sql_functions! {
    /// Drops the tie, so that the condition is tested once. Citus simplifies without a planner, and so keeps it.
    fn shard_settings_support(request: *mut Node) -> *mut Node {
        // SAFETY: the planner passes a request, whose call has the function's six arguments.
        unsafe {
            downcast::<pg_sys::SupportRequestSimplify>(request).filter(|request| !request.root.is_null()).map_or(null_mut(), |request| {
                let values = items((*request.fcall).args).take(5);
                call_of((*request.fcall).funcid, values.chain([pg_sys::makeBoolConst(true, false)]))
            })
        }
    }

    fn shard_settings(recall: f64, strategy: i32, ivfpq: i32, ivfflat: i32, hnsw: i32, call: Call) -> bool {
        let given = integers().into_iter().zip([strategy, ivfpq, ivfflat, hnsw]);
        if !(0.01..=1.0).contains(&recall) || given.clone().any(|((_, most), value)| !(0..=most).contains(&value)) {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "a setting for a shard is out of range";
                hint: "Every server must run the same version of vector_ann.");
        }
        // SAFETY: the values are in range. The call's context lasts as long as its query, and then puts them back.
        unsafe {
            let site = &mut *(*call.0).flinfo;
            if site.fn_extra.is_null() {
                let _context = in_context(site.fn_mcxt);
                let others: Vec<_> = given.map(|((setting, _), value)| Changed::new(setting, value)).collect();
                site.fn_extra = owned_by_context((Changed::new(TARGET_RECALL.as_ptr(), recall), others)).cast();
            }
        }
        true
    }
}
