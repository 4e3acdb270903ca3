//! Reads pgvector's text, and vectors as JSON, array drivers, Python and NumPy print them.

use crate::types::check::{self, MAX_DENSE_DIMENSIONS, out_of_range};
use crate::types::element::Element;
use crate::types::output::Output;
use crate::types::{Kind, sparse};
use pgrx::pg_sys::Oid;
use std::ffi::CStr;

/// What a number may be wrapped in.
const WRAPPERS: [(&str, &str); 5] =
    [("\"", "\""), ("'", "'"), ("np.float32(", ")"), ("np.float64(", ")"), ("np.float16(", ")")];

struct Reader<'a> {
    kind: Kind,
    text: &'a [u8],
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    fn new(kind: Kind, text: &'a CStr) -> Self {
        let mut reader = Reader { kind, text: text.to_bytes(), rest: text.to_bytes() };
        reader.eat("\u{feff}");
        reader.skip_space();
        reader
    }

    #[inline(always)]
    fn eat(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token.as_bytes()).map(|rest| self.rest = rest).is_some()
    }

    /// Whether there was any. Text copied from a web page has no-break spaces.
    #[inline(always)]
    fn skip_space(&mut self) -> bool {
        let before = self.rest.len();
        while let [b' ' | b'\t'..=b'\r', rest @ ..] | [0xc2, 0xa0, rest @ ..] = self.rest {
            self.rest = rest;
        }
        self.rest.len() < before
    }

    /// Takes `token` and the space after it.
    #[inline(always)]
    fn symbol(&mut self, token: &str) -> bool {
        let found = self.eat(token);
        if found {
            self.skip_space();
        }
        found
    }

    #[inline(always)]
    fn wrapped<V>(&mut self, read: impl FnOnce(&mut Self) -> V) -> V {
        let mut close = None;
        if let [b'"' | b'\'' | b'n', ..] = self.rest {
            close = WRAPPERS.iter().find(|(open, _)| self.eat(open)).map(|(_, close)| close);
        }
        let value = read(self);
        if let Some(close) = close.filter(|close| !self.eat(close)) {
            self.expected(close);
        }
        value
    }

    #[inline(always)]
    fn float(&mut self) -> f32 {
        self.wrapped(|reader| {
            let Ok((mut value, mut len)) = fast_float2::parse_partial::<f32, _>(reader.rest) else {
                reader.expected("a number")
            };
            if let Some(b'x' | b'X') = reader.rest.get(len) {
                (value, len) = reader.hexadecimal();
            }
            let (digits, rest) = reader.rest.split_at(len);
            // A sparse vector would lose the entry.
            let vanished = reader.kind == Kind::Sparsevec && value == 0.0;
            if !reader.kind.holds(value) || vanished {
                if has_non_zero_digit(digits) {
                    out_of_range(&abridged(digits), reader.kind.name());
                } else if !vanished {
                    reader.kind.refuse(value);
                }
            }
            reader.rest = rest;
            value
        })
    }

    /// A number such as `0x1.8p3`, and its length.
    #[cold]
    fn hexadecimal(&self) -> (f32, usize) {
        let (start, mut end) = (self.rest.as_ptr().cast(), std::ptr::null_mut());
        // SAFETY: `rest` is the tail of a C string, and `end` is set to a place in it.
        unsafe { (libc::strtof(start, &mut end), end.offset_from_unsigned(start)) }
    }

    /// Saturates, so that a huge number gets the error of one that is just too large.
    #[inline(always)]
    fn integer(&mut self, what: &str) -> i64 {
        self.wrapped(|reader| {
            let negative = !reader.eat("+") && reader.eat("-");
            let (before, mut value) = (reader.rest.len(), 0i64);
            while let [digit @ b'0'..=b'9', rest @ ..] = reader.rest {
                value = (10 * value + i64::from(digit - b'0')).min(i32::MAX.into());
                reader.rest = rest;
            }
            if reader.rest.len() == before {
                reader.expected(what);
            }
            if negative { -value } else { value }
        })
    }

    fn dense(&mut self) -> Vec<f32> {
        let from_numpy = self.symbol("array(");
        let Some((_, close)) =
            [("[", "]"), ("{", "}"), ("(", ")")].into_iter().find(|pair| self.symbol(pair.0))
        else {
            self.fail("Vector contents must start with \"[\".")
        };
        let close = close.as_bytes()[0];
        let mut values = Vec::with_capacity((self.rest.len() / 2).min(MAX_DENSE_DIMENSIONS + 1));
        // Commas or spaces, never both: `[0,5 1,5]` has decimal commas.
        let mut by_commas = None;
        let mut more = self.rest.first() != Some(&close);
        while more {
            values.push(self.float());
            if values.len() > MAX_DENSE_DIMENSIONS {
                return values;
            }
            let spaced = self.skip_space();
            more = self.rest.first() != Some(&close);
            if more {
                let comma = self.rest.first() == Some(&b',');
                if !comma && !spaced || comma != *by_commas.get_or_insert(comma) {
                    let separator = if by_commas == Some(false) { "a space" } else { "a comma" };
                    self.expected(&format!("{separator} or \"{}\"", close as char));
                }
                self.symbol(",");
            }
        }
        self.rest = &self.rest[1..];
        self.skip_space();
        if from_numpy {
            if self.symbol(",") && !["dtype=float32", "dtype=float16"].iter().any(|dtype| self.symbol(dtype))
            {
                self.expected("a floating-point dtype");
            }
            if !self.symbol(")") {
                self.expected("\")\"");
            }
        }
        if !self.rest.is_empty() {
            self.fail("Junk after closing right brace.");
        }
        values
    }

    /// The non-zero entries, with indices from zero, and the dimensions.
    fn sparse(&mut self) -> (Vec<(u32, f32)>, i64) {
        if !self.symbol("{") {
            self.fail("Vector contents must start with \"{\".");
        }
        let mut entries = Vec::with_capacity((self.rest.len() / 4).min(check::MAX_NON_ZERO + 1));
        let mut more = !self.symbol("}");
        while more {
            let index = u32::try_from(self.integer("an index") - 1).unwrap_or(u32::MAX);
            self.skip_space();
            if !self.symbol(":") {
                self.expected("a colon");
            }
            let value = self.float();
            if value != 0.0 {
                entries.push((index, value));
                check::check_non_zero_count(entries.len());
            }
            self.skip_space();
            more = self.symbol(",");
            if !more && !self.symbol("}") {
                self.expected("a comma or \"}\"");
            }
        }
        if !self.symbol("/") {
            self.fail("Unexpected end of input.");
        }
        let dimensions = self.integer("the number of dimensions");
        self.skip_space();
        if !self.rest.is_empty() {
            self.fail("Junk after closing.");
        }
        (entries, dimensions)
    }

    #[cold]
    fn expected(&self, what: &str) -> ! {
        let read = &self.text[..self.text.len() - self.rest.len()];
        let position = 1 + read.iter().filter(|byte| **byte & 0xc0 != 0x80).count();
        self.fail(&format!("Expected {what} at character {position}."))
    }

    #[cold]
    fn fail(&self, detail: &str) -> ! {
        let is_prose = self.text.trim_ascii().first().is_some_and(|first| *first >= b'A')
            && !self.text.iter().any(|byte| b"[{(".contains(byte));
        let hint = if is_prose {
            "To store or search for a text, pass the numbers that your embedding model makes of it."
        } else if self.kind == Kind::Sparsevec {
            "Write index:value pairs and then the dimensions, as in {1:0.5,3:2}/5."
        } else if self.rest.starts_with(b"...") || self.rest.starts_with("…".as_bytes()) {
            "The vector was shortened for display. Pass all its values, with NumPy's tolist() for example."
        } else if self.rest.starts_with(b"[") {
            "A value holds one vector. Pass the rows of a matrix one at a time."
        } else {
            "Write numbers with decimal points, separated by commas, as in [0.5,2,-1e-3]."
        };
        raise!(
            ERRCODE_INVALID_TEXT_REPRESENTATION,
            "invalid input syntax for type {}: \"{}\"", self.kind.name(), abridged(self.text);
            detail: "{detail}";
            hint: "{hint}"
        )
    }
}

