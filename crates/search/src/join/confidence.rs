//! How many indexed rows a query must take so that they likely hold enough targets.
//!
//! If `targets` of `rows` rows are targets, wherever they lie, the number among `taken` rows is
//! hypergeometric. It is approximated here by a normal distribution.

/// The fewest rows that hold `wanted` targets with probability `confidence`.
pub fn rows_to_take(rows: f64, targets: f64, wanted: f64, confidence: f32) -> f64 {
    let share = (targets / rows).min(1.0);
    let is_enough = |taken: f64| {
        let mean = taken * share;
        let variance = mean * (1.0 - share) * (rows - taken) / (rows - 1.0).max(1.0);
        normal_below((mean - (wanted.ceil() - 0.5)) / variance.sqrt()) >= confidence as f64
    };
    let (mut low, mut high) = (0.0, rows);
    while high - low > 1.0 {
        let middle = ((low + high) / 2.0).floor();
        *(if is_enough(middle) { &mut high } else { &mut low }) = middle;
    }
    high
}

/// The standard normal distribution function, to within 0.0002, as a logistic curve.
fn normal_below(z: f64) -> f64 {
    1.0 / (1.0 + (-z * (1.5976 + 0.070566 * z * z)).exp())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn predicts_how_often_a_draw_holds_enough() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (targets, wanted, confidence) in [(500, 20, 0.5), (500, 20, 0.8), (5000, 100, 0.95)] {
            let taken = rows_to_take(10_000.0, targets as f64, wanted as f64, confidence) as usize;
            let mut draw = || {
                (0..taken).fold(0, |found, at| found + (rng.usize(..10_000 - at) < targets - found) as usize)
            };
            let observed = (0..4000).filter(|_| draw() >= wanted).count() as f32 / 4000.0;
            assert!((observed - confidence).abs() < 0.03, "{observed} for {confidence}");
        }
    }

    #[test]
    fn takes_no_more_than_it_must() {
        assert_eq!(rows_to_take(1000.0, 1000.0, 10.0, 0.8), 10.0);
        assert_eq!(rows_to_take(1000.0, 5.0, 10.0, 0.8), 1000.0);
    }
}
