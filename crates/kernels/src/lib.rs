//! The arithmetic of vector_ann. Each kernel runs at the best [`Level`] that the CPU has.
//!
//! No kernel fuses a multiplication with an addition, and all add in one fixed order, so every level
//! gives the same bits: stored codes and distances do not depend on the machine.

#[macro_use]
mod level;

pub mod bits;
pub mod digits;
pub mod edges;
pub mod elementwise;
pub mod exact;
pub mod fastscan;
pub mod halves;
pub mod int8;
mod lanes;
pub mod least;
pub mod minima;
pub mod panel;
pub mod product;
pub mod rotation;
pub mod select;
pub mod sparse;
#[cfg(test)]
mod testing;

pub use level::Level;

/// Rotated vectors and their codes are padded to a multiple of this.
pub const LANES: usize = 16;

/// Starts loading `bytes` into the cache.
#[inline]
pub fn prefetch(bytes: &[u8]) {
    bytes.chunks(64).for_each(|line| prefetch_address(line.as_ptr()));
}

/// Starts loading `len` bytes, which need not be valid.
#[inline]
pub fn prefetch_span(start: *const u8, len: usize) {
    (0..len + start.addr() % 64).step_by(64).for_each(|offset| prefetch_address(start.wrapping_add(offset)));
}

/// Starts loading one cache line. The address need not be valid.
#[inline(always)]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "a prefetch does not dereference")]
pub fn prefetch_address(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and a prefetch changes no memory.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch changes no memory.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}

/// The positions of the set bits of `mask`, lowest first.
#[inline(always)]
pub fn set_bits(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let at = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        at
    })
}
