//! The binary formats: the stored layouts, in network byte order.

use super::element::Element;
use super::output::Output;
use super::{Kind, Sparse, check, sparse};
use pgrx::pg_sys::StringInfoData;
use vector_ann_kernels::elementwise::{self, copy_big_endian};
use zerocopy::IntoBytes;

/// A value as a client sent it.
struct Message<'a>(&'a mut StringInfoData);

impl<'a> Message<'a> {
    /// # Safety
    /// `buffer` is the first argument of a receive function.
    #[inline]
    unsafe fn new(buffer: *mut StringInfoData) -> Self {
        // SAFETY: the caller's promise.
        Message(unsafe { &mut *buffer })
    }

    #[inline]
    fn take(&mut self, len: usize) -> &'a [u8] {
        // SAFETY: the buffer holds `len` bytes.
        let all = unsafe { std::slice::from_raw_parts(self.0.data.cast::<u8>(), self.0.len as usize) };
        let Some(bytes) = all[self.0.cursor as usize..].get(..len) else {
            raise!(ERRCODE_PROTOCOL_VIOLATION, "insufficient data left in message")
        };
        self.0.cursor += len as i32;
        bytes
    }

    #[inline]
    fn word<const N: usize>(&mut self) -> [u8; N] {
        self.take(N).try_into().expect("it has N bytes")
    }
}

#[inline]
fn check_unused(unused: i32) {
    if unused != 0 {
        raise!(ERRCODE_DATA_EXCEPTION, "expected unused to be 0, not {unused}");
    }
}

dense_functions! {
    fn receive(buffer: *mut StringInfoData, _type: pgrx::pg_sys::Oid, typmod: i32) -> Output {
        // SAFETY: this is a receive function.
        let mut message = unsafe { Message::new(buffer) };
        let [len, unused] = [message.word(), message.word()].map(i16::from_be_bytes);
        let len = T::KIND.check_dimensions(len.into(), typmod);
        check_unused(unused.into());
        let mut output = T::zeros(len);
        copy_big_endian(size_of::<T>(), message.take(len * size_of::<T>()), output.body());
        T::check_finite(output.body());
        output
    }

    fn send(elements: &[T]) -> Output {
        let mut output = Output::varlena([(elements.len() as u16).to_be(), 0], size_of_val(elements));
        copy_big_endian(size_of::<T>(), elements.as_bytes(), output.body());
        output
    }
}

sql_functions! {
    in sparsevec:

    fn receive(buffer: *mut StringInfoData, _type: pgrx::pg_sys::Oid, typmod: i32) -> Output {
        // SAFETY: this is a receive function.
        let mut message = unsafe { Message::new(buffer) };
        let [dimensions, count, unused] = [message.word(), message.word(), message.word()].map(i32::from_be_bytes);
        let dimensions = Kind::Sparsevec.check_dimensions(dimensions.into(), typmod);
        let Ok(count) = usize::try_from(count) else {
            raise!(ERRCODE_DATA_EXCEPTION, "sparsevec cannot have negative number of elements")
        };
        check::check_non_zero_count(count);
        if count > dimensions {
            raise!(ERRCODE_PROGRAM_LIMIT_EXCEEDED, "sparsevec cannot have more elements than dimensions");
        }
        check_unused(unused);
        sparse::build(dimensions, count, |indices, values| {
            copy_big_endian(4, message.take(4 * count), indices.as_mut_bytes());
            sparse::check_indices(indices, dimensions);
            copy_big_endian(4, message.take(4 * count), values.as_mut_bytes());
            Kind::Sparsevec.check_values(values);
            if elementwise::count_non_zero(values) < count {
                raise!(ERRCODE_DATA_EXCEPTION, "binary representation of sparsevec cannot contain zero values");
            }
        })
    }

    fn send(vector: Sparse) -> Output {
        let count = vector.indices.len();
        let mut output = Output::varlena([vector.dimensions as u32, count as u32, 0].map(u32::to_be), 8 * count);
        let (indices, values) = output.body().split_at_mut(4 * count);
        copy_big_endian(4, vector.indices.as_bytes(), indices);
        copy_big_endian(4, vector.values.as_bytes(), values);
        output
    }
}
