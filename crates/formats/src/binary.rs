//! The binary formats: the stored layouts, in network byte order.
//!
//! Each reader takes its value off the front of `message`, and writes it into the room that it asks for.

use crate::limits::check_indices;
use crate::{Result, Type, check_non_zero_count};
use vector_ann_kernels::elementwise::{self, copy_big_endian};
use zerocopy::{FromBytes, IntoBytes, transmute_mut};

#[inline]
fn take<'a>(message: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    let Some(bytes) = message.split_off(..len) else {
        refuse!(Protocol, "insufficient data left in message")
    };
    Ok(bytes)
}

#[inline]
fn word<const N: usize>(message: &mut &[u8]) -> Result<[u8; N]> {
    Ok(take(message, N)?.try_into().expect("it has N bytes"))
}

#[inline]
fn check_unused(unused: i32) -> Result<()> {
    if unused != 0 {
        refuse!(Data, "expected unused to be 0, not {unused}");
    }
    Ok(())
}

#[inline]
fn check_floats(of: Type, values: &[f32]) -> Result<()> {
    let first = || values.iter().find(|value| !value.is_finite()).is_some_and(|value| value.is_nan());
    if elementwise::largest(values).is_finite() { Ok(()) } else { Err(of.not_finite(first())) }
}

#[inline]
fn check_halves(halves: &[u16]) -> Result<()> {
    const INFINITY: u16 = 0x7c00;
    match halves.iter().fold(0, |most, half| most.max(half & 0x7fff)) {
        ..INFINITY => Ok(()),
        largest => Err(Type::Halfvec.not_finite(largest > INFINITY)),
    }
}

/// `room` gives the bytes of so many elements, aligned for them.
#[inline]
pub fn dense<'a>(
    of: Type,
    message: &mut &[u8],
    typmod: i32,
    room: impl FnOnce(usize) -> &'a mut [u8],
) -> Result<()> {
    const ALIGNED: &str = "the room holds whole, aligned elements";
    let [len, unused] = [word(message)?, word(message)?].map(i16::from_be_bytes);
    let len = of.check_dimensions(len.into(), typmod)?;
    check_unused(unused.into())?;
    let width = if of == Type::Halfvec { 2 } else { 4 };
    let (bytes, elements) = (take(message, len * width)?, room(len));
    copy_big_endian(width, bytes, elements);
    match of {
        Type::Halfvec => check_halves(FromBytes::ref_from_bytes(elements).expect(ALIGNED)),
        _ => check_floats(of, FromBytes::ref_from_bytes(elements).expect(ALIGNED)),
    }
}

/// Given the dimensions and the number of entries, `room` gives a word for each index and then for each value.
#[inline]
pub fn sparse<'a>(
    message: &mut &[u8],
    typmod: i32,
    room: impl FnOnce(usize, usize) -> &'a mut [u32],
) -> Result<()> {
    let [dimensions, count, unused] =
        [word(message)?, word(message)?, word(message)?].map(i32::from_be_bytes);
    let dimensions = Type::Sparsevec.check_dimensions(dimensions.into(), typmod)?;
    let Ok(count) = usize::try_from(count) else {
        refuse!(Data, "sparsevec cannot have negative number of elements")
    };
    check_non_zero_count(count)?;
    if count > dimensions {
        refuse!(Limit, "sparsevec cannot have more elements than dimensions");
    }
    check_unused(unused)?;
    let (indices, values) = room(dimensions, count).split_at_mut(count);
    copy_big_endian(4, take(message, 4 * count)?, indices.as_mut_bytes());
    check_indices(indices, dimensions)?;
    copy_big_endian(4, take(message, 4 * count)?, values.as_mut_bytes());
    let values: &mut [f32] = transmute_mut!(values);
    check_floats(Type::Sparsevec, values)?;
    if elementwise::count_non_zero(values) < count {
        refuse!(Data, "binary representation of sparsevec cannot contain zero values");
    }
    Ok(())
}
