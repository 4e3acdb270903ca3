//! Reading stored values in place. Their layouts are pgvector's, so that `pg_upgrade` keeps the data.

use super::output::pfree;
use crate::fmgr::{Argument, Call};
use half::f16;
use pgrx::pg_sys::{self, Datum};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::slice;
use zerocopy::{FromBytes, Immutable};

const _: () = assert!(cfg!(target_endian = "little"), "length words are read as little-endian");

/// Room for a value that cannot be read where it lies. Dropping it frees any copy.
pub struct Scratch {
    /// A value with a one-byte header is unaligned, and always fits here.
    short: MaybeUninit<[u64; 17]>,
    detoasted: *mut u8,
}

impl Default for Scratch {
    #[inline(always)]
    fn default() -> Self {
        // A struct literal would be compiled to zeroing it all.
        let mut scratch = MaybeUninit::<Scratch>::uninit();
        // SAFETY: the other field may be uninitialized.
        unsafe {
            (&raw mut (*scratch.as_mut_ptr()).detoasted).write(null_mut());
            scratch.assume_init()
        }
    }
}

impl Drop for Scratch {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.detoasted.is_null() {
            // SAFETY: `payload` allocated it, in a context that its caller keeps alive.
            unsafe { pfree(self.detoasted) };
        }
    }
}

impl Scratch {
    /// The bytes after the length word, aligned as if a four-byte one came before them.
    ///
    /// # Safety
    /// `datum` is a varlena. It and the current memory context outlive `self`, which is used once.
    #[inline(always)]
    pub unsafe fn payload(&mut self, datum: Datum) -> &[u8] {
        let mut start = datum.cast_mut_ptr::<u8>();
        // SAFETY: a varlena's first byte tells its form, and its header tells its length.
        unsafe {
            let first = *start;
            if first & 3 != 0 {
                if first & 1 == 1 && first != 1 {
                    let (copy, len) =
                        (self.short.as_mut_ptr().cast::<u8>().add(4), (first >> 1) as usize - 1);
                    copy.copy_from_nonoverlapping(start.add(1), len);
                    return slice::from_raw_parts(copy, len);
                }
                start = detoast(start);
                self.detoasted = start;
            }
            plain_payload(start)
        }
    }

    /// Gives up the detoasted copy, if one was made.
    pub(super) fn take_copy(&mut self) -> Option<Datum> {
        Some(std::mem::take(&mut self.detoasted)).filter(|copy| !copy.is_null()).map(Datum::from)
    }
}

/// Not inlined, to keep pgrx's guard out of every caller.
///
/// # Safety
/// `start` is a varlena.
#[inline(never)]
unsafe fn detoast(start: *mut u8) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe { pg_sys::pg_detoast_datum(start.cast()).cast() }
}

/// # Safety
/// `start` is an uncompressed varlena with a four-byte header, and lasts for `'a`.
#[inline(always)]
pub(super) unsafe fn plain_payload<'a>(start: *mut u8) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(start.add(4), (start.cast::<u32>().read() >> 2) as usize - 4) }
}

/// Where the value lies, if that is in a TOAST table.
///
/// # Safety
/// `datum` is a varlena.
#[inline(always)]
pub unsafe fn toast_pointer(datum: Datum) -> Option<pg_sys::varatt_external> {
    let start = datum.cast_mut_ptr::<u8>();
    // SAFETY: a varlena that begins with 1 has a second byte, and this one says that a pointer follows.
    unsafe {
        let is_pointer = *start == 1 && *start.add(1) == pg_sys::vartag_external::VARTAG_ONDISK as u8;
        is_pointer.then(|| start.add(2).cast::<pg_sys::varatt_external>().read_unaligned())
    }
}

/// A borrowed form of a stored value.
pub trait View<'a>: Sized {
    /// `None` if the counts in the header disagree with the length.
    fn parse(payload: &'a [u8]) -> Option<Self>;

    #[inline(always)]
    fn of(payload: &'a [u8]) -> Self {
        Self::parse(payload).unwrap_or_else(|| raise!(ERRCODE_DATA_CORRUPTED, "stored vector is damaged"))
    }
}

