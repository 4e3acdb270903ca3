//! All that differs between `vector` and `halfvec`.

use super::output::{Output, allocate, pfree};
use half::f16;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use vector_ann_formats::Type;
use vector_ann_kernels::halves;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub trait Element: Copy + FromBytes + IntoBytes + Immutable + KnownLayout {
    const TYPE: Type;

    /// The elements, which are finite, as `f32`.
    fn widen<'a>(elements: &'a [Self], room: &'a mut Floats) -> &'a [f32];

    /// A new value, from the `len` floats that `fill` writes over zeros. They must fit the type.
    fn build(len: usize, fill: impl FnOnce(&mut [f32])) -> Output;

    /// A new value with these elements, which must fit the type.
    fn store(values: &[f32]) -> Output;

    /// Ordered as the values are, with the two zeros equal.
    fn rank(self) -> i32;

    /// A new value of `len` zeros.
    #[inline]
    fn zeros(len: usize) -> Output {
        Output::varlena([len as u16, 0], len * size_of::<Self>())
    }
}

impl Element for f32 {
    const TYPE: Type = Type::Vector;

    #[inline(always)]
    fn widen<'a>(elements: &'a [f32], _: &'a mut Floats) -> &'a [f32] {
        elements
    }

    #[inline(always)]
    fn build(len: usize, fill: impl FnOnce(&mut [f32])) -> Output {
        let mut output = Self::zeros(len);
        fill(output.body());
        output
    }

    #[inline]
    fn store(values: &[f32]) -> Output {
        Self::build(values.len(), |elements| elements.copy_from_slice(values))
    }

    #[inline(always)]
    fn rank(self) -> i32 {
        let magnitude = self.abs().to_bits() as i32;
        if self.is_sign_negative() { -magnitude } else { magnitude }
    }
}

impl Element for f16 {
    const TYPE: Type = Type::Halfvec;

    #[inline(always)]
    fn widen<'a>(elements: &'a [f16], room: &'a mut Floats) -> &'a [f32] {
        let floats = room.uninitialized(elements.len().next_multiple_of(16));
        halves::widen(elements, floats);
        // SAFETY: `widen` wrote them all.
        unsafe { floats[..elements.len()].assume_init_ref() }
    }

    #[inline(always)]
    fn build(len: usize, fill: impl FnOnce(&mut [f32])) -> Output {
        let mut room = Floats::new();
        let values = room.zeros(len);
        fill(values);
        Self::store(values)
    }

    #[inline]
    fn store(values: &[f32]) -> Output {
        let mut output = Self::zeros(values.len());
        halves::narrow(values, output.body());
        output
    }

    #[inline(always)]
    fn rank(self) -> i32 {
        let magnitude = i32::from(self.to_bits() & 0x7fff);
        if self.is_sign_negative() { -magnitude } else { magnitude }
    }
}

const ON_STACK: usize = 2048;

/// Room for one vector's floats, on the stack unless they are many.
#[repr(C, align(64))]
pub struct Floats {
    few: MaybeUninit<[f32; ON_STACK]>,
    many: *mut u8,
}

impl Floats {
    #[inline(always)]
    pub fn new() -> Floats {
        // A struct literal would be compiled to zeroing it all.
        let mut floats = MaybeUninit::<Floats>::uninit();
        // SAFETY: the other field may be uninitialized.
        unsafe {
            (&raw mut (*floats.as_mut_ptr()).many).write(null_mut());
            floats.assume_init()
        }
    }

    #[inline(always)]
    fn uninitialized(&mut self, len: usize) -> &mut [MaybeUninit<f32>] {
        let mut start = self.few.as_mut_ptr().cast();
        if len > ON_STACK {
            self.many = allocate(len * size_of::<f32>());
            start = self.many.cast();
        }
        // SAFETY: either place has room for `len` floats until `self` is dropped.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }

    #[inline(always)]
    pub fn zeros(&mut self, len: usize) -> &mut [f32] {
        let floats = self.uninitialized(len);
        floats.fill(MaybeUninit::new(0.0));
        // SAFETY: they were just written.
        unsafe { floats.assume_init_mut() }
    }
}

impl Drop for Floats {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.many.is_null() {
            // SAFETY: it was allocated during the call in progress.
            unsafe { pfree(self.many) };
        }
    }
}
