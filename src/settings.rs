//! The settings that users can change.

use crate::shards::settings::on_change;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, PostgresGucEnum, pg_guard, pg_sys};
use std::ffi::{CStr, c_int, c_void};
use vector_ann_kernels::Level;
use vector_ann_search::ivfpq::MAX_LISTS;

pub const DEFAULT_RECALL: f64 = 0.95;
pub const MAX_EF_SEARCH: i32 = 100_000;

pub static TARGET_RECALL: GucSetting<f64> = GucSetting::<f64>::new(DEFAULT_RECALL);
/// In kilobytes.
pub static JOIN_MEMORY: GucSetting<i32> = GucSetting::<i32>::new(256 << 10);
pub static SEARCH_MEMORY: GucSetting<i32> = GucSetting::<i32>::new(64 << 10);
pub static ENABLE_KNN_JOIN: GucSetting<bool> = GucSetting::<bool>::new(true);
/// Zero leaves the effort to `TARGET_RECALL`.
pub static IVFPQ_PROBES: GucSetting<i32> = GucSetting::<i32>::new(0);
pub static IVFFLAT_PROBES: GucSetting<i32> = GucSetting::<i32>::new(0);
pub static HNSW_EF_SEARCH: GucSetting<i32> = GucSetting::<i32>::new(0);
pub static FILTER_STRATEGY: GucSetting<FilterStrategy> =
    GucSetting::<FilterStrategy>::new(FilterStrategy::Auto);

static HNSW_MAX_SCAN_TUPLES: GucSetting<i32> = GucSetting::<i32>::new(20_000);
static HNSW_SCAN_MEM_MULTIPLIER: GucSetting<f64> = GucSetting::<f64>::new(1.0);
static HNSW_ITERATIVE_SCAN: GucSetting<IterativeScan> = GucSetting::<IterativeScan>::new(IterativeScan::Off);
static IVFFLAT_MAX_PROBES: GucSetting<i32> = GucSetting::<i32>::new(MAX_LISTS as i32);
static IVFFLAT_ITERATIVE_SCAN: GucSetting<IterativeScan> =
    GucSetting::<IterativeScan>::new(IterativeScan::Off);
static SIMD: GucSetting<Simd> = GucSetting::<Simd>::new(Simd::Auto);

#[derive(Clone, Copy, PartialEq, PostgresGucEnum)]
pub enum FilterStrategy {
    #[name = c"auto"]
    Auto,
    #[name = c"index"]
    Index,
    #[name = c"bitmap"]
    Bitmap,
    #[name = c"exact"]
    Exact,
}

#[derive(Clone, Copy, PostgresGucEnum)]
enum IterativeScan {
    #[name = c"off"]
    Off,
    #[name = c"relaxed_order"]
    RelaxedOrder,
    #[name = c"strict_order"]
    StrictOrder,
}

#[derive(Clone, Copy, PostgresGucEnum)]
enum Simd {
    #[name = c"auto"]
    Auto,
    #[name = c"avx2"]
    Avx2,
    #[name = c"scalar"]
    Scalar,
}

#[pg_guard]
unsafe extern "C-unwind" fn assign_simd(choice: c_int, _extra: *mut c_void) {
    Level::hold_to([Level::Avx512, Level::Avx2, Level::Scalar][choice as usize]);
}

fn integer(
    name: &'static CStr,
    purpose: &'static CStr,
    setting: &'static GucSetting<i32>,
    range: (i32, i32),
    flags: GucFlags,
) {
    let ((least, most), user) = (range, GucContext::Userset);
    // SAFETY: the hook cannot fail.
    unsafe {
        GucRegistry::define_int_guc_with_hooks(
            name,
            purpose,
            c"",
            setting,
            least,
            most,
            user,
            flags,
            None,
            Some(on_change),
            None,
        );
    }
}

