//! Functions that SQL can call.

use crate::error::Whole;
use crate::types::datum::Scratch;
use pgrx::pg_sys::{self, Datum, FunctionCallInfo, Oid};
use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

/// Exports each function as the V1 C function `vector_ann_<name>`, or `vector_ann_<group>_<name>`
/// after `in group:`. Panics and errors inside it become PostgreSQL errors.
///
/// The types must be those of its `CREATE FUNCTION`: each an [`Argument`], in an `Option` unless the
/// function is strict, and then a [`Call`] if one is wanted.
///
/// ```ignore
/// sql_functions! {
///     fn first(values: &[f32], _typmod: i32) -> f64 { values[0].into() }
/// }
/// ```
macro_rules! sql_functions {
    (in $group:ident: $($(#[$meta:meta])* fn $name:ident $arguments:tt -> $out:ty $body:block)*) => {
        $(sql_functions!(@export concat!(stringify!($group), "_", stringify!($name)), $(#[$meta])* $arguments -> $out $body);)*
    };
    ($($(#[$meta:meta])* fn $name:ident $arguments:tt -> $out:ty $body:block)*) => {
        $(sql_functions!(@export stringify!($name), $(#[$meta])* $arguments -> $out $body);)*
    };
    (@export $symbol:expr, $(#[$meta:meta])* ($($argument:ident: $type:ty),* $(,)?) -> $out:ty $body:block) => {
        const _: () = {
            $(#[$meta])*
            #[inline(always)]
            fn body($($argument: $type),*) -> $out $body

            #[unsafe(export_name = concat!("pg_finfo_vector_ann_", $symbol))]
            extern "C" fn version() -> &'static ::pgrx::pg_sys::Pg_finfo_record {
                &::pgrx::pg_sys::Pg_finfo_record { api_version: 1 }
            }

            #[unsafe(export_name = concat!("vector_ann_", $symbol))]
            unsafe extern "C-unwind" fn entry(info: ::pgrx::pg_sys::FunctionCallInfo) -> ::pgrx::pg_sys::Datum {
                let call = $crate::fmgr::Call(info);
                $crate::fmgr::guarded(|| {
                    let mut _next = 0;
                    $(
                        let mut scratch = $crate::types::datum::Scratch::default();
                        // SAFETY: the function's SQL declaration gives the argument this type.
                        let $argument = unsafe { $crate::fmgr::Argument::read(call, _next, &mut scratch) };
                        _next += 1;
                    )*
                    $crate::fmgr::Returned::into_datum(body($($argument),*), call)
                })
            }
        };
    };
}

/// pgrx's guard, entered only once something has gone wrong, so that a good call pays nothing.
#[inline(always)]
pub(crate) fn guarded<T>(body: impl FnOnce() -> T) -> T {
    #[cold]
    fn report(panic: Box<dyn std::any::Any + Send>) -> ! {
        // SAFETY: the frames between here and PostgreSQL hold nothing to drop, so it may jump over them.
        unsafe {
            match panic.downcast::<Whole>().map(|whole| *whole) {
                Ok(whole) => whole.throw(),
                Err(panic) => pg_sys::panic::pgrx_extern_c_guard(|| resume_unwind(panic)),
            }
        }
    }
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(value) => value,
        Err(panic) => report(panic),
    }
}

/// The call in progress.
#[derive(Clone, Copy)]
pub struct Call(pub(crate) FunctionCallInfo);

impl Call {
    /// # Safety
    /// The call has more than `at` arguments.
    #[inline(always)]
    pub unsafe fn argument(self, at: usize) -> pg_sys::NullableDatum {
        // SAFETY: the caller's promise.
        unsafe { *(&raw const (*self.0).args).cast::<pg_sys::NullableDatum>().add(at) }
    }
}

/// The rows of a function that returns a set.
pub struct RowSet(*const pg_sys::ReturnSetInfo);

impl RowSet {
    /// # Safety
    /// The function returns a set, whose columns have the types of the values that are added.
    pub unsafe fn new(call: Call) -> RowSet {
        // SAFETY: the caller's promise. A set of plain values has no row type of its own.
        unsafe {
            let result = pg_sys::get_func_rettype((*(*call.0).flinfo).fn_oid);
            let flags = if result == pg_sys::RECORDOID { 0 } else { pg_sys::MAT_SRF_USE_EXPECTED_DESC };
            pg_sys::InitMaterializedSRF(call.0, flags);
            RowSet((*call.0).resultinfo.cast())
        }
    }

    /// The set keeps a copy.
    #[inline]
    pub fn add<const N: usize>(&self, row: [Option<Datum>; N]) {
        let (mut values, mut nulls) =
            (row.map(|value| value.unwrap_or(Datum::null())), row.map(|value| value.is_none()));
        // SAFETY: the promise made to `new`.
        unsafe {
            let set = &*self.0;
            pg_sys::tuplestore_putvalues(set.setResult, set.setDesc, values.as_mut_ptr(), nulls.as_mut_ptr());
        }
    }
}

pub trait Argument<'a> {
    /// # Safety
    /// Argument `at` has the SQL type that `Self` stands for, and is not null unless `Self` is an `Option`.
    unsafe fn read(call: Call, at: usize, scratch: &'a mut Scratch) -> Self;
}

impl Argument<'_> for Call {
    #[inline(always)]
    unsafe fn read(call: Call, _: usize, _: &mut Scratch) -> Self {
        call
    }
}

impl<'a, T: Argument<'a>> Argument<'a> for Option<T> {
    #[inline(always)]
    unsafe fn read(call: Call, at: usize, scratch: &'a mut Scratch) -> Self {
        // SAFETY: the caller's promise.
        unsafe { (!call.argument(at).isnull).then(|| T::read(call, at, scratch)) }
    }
}

/// `cstring`.
impl<'a> Argument<'a> for &'a CStr {
    #[inline(always)]
    unsafe fn read(call: Call, at: usize, _: &'a mut Scratch) -> Self {
        // SAFETY: the caller's promise.
        unsafe { CStr::from_ptr(call.argument(at).value.cast_mut_ptr()) }
    }
}

/// `internal`.
impl<T> Argument<'_> for *mut T {
    #[inline(always)]
    unsafe fn read(call: Call, at: usize, _: &mut Scratch) -> Self {
        // SAFETY: the caller's promise.
        unsafe { call.argument(at).value.cast_mut_ptr() }
    }
}

pub trait Returned {
    fn into_datum(self, call: Call) -> Datum;
}

impl<T: Returned> Returned for Option<T> {
    #[inline(always)]
    fn into_datum(self, call: Call) -> Datum {
        let Some(value) = self else {
            // SAFETY: the call is in progress.
            unsafe { (*call.0).isnull = true };
            return Datum::null();
        };
        value.into_datum(call)
    }
}

impl<T> Returned for *mut T {
    #[inline(always)]
    fn into_datum(self, _: Call) -> Datum {
        self.into()
    }
}

macro_rules! by_value {
    ($($type:ty: |$datum:ident| $read:expr, |$value:ident| $write:expr;)*) => {$(
        impl Argument<'_> for $type {
            #[inline(always)]
            unsafe fn read(call: Call, at: usize, _: &mut Scratch) -> Self {
                // SAFETY: the caller's promise.
                let $datum = unsafe { call.argument(at).value };
                $read
            }
        }

        impl Returned for $type {
            #[inline(always)]
            fn into_datum(self, _: Call) -> Datum {
                let $value = self;
                $write
            }
        }
    )*};
}

by_value! {
    Datum: |datum| datum, |value| value;
    bool: |datum| datum.value() != 0, |value| value.into();
    i32: |datum| datum.value() as i32, |value| value.into();
    i64: |datum| datum.value() as i64, |value| value.into();
    f64: |datum| f64::from_bits(datum.value() as u64), |value| value.to_bits().into();
    Oid: |datum| Oid::from(datum.value() as u32), |value| value.into();
}

/// The name under which `sql_functions!` exported `function`, without the prefix; `None` for any other
/// function. Unlike an SQL name, it is the same in every schema and cannot be taken by a user.
pub fn exported_name(function: Oid) -> Option<String> {
    let (mut library, mut symbol) = (std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: `fmgr_symbol` sets each pointer to null or to a string that it allocated.
    unsafe {
        pg_sys::fmgr_symbol(function, &mut library, &mut symbol);
        if library.is_null() || symbol.is_null() {
            return None;
        }
        let name = CStr::from_ptr(symbol).to_string_lossy().strip_prefix("vector_ann_").map(str::to_owned);
        pg_sys::pfree(library.cast());
        pg_sys::pfree(symbol.cast());
        name
    }
}
