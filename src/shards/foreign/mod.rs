//! Runs SQL of our own on the server of a postgres_fdw table.

mod round;
mod shippable;
mod sql;

pub use round::{Question, Round};
pub use shippable::{Shippable, is_postgres_fdw};
pub use sql::{select, value_of};

use super::bytes;
use crate::nodes::items;
use pgrx::pg_sys;
use std::ffi::c_char;

/// # Safety
/// `options` are those of a foreign server, table or column.
unsafe fn option(options: *mut pg_sys::List, name: &str) -> Option<*mut c_char> {
    // SAFETY: the caller's promise.
    unsafe {
        items::<pg_sys::DefElem>(options)
            .find(|option| bytes((**option).defname) == name.as_bytes())
            .map(|option| pg_sys::defGetString(option))
    }
}
