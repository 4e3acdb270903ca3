//! A batch of query vectors.

use super::{Codes, Layout, Settings};
use crate::codec::{Codec, Metric, Uncoded};
use crate::job::Job;
use crate::query::Query;
use crate::shortlist::Shortlists;
use crate::{Error, Result};

#[derive(Default)]
pub struct Queries {
    layout: Layout,
    dimensions: usize,
    values: Vec<f32>,
    /// Where each vector ends, unless they are dense.
    ends: Vec<usize>,
}

/// Queries in a codec's space, and which of the batch each one is.
pub(super) struct Coded {
    pub queries: Vec<Query>,
    pub numbers: Vec<u32>,
    pub uncoded: Vec<(u32, Uncoded)>,
}

impl Queries {
    pub fn new(layout: Layout) -> Queries {
        Queries { layout, ..Queries::default() }
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn len(&self) -> usize {
        if self.layout == Layout::Dense {
            self.values.len() / self.dimensions.max(1)
        } else {
            self.ends.len()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// The mean length of a vector as it is held.
    pub(super) fn words(&self) -> usize {
        self.values.len() / self.len().max(1)
    }

    /// Whether the batch has used its half of `memory`.
    pub fn is_full(&self, settings: &Settings, memory: usize) -> bool {
        if self.layout != Layout::Dense {
            return 4 * self.values.len() + self.len().saturating_mul(128 + 48 * settings.k) > memory / 2;
        }
        let depth = (settings.k as f32
            * settings.pvf.unwrap_or(if settings.uses_product_codes() { 30.0 } else { 1.0 }))
            as usize;
        let tables = if settings.codes == Codes::Short { 32 } else { 4 } * self.dimensions.min(2048);
        // The vector, its rotation, its code and its tables; a bit for each list; its shortlist and answers.
        let each = 9 * self.dimensions + tables + 1024 + Shortlists::bytes_per_query(depth) + 48 * settings.k;
        (self.len() + 1).saturating_mul(each) > memory / 2
    }

    pub fn check(&self, vector: &[f32]) -> Result<()> {
        let (expected, found) = (self.dimensions, self.layout.dimensions(vector));
        if expected == found { Ok(()) } else { Err(Error::Dimensions { expected, found }) }
    }

    /// The first vector ever pushed sets the number of dimensions.
    pub fn push(&mut self, vector: &[f32]) -> Result<()> {
        if self.dimensions == 0 {
            self.dimensions = self.layout.dimensions(vector);
        }
        self.check(vector)?;
        self.values.try_reserve(vector.len())?;
        self.values.extend_from_slice(vector);
        if self.layout == Layout::Dense {
            Ok(())
        } else {
            crate::error::push(&mut self.ends, self.values.len())
        }
    }

    pub fn clear(&mut self) {
        self.values.clear();
        self.ends.clear();
    }

    #[inline]
    pub fn get(&self, at: u32) -> &[f32] {
        let at = at as usize;
        match self.layout {
            Layout::Dense => &self.values[at * self.dimensions..][..self.dimensions],
            _ => &self.values[at.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[at]],
        }
    }

    pub(super) fn fit_codec(&self, metric: Metric) -> Codec {
        Codec::fit(
            metric,
            self.dimensions,
            &self.values[..self.len().min(Codec::SAMPLE / 4) * self.dimensions],
        )
    }

    pub(super) fn encode(&self, codec: &Codec, chosen: &[u32], job: &Job) -> Result<Coded> {
        codec.check(&self.get(0).into())?;
        let encode =
            |chosen: &[u32]| Ok(chosen.iter().map(|at| Query::new(codec, self.get(*at))).collect::<Vec<_>>());
        let mut coded = Coded { queries: Vec::new(), numbers: Vec::new(), uncoded: Vec::new() };
        coded.queries.try_reserve_exact(chosen.len())?;
        for (number, query) in chosen.iter().zip(job.map(chosen.chunks(128), encode)?.into_iter().flatten()) {
            match query {
                Ok(query) => {
                    coded.queries.push(query);
                    coded.numbers.push(*number);
                }
                Err(reason) => coded.uncoded.push((*number, reason)),
            }
        }
        Ok(coded)
    }
}
