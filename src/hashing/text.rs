//! Text as the hashes see it: in UTF-8, so that keys are the same in every database.

use super::reserved;
use crate::fmgr::{Argument, Call};
use crate::types::datum::Scratch;
use crate::types::output::{MAX_ALLOCATION, Output};
use pgrx::pg_sys;
use std::ffi::{CStr, c_char, c_int};

const UTF8: c_int = pg_sys::pg_enc::PG_UTF8 as c_int;

/// A `text` argument, in the database's encoding.
pub struct Text<'a>(pub &'a [u8]);

impl<'a> Argument<'a> for Text<'a> {
    unsafe fn read(call: Call, at: usize, scratch: &'a mut Scratch) -> Self {
        // SAFETY: the caller's promise; arguments and the current context outlive a call.
        Text(unsafe { scratch.payload(call.argument(at).value) })
    }
}

/// The database's encoding. What it converts lies in the current memory context, so lasts for the call.
#[derive(Clone, Copy)]
pub struct Encoding {
    is_utf8: bool,
}

impl Encoding {
    pub fn of_database() -> Encoding {
        // SAFETY: it reads a global.
        Encoding { is_utf8: unsafe { pg_sys::GetDatabaseEncoding() } == UTF8 }
    }

    #[inline]
    pub fn to_utf8(self, text: &[u8]) -> &[u8] {
        self.convert(text, pg_sys::pg_server_to_any)
    }

    #[inline]
    pub fn of_utf8(self, text: &[u8]) -> &[u8] {
        self.convert(text, pg_sys::pg_any_to_server)
    }

    #[inline]
    fn convert(self, text: &[u8], convert: unsafe fn(*const c_char, c_int, c_int) -> *mut c_char) -> &[u8] {
        if self.is_utf8 || text.is_ascii() {
            return text;
        }
        // SAFETY: both conversions return their argument, or a new string that ends in a zero byte.
        unsafe {
            let converted = convert(text.as_ptr().cast(), text.len() as c_int, UTF8);
            if std::ptr::addr_eq(converted, text) { text } else { CStr::from_ptr(converted).to_bytes() }
        }
    }
}

/// A `text[]` of these elements, refused as soon as they outgrow one. About `expected` are to come.
pub fn text_array<'a>(elements: impl Iterator<Item = &'a [u8]>, expected: usize) -> Output {
    const HEADER: usize = 24;
    let room = |text: &[u8]| (4 + text.len()).next_multiple_of(4);
    let (mut texts, mut size) = (Vec::with_capacity(expected), 0);
    for text in elements {
        size += room(text);
        if HEADER + size > MAX_ALLOCATION {
            raise!(
                ERRCODE_PROGRAM_LIMIT_EXCEEDED, "shingles do not fit in an array of 1 GB";
                hint: "Use a smaller n, or split the text."
            );
        }
        reserved(texts.try_reserve(1));
        texts.push(text);
    }
    if texts.is_empty() {
        return Output::varlena([0, 0, pg_sys::TEXTOID.to_u32()], 0);
    }
    let header = [1, 0, pg_sys::TEXTOID.to_u32(), texts.len() as u32, 1];
    let mut output = Output::varlena(header, size);
    let (body, mut at) = (output.body::<u8>(), 0);
    for text in texts {
        pgrx::check_for_interrupts!();
        body[at..at + 4].copy_from_slice(&((4 + text.len() as u32) << 2).to_le_bytes());
        body[at + 4..][..text.len()].copy_from_slice(text);
        at += room(text);
    }
    output
}
