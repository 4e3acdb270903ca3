//! Which instructions the kernels use.

use std::sync::atomic::{AtomicU8, Ordering};

/// An instruction set, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Scalar,
    /// NEON with the dot product (ARMv8.2).
    Neon,
    Avx2,
    /// AVX-512 with VNNI (Cascade Lake, Zen 4).
    Avx512,
}

const ALL: [Level; 4] = [Level::Scalar, Level::Neon, Level::Avx2, Level::Avx512];

/// A position in `ALL`, past its end until first asked for.
static CURRENT: AtomicU8 = AtomicU8::new(u8::MAX);

#[cfg(test)]
thread_local!(pub(crate) static FORCED: std::cell::Cell<Option<Level>> = const { std::cell::Cell::new(None) });

impl Level {
    /// The level in use, always one that this CPU supports.
    #[inline]
    pub fn current() -> Level {
        #[cfg(test)]
        if let Some(level) = FORCED.get() {
            return level;
        }
        match ALL.get(CURRENT.load(Ordering::Relaxed) as usize) {
            Some(level) => *level,
            None => Level::hold_to(Level::Avx512),
        }
    }

    /// Makes this process use the best supported level up to `most`, and returns it.
    #[cold]
    pub fn hold_to(most: Level) -> Level {
        let level = Level::supported().filter(|level| *level <= most).max().unwrap_or(Level::Scalar);
        CURRENT.store(level as u8, Ordering::Relaxed);
        level
    }

    pub fn supported() -> impl Iterator<Item = Level> {
        #[cfg(target_arch = "x86_64")]
        macro_rules! has {
            ($($feature:tt),*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
        }
        ALL.into_iter().filter(|level| match level {
            Level::Scalar => true,
            #[cfg(target_arch = "aarch64")]
            Level::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => has!("avx2", "f16c", "popcnt", "bmi1"),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => {
                has!("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "popcnt", "bmi1")
            }
            _ => false,
        })
    }

    pub fn name(self) -> &'static str {
        ["scalar", "neon", "avx2", "avx512"][self as usize]
    }
}

/// Defines a function whose body is compiled once for each [`Level`] and chosen at run time.
///
/// Whatever the body calls must be `#[inline(always)]` to share its instructions. With `fn name<L>`,
/// the body sees that level's implementation of [`Lanes`](crate::lanes::Lanes) as the type `L`.
macro_rules! dispatch {
    ($(#[$meta:meta])* $vis:vis fn $name:ident $(<$lanes:ident>)? ($($arg:ident: $type:ty),* $(,)?) $(-> $out:ty)? $body:block) => {
        $(#[$meta])*
        $vis fn $name($($arg: $type),*) $(-> $out)? {
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,popcnt,bmi1")]
            fn avx512($($arg: $type),*) $(-> $out)? { $(type $lanes = $crate::lanes::x86::Avx512;)? $body }
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,f16c,popcnt,bmi1")]
            fn avx2($($arg: $type),*) $(-> $out)? { $(type $lanes = $crate::lanes::x86::Avx2;)? $body }
            #[cfg(target_arch = "aarch64")]
            #[target_feature(enable = "dotprod")]
            fn neon($($arg: $type),*) $(-> $out)? { $(type $lanes = $crate::lanes::arm::Neon;)? $body }
            #[inline(never)]
            fn scalar($($arg: $type),*) $(-> $out)? { $(type $lanes = $crate::lanes::Scalar;)? $body }

            match $crate::Level::current() {
                #[cfg(target_arch = "x86_64")]
                // SAFETY: the current level is one that the CPU supports.
                $crate::Level::Avx512 => unsafe { avx512($($arg),*) },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: as above.
                $crate::Level::Avx2 => unsafe { avx2($($arg),*) },
                #[cfg(target_arch = "aarch64")]
                // SAFETY: as above.
                $crate::Level::Neon => unsafe { neon($($arg),*) },
                _ => scalar($($arg),*),
            }
        }
    };
}
