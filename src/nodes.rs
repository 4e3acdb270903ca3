//! PostgreSQL's lists, nodes, strings and memory contexts.

use pgrx::pg_sys::{self, List, Node, NodeTag};
use pgrx::{PgMemoryContexts, pg_guard};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

/// A node type with a tag of its own.
pub trait Tagged: Sized {
    const TAG: NodeTag;
}

macro_rules! tagged {
    ($($type:ident $tag:ident),* $(,)?) => {
        $(impl Tagged for pg_sys::$type { const TAG: NodeTag = NodeTag::$tag; })*
    };
}

tagged! {
    BitmapHeapPath T_BitmapHeapPath, CoerceToDomainValue T_CoerceToDomainValue, Const T_Const,
    CustomPath T_CustomPath, CustomScan T_CustomScan, ForeignScan T_ForeignScan, ForeignScanState T_ForeignScanState,
    SupportRequestSimplify T_SupportRequestSimplify, RowExpr T_RowExpr,
    FuncExpr T_FuncExpr, IndexAmRoutine T_IndexAmRoutine,
    IndexPath T_IndexPath, LimitPath T_LimitPath, LockRowsPath T_LockRowsPath, MinMaxExpr T_MinMaxExpr,
    NullTest T_NullTest, OpExpr T_OpExpr,
    Param T_Param, PlaceHolderVar T_PlaceHolderVar, SubqueryScanPath T_SubqueryScanPath,
    AppendState T_AppendState, Query T_Query, RangeTblEntry T_RangeTblEntry,
    RangeTblRef T_RangeTblRef, RelabelType T_RelabelType, SeqScanState T_SeqScanState, SortPath T_SortPath,
    SupportRequestCost T_SupportRequestCost, Var T_Var, WindowAggPath T_WindowAggPath,
}

/// # Safety
/// `node` is null or a node that lasts for `'a`.
pub unsafe fn downcast<'a, T: Tagged>(node: *const impl Sized) -> Option<&'a mut T> {
    // SAFETY: every node starts with its tag, which tells its type.
    unsafe {
        node.cast::<Node>().as_ref().filter(|node| node.type_ == T::TAG).map(|_| &mut *node.cast_mut().cast())
    }
}

/// A zeroed node in the current memory context.
pub fn new_node<'a, T: Tagged>() -> &'a mut T {
    // SAFETY: zeros are a valid node, which starts with its tag.
    unsafe {
        let node = pg_sys::palloc0(size_of::<T>());
        (*node.cast::<Node>()).type_ = T::TAG;
        &mut *node.cast()
    }
}

/// # Safety
/// `list` is null or a list that stays as it is for `'a`.
pub unsafe fn cells<'a>(list: *const List) -> &'a [pg_sys::ListCell] {
    // SAFETY: the caller's promise.
    unsafe {
        list.as_ref().map_or(&[], |list| std::slice::from_raw_parts(list.elements, list.length as usize))
    }
}

/// # Safety
/// As for [`cells`], and the list holds pointers to `T`.
pub unsafe fn items<T>(list: *const List) -> impl DoubleEndedIterator<Item = *mut T> + ExactSizeIterator {
    // SAFETY: the caller's promise.
    unsafe { cells(list).iter().map(|cell| cell.ptr_value.cast()) }
}

pub fn list_of<T>(items: impl IntoIterator<Item = *mut T>) -> *mut List {
    // SAFETY: a list may hold any pointer.
    items.into_iter().fold(null_mut(), |list, item| unsafe { pg_sys::lappend(list, item.cast()) })
}

/// # Safety
/// `node` is null or a tree of nodes.
pub unsafe fn copy<T>(node: *const T) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe { pg_sys::copyObjectImpl(node.cast()).cast() }
}

/// Looks through casts that change nothing.
///
/// # Safety
/// `expression` is a node.
pub unsafe fn uncast(mut expression: *mut Node) -> *mut Node {
    // SAFETY: the caller's promise.
    while let Some(cast) = unsafe { downcast::<pg_sys::RelabelType>(expression) } {
        expression = cast.arg.cast();
    }
    expression
}

/// The function and the two arguments of an operator or a function call.
///
/// # Safety
/// `expression` is a node.
pub unsafe fn binary_call(expression: *mut Node) -> Option<(pg_sys::Oid, [*mut Node; 2])> {
    // SAFETY: the caller's promise.
    unsafe {
        let (function, arguments) = match downcast::<pg_sys::OpExpr>(expression) {
            Some(operator) => {
                pg_sys::set_opfuncid(operator);
                (operator.opfuncid, operator.args)
            }
            None => downcast::<pg_sys::FuncExpr>(expression).map(|call| (call.funcid, call.args))?,
        };
        let [left, right] = cells(arguments) else { return None };
        Some((function, [left.ptr_value.cast(), right.ptr_value.cast()]))
    }
}