pub fn define() {
    let (plain, lists) = (GucFlags::default(), MAX_LISTS as i32);
    let purpose = c"The share of the true nearest rows that searches and joins aim to find. 1 is exact.";
    GucRegistry::define_float_guc_with_hooks(
        c"vector_ann.target_recall",
        purpose,
        c"",
        &TARGET_RECALL,
        0.01,
        1.0,
        GucContext::Userset,
        plain,
        None,
        Some(on_change),
        None,
    );
    let (name, purpose) =
        (c"vector_ann.filter_strategy", c"Holds searches to one way of dealing with a filter.");
    // SAFETY: the hook cannot fail.
    unsafe {
        let (setting, user) = (&FILTER_STRATEGY, GucContext::Userset);
        GucRegistry::define_enum_guc_with_hooks(
            name,
            purpose,
            c"",
            setting,
            user,
            plain,
            None,
            Some(on_change),
            None,
        );
    }
    let purpose = c"The memory past which a search reads the table and sorts in temporary files.";
    integer(c"vector_ann.search_memory", purpose, &SEARCH_MEMORY, (64, i32::MAX), GucFlags::UNIT_KB);
    let purpose = c"The memory past which a kNN join works in batches.";
    integer(c"vector_ann.join_memory", purpose, &JOIN_MEMORY, (4 << 10, i32::MAX), GucFlags::UNIT_KB);
    let (name, purpose) =
        (c"vector_ann.enable_knn_join", c"Lets the planner run LATERAL and radius joins in batches.");
    GucRegistry::define_bool_guc(
        name,
        purpose,
        c"",
        &ENABLE_KNN_JOIN,
        GucContext::Userset,
        GucFlags::EXPLAIN,
    );
    let purpose = c"The lists that a search reads. 0 leaves it to vector_ann.target_recall.";
    integer(c"ivfpq.probes", purpose, &IVFPQ_PROBES, (0, lists), plain);
    integer(c"ivfflat.probes", purpose, &IVFFLAT_PROBES, (0, lists), plain);
    let purpose = c"The nearest nodes that a search keeps in sight. 0 leaves it to vector_ann.target_recall.";
    integer(c"hnsw.ef_search", purpose, &HNSW_EF_SEARCH, (0, MAX_EF_SEARCH), plain);
    let purpose = c"Accepted for pgvector's sake. A search always goes on until its LIMIT is full.";
    integer(c"ivfflat.max_probes", purpose, &IVFFLAT_MAX_PROBES, (1, lists), plain);
    integer(c"hnsw.max_scan_tuples", purpose, &HNSW_MAX_SCAN_TUPLES, (1, i32::MAX), plain);
    let (name, setting) = (c"hnsw.scan_mem_multiplier", &HNSW_SCAN_MEM_MULTIPLIER);
    GucRegistry::define_float_guc(name, purpose, c"", setting, 1.0, 1000.0, GucContext::Userset, plain);
    for (name, setting) in
        [(c"ivfflat.iterative_scan", &IVFFLAT_ITERATIVE_SCAN), (c"hnsw.iterative_scan", &HNSW_ITERATIVE_SCAN)]
    {
        GucRegistry::define_enum_guc(name, purpose, c"", setting, GucContext::Userset, plain);
    }
    // SAFETY: the hook is guarded, and the prefixes are static strings.
    unsafe {
        let (name, purpose) =
            (c"vector_ann.simd", c"Holds the kernels to weaker instructions than the CPU has.");
        GucRegistry::define_enum_guc_with_hooks(
            name,
            purpose,
            c"",
            &SIMD,
            GucContext::Userset,
            plain,
            None,
            Some(assign_simd),
            None,
        );
        [c"vector_ann", c"ivfpq", c"ivfflat", c"hnsw"]
            .iter()
            .for_each(|prefix| pg_sys::MarkGUCPrefixReserved(prefix.as_ptr()));
    }
}

sql_functions! {
    fn simd() -> *mut pg_sys::varlena {
        pgrx::rust_str_to_text_p(Level::current().name()).into_pg()
    }
}
