//! PostgreSQL's arrays, read and written whole rather than element by element.

use super::check::refuse;
use super::datum::View;
use super::element::Floats;
use super::output::Output;
use pgrx::pg_sys::{self, Oid};
use std::ffi::CStr;
use vector_ann_formats::out_of_range;
use vector_ann_formats::text::{abridged, has_non_zero_digit};
use vector_ann_kernels::elementwise;
use zerocopy::{FromBytes, Immutable};

pub struct Array<'a> {
    /// The length along each axis. An empty array has no axes.
    shape: &'a [u32],
    element_type: Oid,
    /// A bit for each element that is not null; empty if the array never had a null.
    present: &'a [u8],
    data: &'a [u8],
}

impl<'a> View<'a> for Array<'a> {
    #[inline(always)]
    fn parse(payload: &'a [u8]) -> Option<Self> {
        let ([axes, data_offset, element_type], rest) = <[u32; 3]>::read_from_prefix(payload).ok()?;
        let (shape_and_bounds, rest) = <[u32]>::ref_from_prefix_with_elems(rest, 2 * axes as usize).ok()?;
        let header = 4 + payload.len() - rest.len();
        let (present, data) = rest.split_at_checked((data_offset as usize).saturating_sub(header))?;
        Some(Array {
            shape: &shape_and_bounds[..axes as usize],
            element_type: element_type.into(),
            present,
            data,
        })
    }
}

impl<'a> Array<'a> {
    /// A new list of `len` zeros, each of `width` bytes.
    #[inline]
    pub fn zeros(element_type: Oid, width: usize, len: usize) -> Output {
        Output::varlena([1, 0, element_type.to_u32(), len as u32, 1], width * len)
    }

    #[inline]
    fn has_nulls(&self, len: usize) -> bool {
        !self.present.is_empty() && (0..len).any(|at| self.present[at / 8] >> (at % 8) & 1 == 0)
    }

    /// The elements, if the array has one axis and no nulls.
    #[inline]
    pub fn as_list<T: FromBytes + Immutable>(&self) -> Option<&'a [T]> {
        let &[len] = self.shape else { return None };
        let (elements, _) = <[T]>::ref_from_prefix_with_elems(self.data, len as usize).ok()?;
        (!self.has_nulls(len as usize)).then_some(elements)
    }

    /// The number of elements on all axes, nulls included.
    #[inline]
    pub fn positions(&self) -> usize {
        self.shape.iter().map(|len| *len as usize).reduce(|all, len| all * len).unwrap_or(0)
    }

    /// The elements of a `text[]` that are not null, on all axes.
    #[inline]
    pub fn texts(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let mut data = self.data;
        // An array's elements are never toasted, have four-byte headers and are aligned to four.
        std::iter::from_fn(move || {
            let size = u32::read_from_prefix(data).ok()?.0 as usize >> 2;
            let text = &data[4..size];
            data = data.get(size.next_multiple_of(4)..).unwrap_or_default();
            Some(text)
        })
    }

    /// The length of an array that is to become a vector.
    #[inline]
    pub fn checked_len(&self) -> usize {
        let len = match self.shape {
            [] => 0,
            [len] => *len as usize,
            _ => raise!(ERRCODE_DATA_EXCEPTION, "array must be 1-D";
                hint: "A value holds one vector. Pass the rows of a matrix one at a time."),
        };
        if self.has_nulls(len) {
            raise!(ERRCODE_NULL_VALUE_NOT_ALLOWED, "array must not contain nulls");
        }
        len
    }

    /// The elements of an array whose [`Array::checked_len`] is `len`, at least 1.
    #[inline]
    pub fn floats(&self, len: usize, room: &'a mut Floats) -> &'a [f32] {
        const CHECKED: &str = "the array is a list";
        if self.element_type == pg_sys::FLOAT4OID {
            return self.as_list().expect(CHECKED);
        }
        let floats = room.zeros(len);
        match self.element_type {
            pg_sys::FLOAT8OID => elementwise::round_doubles(self.as_list().expect(CHECKED), floats),
            pg_sys::INT4OID => elementwise::round_integers(self.as_list().expect(CHECKED), floats),
            pg_sys::NUMERICOID => round_numerics(self.data, floats),
            _ => raise!(ERRCODE_DATA_EXCEPTION, "unsupported array type"),
        }
        floats
    }
}

fn round_numerics(mut data: &[u8], floats: &mut [f32]) {
    for float in floats {
        pgrx::check_for_interrupts!();
        // An array's elements are never toasted, have four-byte headers and are aligned to four.
        let size = u32::read_from_prefix(data).expect("an element has a header").0 as usize >> 2;
        // SAFETY: `data` begins with a numeric, which PostgreSQL only reads, into a new string.
        let text = unsafe { CStr::from_ptr(pg_sys::numeric_normalize(data.as_ptr().cast_mut().cast())) };
        let digits = text.to_bytes();
        *float = fast_float2::parse(digits).expect("a numeric prints as a number");
        if (float.is_infinite() || *float == 0.0) && has_non_zero_digit(digits) {
            refuse(*out_of_range(&abridged(digits), "real"));
        }
        // SAFETY: the string is no longer used.
        unsafe { super::output::pfree(text.as_ptr().cast_mut().cast()) };
        data = data.get(size.next_multiple_of(4)..).unwrap_or_default();
    }
}
