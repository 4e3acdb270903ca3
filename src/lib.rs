//! The PostgreSQL side of vector_ann. Its SQL is written by hand, in `sql/`.

#[macro_use]
pub mod error;
#[macro_use]
pub mod fmgr;

mod custom_scan;
mod hashing;
mod index;
mod inspect;
mod join;
mod lateral;
mod nodes;
mod planner;
mod scan;
mod settings;
mod shards;
mod storage;
pub mod types;

pgrx::pg_module_magic!(name, version);

#[pgrx::pg_guard]
pub extern "C-unwind" fn _PG_init() {
    storage::Reserve::stand();
    settings::define();
    index::define_options();
    scan::METHODS.register();
    planner::install();
    lateral::install();
    shards::install();
}

include!(concat!(env!("OUT_DIR"), "/install_script.rs"));

/// The hooks that `cargo pgrx test` calls.
#[cfg(all(test, feature = "pg_test"))]
pub mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
