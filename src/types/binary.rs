//! The binary formats: the stored layouts, in network byte order.

use super::check::accepted;
use super::element::Element;
use super::output::Output;
use super::{Sparse, sparse};
use pgrx::pg_sys::{Oid, StringInfoData};
use vector_ann_formats::{Result, binary};
use vector_ann_kernels::elementwise::copy_big_endian;
use zerocopy::IntoBytes;

/// Lets `read` take a value from what a client sent, and put it into a new output.
///
/// # Safety
/// `buffer` is the first argument of a receive function.
#[inline]
unsafe fn receive(
    buffer: *mut StringInfoData,
    read: impl FnOnce(&mut &[u8], &mut Option<Output>) -> Result<()>,
) -> Option<Output> {
    // SAFETY: the caller's promise; the buffer holds `len` bytes.
    let (buffer, all) =
        unsafe { (&mut *buffer, std::slice::from_raw_parts((*buffer).data.cast(), (*buffer).len as usize)) };
    let (mut rest, mut output) = (&all[buffer.cursor as usize..], None);
    accepted(read(&mut rest, &mut output));
    buffer.cursor = buffer.len - rest.len() as i32;
    output
}

dense_functions! {
    fn receive(buffer: *mut StringInfoData, _type: Oid, typmod: i32) -> Option<Output> {
        // SAFETY: this is a receive function.
        unsafe {
            receive(buffer, |message, output| {
                binary::dense(T::TYPE, message, typmod, |len| output.insert(T::zeros(len)).body())
            })
        }
    }

    fn send(elements: &[T]) -> Output {
        let mut output = Output::varlena([(elements.len() as u16).to_be(), 0], size_of_val(elements));
        copy_big_endian(size_of::<T>(), elements.as_bytes(), output.body());
        output
    }
}

sql_functions! {
    in sparsevec:

    fn receive(buffer: *mut StringInfoData, _type: Oid, typmod: i32) -> Option<Output> {
        // SAFETY: this is a receive function.
        unsafe {
            receive(buffer, |message, output| {
                binary::sparse(message, typmod, |dimensions, count| output.insert(sparse::zeros(dimensions, count)).body())
            })
        }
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
