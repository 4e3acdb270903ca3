//! What a join is asked for.

use crate::codec::Metric;
use crate::{Error, Result};
use std::time::Instant;

/// What a search through an index still aims for when its time is up.
pub(super) const LEAST_RECALL: f32 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JoinMethod {
    Auto,
    Exact,
    /// Ranks by product codes, and returns their estimates as distances.
    Pq,
    /// Shortlists by product codes, and ranks by exact distances.
    PqVerify,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codes {
    Auto,
    /// Tables of 16 entries, one for each part of a code.
    Long,
    /// Tables of 256 entries, one for each two parts.
    Short,
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub metric: Metric,
    pub k: usize,
    pub max_distance: f64,
    pub recall: f32,
    pub method: JoinMethod,
    /// Each query takes lists until they hold `alpha * k` targets, with probability `confidence`.
    pub alpha: Option<f32>,
    pub confidence: f32,
    /// `pvf * k` candidates are verified for each query.
    pub pvf: Option<f32>,
    pub codes: Codes,
    /// Takes over from `recall`: the best recall that the join can reach by then.
    pub deadline: Option<Instant>,
}

impl Settings {
    pub fn new(metric: Metric, k: usize, recall: f32) -> Settings {
        let (method, codes) = (JoinMethod::Auto, Codes::Auto);
        Settings {
            metric,
            k,
            max_distance: f64::INFINITY,
            recall,
            method,
            alpha: None,
            confidence: 0.8,
            pvf: None,
            codes,
            deadline: None,
        }
    }

    /// Resolves what the controls imply for the method.
    pub(super) fn settled(self) -> Settings {
        let wants_codes = self.alpha.is_some() || self.pvf.is_some() || self.codes != Codes::Auto;
        let method = match self.method {
            _ if self.metric == Metric::L1 || self.recall >= 1.0 => JoinMethod::Exact,
            JoinMethod::Auto if wants_codes => JoinMethod::PqVerify,
            method => method,
        };
        Settings { method, ..self }
    }

    /// Fails once the time is up, if `compared` targets give each query its rows. They are then the nearest of
    /// the targets that came first.
    pub(super) fn go_on_after(&self, compared: usize) -> Result<()> {
        let is_late = compared >= self.k && self.deadline.is_some_and(|deadline| Instant::now() > deadline);
        if is_late { Err(Error::Enough) } else { Ok(()) }
    }

    pub(super) fn is_exact(&self) -> bool {
        self.method == JoinMethod::Exact
    }

    pub(super) fn uses_product_codes(&self) -> bool {
        matches!(self.method, JoinMethod::Pq | JoinMethod::PqVerify)
    }
}
