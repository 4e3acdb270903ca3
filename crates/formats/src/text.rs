//! Reads pgvector's text, and vectors as JSON, array drivers, Python and NumPy print them.

use crate::limits::check_indices;
use crate::{
    Class, MAX_DENSE_DIMENSIONS, MAX_NON_ZERO, Refusal, Result, Type, check_non_zero_count, out_of_range,
};
use std::ffi::CStr;

/// What a number may be wrapped in.
const WRAPPERS: [(&str, &str); 5] =
    [("\"", "\""), ("'", "'"), ("np.float32(", ")"), ("np.float64(", ")"), ("np.float16(", ")")];

/// The elements of a `vector` or a `halfvec`.
#[inline]
pub fn dense(of: Type, text: &CStr, typmod: i32) -> Result<Vec<f32>> {
    let values = Reader::new(of, text).dense()?;
    of.check_dimensions(values.len() as i64, typmod).map(|_| values)
}

/// Given the dimensions and the number of entries, `room` gives a word for each index and then for each value.
pub fn sparse<'a>(text: &CStr, typmod: i32, room: impl FnOnce(usize, usize) -> &'a mut [u32]) -> Result<()> {
    let (mut entries, dimensions) = Reader::new(Type::Sparsevec, text).sparse()?;
    let dimensions = Type::Sparsevec.check_dimensions(dimensions, typmod)?;
    entries.sort_unstable_by_key(|entry| entry.0);
    let (indices, values) = room(dimensions, entries.len()).split_at_mut(entries.len());
    for (at, (index, value)) in entries.into_iter().enumerate() {
        (indices[at], values[at]) = (index, value.to_bits());
    }
    check_indices(indices, dimensions)
}

