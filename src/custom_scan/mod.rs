//! Keeps a custom scan's Rust state beside the executor's.

use pgrx::pg_sys;

/// A node's state as PostgreSQL sees it, and ours.
#[repr(C)]
pub struct Node<T> {
    base: pg_sys::CustomScanState,
    state: *mut T,
}

impl<T> Node<T> {
    pub fn create(methods: &'static pg_sys::CustomExecMethods) -> *mut pg_sys::Node {
        // SAFETY: zeros are a valid state, which starts with its tag.
        unsafe {
            let node = pg_sys::palloc0(size_of::<Node<T>>()).cast::<pg_sys::CustomScanState>();
            ((*node).ss.ps.type_, (*node).methods) = (pg_sys::NodeTag::T_CustomScanState, methods);
            node.cast()
        }
    }

    /// # Safety
    /// `node` came from [`Node::create`] for this type.
    pub unsafe fn begin(node: *mut pg_sys::CustomScanState, state: T) {
        // SAFETY: the caller's promise.
        unsafe { (*node.cast::<Node<T>>()).state = crate::nodes::owned_by_context(state) };
    }

    /// # Safety
    /// `node` has been through [`Node::begin`] for this type.
    pub unsafe fn state<'a>(node: *mut pg_sys::CustomScanState) -> &'a mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *(*node.cast::<Node<T>>()).state }
    }
}
