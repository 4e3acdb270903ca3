//! Puts the shard's name into errors. postgres_fdw leaves it out of most, and out of every timeout.
//!
//! It goes into the message, which is all that many applications log.

use crate::error::{amending_errors, append};
use crate::nodes::bytes;
use pgrx::pg_sys::{self, ErrorData};
use std::ffi::c_char;

fn add_name(report: &mut ErrorData, shard: &[u8]) {
    // SAFETY: it is one of a report's texts.
    unsafe { append(&mut report.message, b" ", &[b"(shard ", shard, b")"].concat()) };
}

/// # Safety
/// `name` is a string.
pub unsafe fn quoted(name: *const c_char) -> Vec<u8> {
    // SAFETY: the caller's promise.
    [&b"\""[..], unsafe { bytes(name) }, b"\""].concat()
}

/// Runs `ask`, which runs SQL of ours on `shard` through postgres_fdw.
pub fn naming(shard: &[u8], ask: impl FnOnce()) {
    let amend = |report: &mut ErrorData| {
        add_name(report, shard);
        // It quotes the SQL, whose values may come from tables that only a view's owner can read.
        report.context = std::ptr::null_mut();
    };
    amending_errors(amend, ask);
}

/// Runs `start`, which starts a plan. The executor opens each foreign table just before it connects to its server.
///
/// # Safety
/// `description` is that plan's.
pub unsafe fn naming_connections(description: *mut pg_sys::QueryDesc, start: impl FnOnce()) {
    // SAFETY: the executor has a place for each table of its plan, or has not yet made any.
    let last_opened = || unsafe {
        let executor = (*description).estate.as_ref().filter(|executor| !executor.es_relations.is_null())?;
        let tables = std::slice::from_raw_parts(executor.es_relations, executor.es_range_table_size as usize);
        let last = &*tables.iter().rev().find_map(|table| table.as_ref())?.rd_rel;
        (last.relkind as u8 == pg_sys::RELKIND_FOREIGN_TABLE).then(|| quoted(last.relname.data.as_ptr()))
    };
    amending_errors(|report| last_opened().iter().for_each(|table| add_name(report, table)), start);
}

/// Runs `work`, which runs a plan of Citus. That names the worker in an error's context.
pub fn naming_workers(work: impl FnOnce()) {
    let amend = |report: &mut ErrorData| {
        // SAFETY: a report's context is null or a string.
        let context = unsafe { report.context.as_ref().map_or(&[][..], |text| bytes(text)) };
        let mut lines = context.split(|byte| *byte == b'\n');
        if let Some(worker) = lines.find_map(|line| line.strip_prefix(b"while executing command ")) {
            add_name(report, worker);
        }
    };
    amending_errors(amend, work);
}
