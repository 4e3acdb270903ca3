//! Errors for the user.

mod whole;

pub use whole::{Whole, amending_errors, append, keeping_errors_whole};

use pgrx::pg_sys::panic::ErrorReport;
use pgrx::{PgLogLevel, PgSqlErrorCode};
use std::ffi::CStr;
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

/// A name or other text of the database's, for a message. pgrx takes only UTF-8, so any other is escaped.
pub fn shown(text: &CStr) -> String {
    text.to_str().map_or_else(|_| text.to_bytes().escape_ascii().to_string(), str::to_owned)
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
