//! Rows with their exact distances, and the nearest few of them.

use crate::{Result, Tid};
use std::cmp::Ordering;
use std::collections::BinaryHeap;

#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub distance: f64,
    pub tid: Tid,
}

/// As SQL sorts distances, NaN last, and then by place in the table.
impl Ord for Found {
    fn cmp(&self, other: &Found) -> Ordering {
        let by_nan = || self.distance.is_nan().cmp(&other.distance.is_nan());
        self.distance.partial_cmp(&other.distance).unwrap_or_else(by_nan).then(self.tid.cmp(&other.tid))
    }
}

impl PartialOrd for Found {
    fn partial_cmp(&self, other: &Found) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Found {
    fn eq(&self, other: &Found) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Found {}

/// The nearest `k` of the rows offered.
#[derive(Clone)]
pub struct Nearest {
    k: usize,
    rows: BinaryHeap<Found>,
}

impl Nearest {
    pub fn new(k: usize) -> Nearest {
        Nearest { k, rows: BinaryHeap::new() }
    }

    /// Returns the row that no longer fits, if any.
    #[inline]
    pub fn offer(&mut self, row: Found) -> Result<Option<Found>> {
        if self.rows.len() < self.k {
            self.rows.try_reserve(1)?;
            self.rows.push(row);
            return Ok(None);
        }
        Ok(Some(match self.rows.peek_mut() {
            Some(mut last) if row < *last => std::mem::replace(&mut last, row),
            _ => row,
        }))
    }

    pub(super) fn room(&self) -> usize {
        self.k - self.rows.len()
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= self.k
    }

    /// No row that is farther can enter.
    #[inline]
    pub fn radius(&self) -> f64 {
        self.rows
            .peek()
            .filter(|_| self.is_full())
            .map_or(f64::INFINITY, |last| last.distance.min(f64::INFINITY))
    }

    pub fn into_sorted(self) -> Vec<Found> {
        self.rows.into_sorted_vec()
    }
}
