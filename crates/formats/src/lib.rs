//! Reads what clients send for `vector`, `halfvec` and `sparsevec`. The messages are pgvector's.

/// Returns a [`Refusal`] of this class, with a formatted message.
macro_rules! refuse {
    ($class:ident, $($message:tt)+) => {
        return Err($crate::Refusal::new($crate::Class::$class, format_args!($($message)+)))
    };
}

pub mod binary;
mod limits;
pub mod text;

pub use limits::{
    MAX_DENSE_DIMENSIONS, MAX_NON_ZERO, Type, check_non_zero_count, check_typmod, out_of_range,
};

/// The type modifier of a type declared without dimensions.
pub const ANY_DIMENSIONS: i32 = -1;

/// Each stands for one SQLSTATE.
#[derive(Clone, Copy, Debug)]
pub enum Class {
    Data,
    Limit,
    Protocol,
    Range,
    Syntax,
}

/// Why a value is not taken.
#[derive(Debug)]
pub struct Refusal {
    pub class: Class,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
}

pub type Result<T> = std::result::Result<T, Box<Refusal>>;

impl Refusal {
    #[cold]
    fn new(class: Class, message: std::fmt::Arguments) -> Box<Refusal> {
        Box::new(Refusal { class, message: message.to_string(), detail: None, hint: None })
    }
}
