//! The part of a residual that learned axes leave out. Only its length is known.
//!
//! Between usual neighbours that part is nearly unrelated, and the estimate takes it so. Between near-duplicates
//! it is the same, and the estimate is too high. So estimates under the usual are trusted less, the lower they are.

use serde::{Deserialize, Serialize};

/// A row's remainder may be this many times the usual before the estimate assumes the best of it.
const UNUSUAL: f32 = 1.5;

/// All are shares of a residual's squared length. With the fixed rotation they are zero.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Remainder {
    /// The mean remainder.
    usual: f32,
    /// How much of a row's remainder a near query has in common with it.
    shared: f32,
    /// The score of a near query.
    usual_score: f32,
}

impl Remainder {
    pub(super) fn usually(share: f32) -> Remainder {
        Remainder { usual: share.max(0.0), shared: 0.0, usual_score: 0.0 }
    }

    /// Takes the mean error of near rows' estimates so far, and their mean score.
    pub(super) fn fit(&mut self, error: f32, usual_score: f32) {
        self.shared = (error / (2.0 * self.usual).max(1e-3)).clamp(0.0, 1.0);
        self.usual_score = usual_score;
    }

    fn most_unshared(&self) -> f32 {
        UNUSUAL * self.usual * (1.0 - self.shared)
    }

    /// For a row of which the axes hold `kept`: the share that its product code is to stand for, and the share
    /// that is taken to be the query's too.
    pub(super) fn shares(&self, kept: f32, is_product: bool) -> (f32, f32) {
        let unshared = ((1.0 - kept) * (1.0 - self.shared)).min(self.most_unshared());
        // An inner product does not show that a row is a near-duplicate, so there the code covers for the rest.
        (if is_product { kept + unshared } else { kept }, 1.0 - kept - unshared)
    }

    /// By how much the estimate of a near-duplicate may be too high, in a list whose centroid has this score.
    #[inline]
    pub fn most_excess(&self, centroid_score: f32) -> f32 {
        2.0 * self.most_unshared() * centroid_score.max(0.0)
    }

    /// The least that a row with this estimate is likely to score. It never changes the order of two estimates.
    #[inline]
    pub fn least(&self, estimate: f32, centroid_score: f32) -> f32 {
        let excess = self.most_excess(centroid_score);
        if excess == 0.0 {
            return estimate;
        }
        let usual = (self.usual_score * centroid_score).max(1.5 * excess);
        estimate.min((estimate - excess) * usual / (usual - excess))
    }
}