struct Reader<'a> {
    of: Type,
    text: &'a [u8],
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    fn new(of: Type, text: &'a CStr) -> Self {
        let mut reader = Reader { of, text: text.to_bytes(), rest: text.to_bytes() };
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
    fn wrapped<V>(&mut self, read: impl FnOnce(&mut Self) -> Result<V>) -> Result<V> {
        let mut close = None;
        if let [b'"' | b'\'' | b'n', ..] = self.rest {
            close = WRAPPERS.iter().find(|(open, _)| self.eat(open)).map(|(_, close)| close);
        }
        let value = read(self)?;
        if let Some(close) = close.filter(|close| !self.eat(close)) {
            return Err(self.expected(close));
        }
        Ok(value)
    }

    #[inline(always)]
    fn float(&mut self) -> Result<f32> {
        self.wrapped(|reader| {
            let Ok((mut value, mut len)) = fast_float2::parse_partial::<f32, _>(reader.rest) else {
                return Err(reader.expected("a number"));
            };
            if let Some(b'x' | b'X') = reader.rest.get(len) {
                (value, len) = reader.hexadecimal();
            }
            let (digits, rest) = reader.rest.split_at(len);
            // A sparse vector would lose the entry.
            let vanished = reader.of == Type::Sparsevec && value == 0.0;
            if !reader.of.holds(value) || vanished {
                if has_non_zero_digit(digits) {
                    return Err(out_of_range(&abridged(digits), reader.of.name()));
                } else if !vanished {
                    return Err(reader.of.not_finite(value.is_nan()));
                }
            }
            reader.rest = rest;
            Ok(value)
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
    fn integer(&mut self, what: &str) -> Result<i64> {
        self.wrapped(|reader| {
            let negative = !reader.eat("+") && reader.eat("-");
            let (before, mut value) = (reader.rest.len(), 0i64);
            while let [digit @ b'0'..=b'9', rest @ ..] = reader.rest {
                value = (10 * value + i64::from(digit - b'0')).min(i32::MAX.into());
                reader.rest = rest;
            }
            if reader.rest.len() == before {
                return Err(reader.expected(what));
            }
            Ok(if negative { -value } else { value })
        })
    }

    fn dense(&mut self) -> Result<Vec<f32>> {
        let from_numpy = self.symbol("array(");
        let Some((_, close)) =
            [("[", "]"), ("{", "}"), ("(", ")")].into_iter().find(|pair| self.symbol(pair.0))
        else {
            return Err(self.fail("Vector contents must start with \"[\"."));
        };
        let close = close.as_bytes()[0];
        let mut values = Vec::with_capacity((self.rest.len() / 2).min(MAX_DENSE_DIMENSIONS + 1));
        // Commas or spaces, never both: `[0,5 1,5]` has decimal commas.
        let mut by_commas = None;
        let mut more = self.rest.first() != Some(&close);
        while more {
            values.push(self.float()?);
            if values.len() > MAX_DENSE_DIMENSIONS {
                return Ok(values);
            }
            let spaced = self.skip_space();
            more = self.rest.first() != Some(&close);
            if more {
                let comma = self.rest.first() == Some(&b',');
                if !comma && !spaced || comma != *by_commas.get_or_insert(comma) {
                    let separator = if by_commas == Some(false) { "a space" } else { "a comma" };
                    return Err(self.expected(&format!("{separator} or \"{}\"", close as char)));
                }
                self.symbol(",");
            }
        }
        self.rest = &self.rest[1..];
        self.skip_space();
        if from_numpy {
            if self.symbol(",") && !["dtype=float32", "dtype=float16"].iter().any(|dtype| self.symbol(dtype))
            {
                return Err(self.expected("a floating-point dtype"));
            }
            if !self.symbol(")") {
                return Err(self.expected("\")\""));
            }
        }
        if !self.rest.is_empty() {
            return Err(self.fail("Junk after closing right brace."));
        }
        Ok(values)
    }

    /// The non-zero entries, with indices from zero, and the dimensions.
    fn sparse(&mut self) -> Result<(Vec<(u32, f32)>, i64)> {
        if !self.symbol("{") {
            return Err(self.fail("Vector contents must start with \"{\"."));
        }
        let mut entries = Vec::with_capacity((self.rest.len() / 4).min(MAX_NON_ZERO + 1));
        let mut more = !self.symbol("}");
        while more {
            let index = u32::try_from(self.integer("an index")? - 1).unwrap_or(u32::MAX);
            self.skip_space();
            if !self.symbol(":") {
                return Err(self.expected("a colon"));
            }
            let value = self.float()?;
            if value != 0.0 {
                entries.push((index, value));
                check_non_zero_count(entries.len())?;
            }
            self.skip_space();
            more = self.symbol(",");
            if !more && !self.symbol("}") {
                return Err(self.expected("a comma or \"}\""));
            }
        }
        if !self.symbol("/") {
            return Err(self.fail("Unexpected end of input."));
        }
        let dimensions = self.integer("the number of dimensions")?;
        self.skip_space();
        if !self.rest.is_empty() {
            return Err(self.fail("Junk after closing."));
        }
        Ok((entries, dimensions))
    }

    #[cold]
    fn expected(&self, what: &str) -> Box<Refusal> {
        let read = &self.text[..self.text.len() - self.rest.len()];
        let position = 1 + read.iter().filter(|byte| **byte & 0xc0 != 0x80).count();
        self.fail(&format!("Expected {what} at character {position}."))
    }

    #[cold]
    fn fail(&self, detail: &str) -> Box<Refusal> {
        let is_prose = self.text.trim_ascii().first().is_some_and(|first| *first >= b'A')
            && !self.text.iter().any(|byte| b"[{(".contains(byte));
        let hint = if is_prose {
            "To store or search for a text, pass the numbers that your embedding model makes of it."
        } else if self.of == Type::Sparsevec {
            "Write index:value pairs and then the dimensions, as in {1:0.5,3:2}/5."
        } else if self.rest.starts_with(b"...") || self.rest.starts_with("…".as_bytes()) {
            "The vector was shortened for display. Pass all its values, with NumPy's tolist() for example."
        } else if self.rest.starts_with(b"[") {
            "A value holds one vector. Pass the rows of a matrix one at a time."
        } else {
            "Write numbers with decimal points, separated by commas, as in [0.5,2,-1e-3]."
        };
        let message =
            format!("invalid input syntax for type {}: \"{}\"", self.of.name(), abridged(self.text));
        Box::new(Refusal {
            class: Class::Syntax,
            message,
            detail: Some(detail.into()),
            hint: Some(hint.into()),
        })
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