/// # Safety
/// `arguments` are expressions of the types that `function` takes.
pub unsafe fn call_of(function: pg_sys::Oid, arguments: impl IntoIterator<Item = *mut Node>) -> *mut Node {
    // SAFETY: the caller's promise.
    unsafe {
        let (none, form) = (pg_sys::InvalidOid, pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
        let result = pg_sys::get_func_rettype(function);
        let call = pg_sys::makeFuncExpr(function, result, list_of(arguments), none, none, form);
        (*call).funcretset = pg_sys::get_func_retset(function);
        call.cast()
    }
}

/// A copy of `tree` with `new` in the place of each expression that equals `old`.
///
/// # Safety
/// All three are expression trees.
pub unsafe fn replaced(tree: *mut Node, old: *mut Node, new: *mut Node) -> *mut Node {
    // SAFETY: the caller's promise.
    unsafe { rewritten(tree, &|node| pg_sys::equal(node.cast(), old.cast()).then_some(new)) }
}

/// A copy of `tree` with what `replace` returns in the place of each expression for which it returns one.
///
/// # Safety
/// `tree` is an expression tree.
pub unsafe fn rewritten(tree: *mut Node, mut replace: &dyn Fn(*mut Node) -> Option<*mut Node>) -> *mut Node {
    #[pg_guard]
    unsafe extern "C-unwind" fn mutate(node: *mut Node, replace: *mut c_void) -> *mut Node {
        // SAFETY: `replace` points at the argument below.
        unsafe {
            let new = node
                .as_ref()
                .and_then(|_| (*replace.cast::<&dyn Fn(*mut Node) -> Option<*mut Node>>())(node));
            // PostgreSQL 15 declares the callback without its arguments.
            #[cfg(feature = "pg15")]
            let (descend, mutate) = (
                pg_sys::expression_tree_mutator,
                std::mem::transmute::<*const (), unsafe extern "C-unwind" fn() -> *mut Node>(
                    mutate as *const (),
                ),
            );
            #[cfg(not(feature = "pg15"))]
            let descend = pg_sys::expression_tree_mutator_impl;
            new.unwrap_or_else(|| descend(node, Some(mutate), replace))
        }
    }
    // SAFETY: the caller's promise.
    unsafe { mutate(tree, (&raw mut replace).cast()) }
}

/// Whether `test` holds for any node of `tree`, its subqueries and their range tables.
///
/// # Safety
/// `tree` is null, a query or an expression tree.
pub unsafe fn contains(tree: *mut Node, mut test: &dyn Fn(*mut Node) -> bool) -> bool {
    #[pg_guard]
    unsafe extern "C-unwind" fn walk(node: *mut Node, test: *mut c_void) -> bool {
        // SAFETY: `test` points at the argument below.
        unsafe {
            match node.as_ref().map(|node| node.type_) {
                None => false,
                _ if (*test.cast::<&dyn Fn(*mut Node) -> bool>())(node) => true,
                Some(NodeTag::T_RangeTblEntry) => false,
                Some(NodeTag::T_Query) => pg_sys::query_tree_walker(
                    node.cast(),
                    Some(walk),
                    test,
                    pg_sys::QTW_EXAMINE_RTES_BEFORE as i32,
                ),
                _ => pg_sys::expression_tree_walker(node, Some(walk), test),
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { walk(tree, (&raw mut test).cast()) }
}

/// What a plan node has returned, unless that stands for the end of its rows.
///
/// # Safety
/// `slot` is null or a slot.
#[inline]
pub unsafe fn filled(slot: *mut pg_sys::TupleTableSlot) -> Option<*mut pg_sys::TupleTableSlot> {
    // SAFETY: the caller's promise.
    unsafe { slot.as_ref() }
        .is_some_and(|row| row.tts_flags as u32 & pg_sys::TTS_FLAG_EMPTY == 0)
        .then_some(slot)
}

/// Names and SQL are handled as bytes, since they are in the database's encoding.
///
/// # Safety
/// `text` is a string that lasts for `'a`.
pub unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_bytes()
}

/// Keeps `value` until the current memory context is reset, which an error does too.
pub fn owned_by_context<T>(value: T) -> *mut T {
    PgMemoryContexts::CurrentMemoryContext.leak_and_drop_on_delete(value)
}

/// Gives one of PostgreSQL's variables another value, until it is dropped.
pub struct Changed<T: Copy>(*mut T, T);

impl<T: Copy> Changed<T> {
    /// # Safety
    /// `variable` outlives the result, and `value` is one that it may have.
    pub unsafe fn new(variable: *mut T, value: T) -> Changed<T> {
        // SAFETY: the caller's promise.
        Changed(variable, unsafe { variable.replace(value) })
    }
}

impl<T: Copy> Drop for Changed<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.write(self.1) };
    }
}

/// Allocates in `context` until the result is dropped.
///
/// # Safety
/// `context` and the current context outlive the result.
pub unsafe fn in_context(context: pg_sys::MemoryContext) -> Changed<pg_sys::MemoryContext> {
    // SAFETY: the caller's promise.
    unsafe { Changed::new(&raw mut pg_sys::CurrentMemoryContext, context) }
}
