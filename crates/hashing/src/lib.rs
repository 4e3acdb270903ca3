//! Locality-sensitive hashes: keys that similar inputs are likely to share.
//!
//! Users store and index the keys and signatures, so their every bit is a format. The tests pin it.

pub mod lsh;
pub mod minhash;
pub mod shingles;

#[cfg(test)]
mod testing {
    use vector_ann_kernels::Level;

    /// Runs `check` at each level that this CPU supports.
    pub fn on_every_level(check: impl Fn()) {
        // The level belongs to the process.
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock();
        for level in Level::supported() {
            assert_eq!(Level::hold_to(level), level);
            check();
        }
    }

    /// Allows four standard deviations of the binomial distribution.
    #[track_caller]
    pub fn assert_rate(hits: usize, trials: usize, chance: f64) {
        let (expected, deviation) =
            (trials as f64 * chance, (trials as f64 * chance * (1.0 - chance)).sqrt());
        assert!((hits as f64 - expected).abs() <= 4.0 * deviation + 1.0, "{hits} hits, not {expected:.0}");
    }
}