/// `vector` is `&[f32]`, and `halfvec` is `&[f16]`: a 16-bit count, 16 unused bits, the elements.
impl<'a, T: FromBytes + Immutable> View<'a> for &'a [T] {
    #[inline(always)]
    fn parse(payload: &'a [u8]) -> Option<Self> {
        let ([count, _], elements) = <[u16; 2]>::read_from_prefix(payload).ok()?;
        <[T]>::ref_from_bytes_with_elems(elements, count.into()).ok()
    }
}

/// `sparsevec`: the dimensions, the count, an unused word, the indices, the values.
#[derive(Clone, Copy)]
pub struct Sparse<'a> {
    pub dimensions: usize,
    /// Ascending, from zero.
    pub indices: &'a [u32],
    pub values: &'a [f32],
}

impl<'a> View<'a> for Sparse<'a> {
    #[inline(always)]
    fn parse(payload: &'a [u8]) -> Option<Self> {
        let ([dimensions, count, _], rest) = <[u32; 3]>::read_from_prefix(payload).ok()?;
        let (indices, rest) = <[u32]>::ref_from_prefix_with_elems(rest, count as usize).ok()?;
        let values = <[f32]>::ref_from_bytes_with_elems(rest, count as usize).ok()?;
        Some(Sparse { dimensions: dimensions as usize, indices, values })
    }
}

/// `bit`.
#[derive(Clone, Copy)]
pub struct Bits<'a> {
    pub len: usize,
    /// Highest bit first, padded with zeros.
    pub bytes: &'a [u8],
}

impl<'a> View<'a> for Bits<'a> {
    #[inline(always)]
    fn parse(payload: &'a [u8]) -> Option<Self> {
        let (len, bytes) = u32::read_from_prefix(payload).ok()?;
        (bytes.len() == len.div_ceil(8) as usize).then_some(Bits { len: len as usize, bytes })
    }
}

macro_rules! viewed_arguments {
    ($($type:ty),*) => {$(
        impl<'a> Argument<'a> for $type {
            #[inline(always)]
            unsafe fn read(call: Call, at: usize, scratch: &'a mut Scratch) -> Self {
                // SAFETY: the caller's promise; arguments and the current context outlive a call.
                Self::of(unsafe { scratch.payload(call.argument(at).value) })
            }
        }
    )*};
}

viewed_arguments!(&'a [f32], &'a [f16], Sparse<'a>, Bits<'a>, super::array::Array<'a>);

/// Lends `read` the elements of a `vector` (`f32`) or `halfvec` (`f16`), and frees any copy afterwards.
///
/// # Safety
/// `datum` is such a value, toasted or not, and `read` does not reset the current memory context.
#[inline(always)]
pub unsafe fn with_dense<T: FromBytes + Immutable, R>(datum: Datum, read: impl FnOnce(&[T]) -> R) -> R {
    let mut scratch = Scratch::default();
    // SAFETY: the caller's promise.
    read(View::of(unsafe { scratch.payload(datum) }))
}

/// # Safety
/// As for [`with_dense`], with a `sparsevec`.
#[inline(always)]
pub unsafe fn with_sparse<R>(datum: Datum, read: impl FnOnce(Sparse) -> R) -> R {
    let mut scratch = Scratch::default();
    // SAFETY: the caller's promise.
    read(View::of(unsafe { scratch.payload(datum) }))
}

/// # Safety
/// As for [`with_dense`], with a `bit`.
#[inline(always)]
pub unsafe fn with_bits<R>(datum: Datum, read: impl FnOnce(Bits) -> R) -> R {
    let mut scratch = Scratch::default();
    // SAFETY: the caller's promise.
    read(View::of(unsafe { scratch.payload(datum) }))
}
