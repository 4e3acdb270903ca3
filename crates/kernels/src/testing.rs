use crate::Level;
use std::fmt::Debug;

/// Runs `kernel` at each level that this CPU supports, and returns the answer that they all must give.
pub fn on_every_level<T: PartialEq + Debug>(kernel: impl Fn() -> T) -> T {
    let run = |level| {
        crate::level::FORCED.set(Some(level));
        kernel()
    };
    let scalar = run(Level::Scalar);
    for level in Level::supported() {
        assert_eq!(run(level), scalar, "{level:?} differs from the scalar level");
    }
    scalar
}

pub fn floats(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

pub fn codes(seed: u64, len: usize) -> Vec<i8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| if rng.bool() { rng.i8(-127..=127) } else { [-127, 127][rng.usize(..2)] }).collect()
}

#[track_caller]
pub fn assert_close(found: impl Into<f64>, expected: impl Into<f64>) {
    let (found, expected) = (found.into(), expected.into());
    assert!((found - expected).abs() <= 1e-4 * expected.abs().max(1.0), "{found} is not {expected}");
}
