//! Writes a node's lines in EXPLAIN.

use crate::nodes::cells;
use pgrx::pg_sys::{self, CustomScanState, ExplainState, List};
use std::ffi::{CStr, CString};
use std::ptr::null;

pub struct Lines {
    plan: *mut pg_sys::Plan,
    ancestors: *mut List,
    out: *mut ExplainState,
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

impl Lines {
    /// # Safety
    /// These are the arguments of the node's callback, which outlasts the result.
    pub unsafe fn new(node: *mut CustomScanState, ancestors: *mut List, out: *mut ExplainState) -> Lines {
        // SAFETY: the caller's promise.
        Lines { plan: unsafe { (*node).ss.ps.plan }, ancestors, out }
    }

    pub fn text(&self, label: &str, text: &str) {
        self.name(label, &c_string(text));
    }

    /// `name` is in the database's encoding.
    pub fn name(&self, label: &str, name: &CStr) {
        // SAFETY: the promise made to `new`; PostgreSQL copies the texts.
        unsafe { pg_sys::ExplainPropertyText(c_string(label).as_ptr(), name.as_ptr(), self.out) };
    }

    pub fn count(&self, label: &str, count: usize) {
        // SAFETY: as in `name`.
        unsafe { pg_sys::ExplainPropertyInteger(c_string(label).as_ptr(), null(), count as i64, self.out) };
    }

    pub fn number(&self, label: &str, number: f64, decimals: i32, unit: Option<&CStr>) {
        let unit = unit.map_or(null(), CStr::as_ptr);
        // SAFETY: as in `name`.
        unsafe { pg_sys::ExplainPropertyFloat(c_string(label).as_ptr(), unit, number, decimals, self.out) };
    }

    /// # Safety
    /// `expression` is one of the plan's, or null for no line.
    pub unsafe fn expression(&self, label: &str, expression: *mut pg_sys::Node) {
        if expression.is_null() {
            return;
        }
        // SAFETY: the caller's promise, and that made to `new`.
        unsafe {
            let names = pg_sys::set_deparse_context_plan((*self.out).deparse_cxt, self.plan, self.ancestors);
            let is_qualified = (*self.out).verbose || cells((*self.out).rtable).len() > 1;
            let text = pg_sys::deparse_expression(expression, names, is_qualified, false);
            pg_sys::ExplainPropertyText(c_string(label).as_ptr(), text, self.out);
        }
    }
}
