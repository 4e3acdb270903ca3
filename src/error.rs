//! Errors for the user.

use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode};
use std::fmt::Display;

/// Raises a PostgreSQL error, unwinding the Rust frames on the way. Each text is a format string.
///
/// ```ignore
/// raise!(ERRCODE_DATA_EXCEPTION, "expected {} dimensions, not {found}", column.len());
/// raise!(ERRCODE_INDEX_CORRUPTED, "page {block} is damaged"; detail: "{cause}."; hint: "Run REINDEX.");
/// ```
macro_rules! raise {
    ($code:ident, $($message:expr),+ $(; detail: $($detail:expr),+)? $(; hint: $($hint:expr),+)?) => {
        $crate::error::raise(
            ::pgrx::PgSqlErrorCode::$code,
            format_args!($($message),+),
            None$(.or(Some(format_args!($($detail),+))))?,
            None$(.or(Some(format_args!($($hint),+))))?,
        )
    };
}

/// What `raise!` calls, for a code that is known only at run time.
#[cold]
#[inline(never)]
#[track_caller]
pub fn raise<T: Display>(code: PgSqlErrorCode, message: T, detail: Option<T>, hint: Option<T>) -> ! {
    let mut report = ErrorReport::new(code, message.to_string(), "vector_ann");
    if let Some(detail) = detail {
        report = report.set_detail(detail.to_string());
    }
    if let Some(hint) = hint {
        report = report.set_hint(hint.to_string());
    }
    report.report(PgLogLevel::ERROR);
    unreachable!("an error report does not return")
}
