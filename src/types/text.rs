//! The text formats: `[1,2,3]` and `{1:1,3:2}/5`.
//!
//! Numbers are written exactly as PostgreSQL writes a `real`: the shortest text that reads back the same.

use super::check::accepted;
use super::element::{Element, Floats};
use super::output::Output;
use super::{Sparse, sparse};
use pgrx::pg_sys::Oid;
use std::ffi::{CStr, c_int};
use vector_ann_formats::text;
use vector_ann_kernels::{LANES, digits};

/// The longest `real`, and a separator.
const FLOAT_ROOM: usize = 16;
/// The longest index, and a separator.
const INDEX_ROOM: usize = 11;

// They raise no error, so they need no guard. They may write past the length that they return.
unsafe extern "C" {
    fn float_to_shortest_decimal_bufn(value: f32, text: *mut u8) -> c_int;
    fn pg_ultoa_n(value: u32, text: *mut u8) -> c_int;
}

struct Writer<'a> {
    text: &'a mut [u8],
    len: usize,
}

impl Writer<'_> {
    #[inline(always)]
    fn byte(&mut self, byte: u8) {
        self.text[self.len] = byte;
        self.len += 1;
    }

    #[inline(always)]
    fn integer(&mut self, value: u32) {
        let room = &mut self.text[self.len..][..INDEX_ROOM];
        // SAFETY: there is room for any 32-bit number.
        self.len += unsafe { pg_ultoa_n(value, room.as_mut_ptr()) } as usize;
    }

    /// Writes each of `values` after what `before` writes, given its position.
    #[inline(always)]
    fn floats(&mut self, values: &[f32], before: impl Fn(&mut Self, usize)) {
        let mut texts = [digits::Text::default(); LANES];
        for (start, values) in (0..).step_by(LANES).zip(values.chunks(LANES)) {
            digits::plain(values, &mut texts);
            for (at, (value, (text, len))) in (start..).zip(values.iter().zip(&texts)) {
                before(self, at);
                let room = &mut self.text[self.len..][..FLOAT_ROOM];
                room.copy_from_slice(text);
                self.len += match len {
                    // SAFETY: there is room for any `real`.
                    0 => unsafe { float_to_shortest_decimal_bufn(*value, room.as_mut_ptr()) as usize },
                    len => *len,
                };
            }
        }
    }
}

pub fn float_text(value: f32) -> String {
    let mut writer = Writer { text: &mut [0; FLOAT_ROOM], len: 0 };
    writer.floats(&[value], |_, _| ());
    String::from_utf8_lossy(&writer.text[..writer.len]).into_owned()
}

fn dense_text(values: &[f32]) -> Output {
    let mut output = Output::cstring(2 + FLOAT_ROOM * values.len());
    let mut writer = Writer { text: output.body(), len: 0 };
    writer.floats(values, |writer, at| writer.byte(if at == 0 { b'[' } else { b',' }));
    writer.byte(b']');
    writer.byte(0);
    output
}

dense_functions! {
    fn input(text: &CStr, _type: Oid, typmod: i32) -> Output {
        T::store(&accepted(text::dense(T::TYPE, text, typmod)))
    }

    fn output(elements: &[T]) -> Output {
        dense_text(T::widen(elements, &mut Floats::new()))
    }
}

sql_functions! {
    fn sparsevec_input(text: &CStr, _type: Oid, typmod: i32) -> Option<Output> {
        let mut output = None;
        accepted(text::sparse(text, typmod, |dimensions, count| output.insert(sparse::zeros(dimensions, count)).body()));
        output
    }

    fn sparsevec_output(vector: Sparse) -> Output {
        let mut output = Output::cstring(3 + INDEX_ROOM + (INDEX_ROOM + FLOAT_ROOM) * vector.values.len());
        let mut writer = Writer { text: output.body(), len: 0 };
        writer.byte(b'{');
        writer.floats(vector.values, |writer, at| {
            if at > 0 {
                writer.byte(b',');
            }
            writer.integer(vector.indices[at] + 1);
            writer.byte(b':');
        });
        writer.byte(b'}');
        writer.byte(b'/');
        writer.integer(vector.dimensions as u32);
        writer.byte(0);
        output
    }
}