/// Tells a number that overflowed or underflowed from one written as infinity, NaN or zero.
pub fn has_non_zero_digit(number: &[u8]) -> bool {
    let is_hexadecimal = number.iter().any(|byte| matches!(byte, b'x' | b'X'));
    let (radix, exponent) = if is_hexadecimal { (16, 'p') } else { (10, 'e') };
    let digits = number.iter().map(|byte| byte.to_ascii_lowercase() as char).take_while(|c| *c != exponent);
    digits.filter_map(|digit| digit.to_digit(radix)).any(|digit| digit > 0)
}

/// The start of a user's text, for a message. Bytes that are not UTF-8 are left out.
pub fn abridged(text: &[u8]) -> String {
    const SHOWN: usize = 200;
    let start = text[..text.len().min(SHOWN)].utf8_chunks().map(|chunk| chunk.valid());
    start.chain((text.len() > SHOWN).then_some("...")).collect()
}

dense_functions! {
    fn input(text: &CStr, _type: Oid, typmod: i32) -> Output {
        let values = Reader::new(T::KIND, text).dense();
        T::KIND.check_dimensions(values.len() as i64, typmod);
        T::store(&values)
    }
}

sql_functions! {
    fn sparsevec_input(text: &CStr, _type: Oid, typmod: i32) -> Output {
        let (mut entries, dimensions) = Reader::new(Kind::Sparsevec, text).sparse();
        let dimensions = Kind::Sparsevec.check_dimensions(dimensions, typmod);
        entries.sort_unstable_by_key(|entry| entry.0);
        sparse::build(dimensions, entries.len(), |indices, values| {
            for (at, entry) in entries.iter().enumerate() {
                (indices[at], values[at]) = *entry;
            }
            sparse::check_indices(indices, dimensions);
        })
    }
}
