//! Each row's nearest others so far, by their codes. Threads fill them side by side.

use super::NOBODY;
use crate::Result;
use crate::error::filled;
use crate::job::Job;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The rows that share a lock.
const SHELF: usize = 64;
const EMPTY: Link = Link { score: f32::INFINITY, other: NOBODY };

#[derive(Clone, Copy)]
struct Link {
    score: f32,
    other: u32,
}

pub struct Neighbours {
    pub depth: usize,
    /// `depth` links for each row, the nearest first.
    shelves: Vec<Mutex<Vec<Link>>>,
    /// Each row's last score, which can be read without its lock.
    limits: Vec<AtomicU32>,
}

impl Neighbours {
    pub fn bytes_per_row(depth: usize) -> usize {
        5 + depth * size_of::<Link>()
    }

    pub fn new(rows: usize, depth: usize) -> Result<Neighbours> {
        let shelves = (0..rows.div_ceil(SHELF)).map(|_| filled(EMPTY, SHELF * depth).map(Mutex::new));
        let mut limits = Vec::new();
        limits.try_reserve_exact(rows)?;
        limits.resize_with(rows, || EMPTY.score.to_bits().into());
        Ok(Neighbours { depth, shelves: shelves.collect::<Result<_>>()?, limits })
    }

    fn shelf(&self, row: u32) -> (MutexGuard<'_, Vec<Link>>, usize) {
        let shelf = crate::job::lock(&self.shelves[row as usize / SHELF]);
        (shelf, row as usize % SHELF * self.depth)
    }

    /// Only a row that scores less than this can still enter.
    #[inline]
    pub fn limit(&self, row: u32) -> f32 {
        f32::from_bits(self.limits[row as usize].load(Ordering::Relaxed))
    }

    /// Takes other rows and their scores, which may have been offered before. Returns the new limit.
    #[inline]
    pub fn offer(&self, row: u32, others: impl IntoIterator<Item = (u32, f32)>) -> f32 {
        let (mut shelf, start) = self.shelf(row);
        let links = &mut shelf[start..start + self.depth];
        for (other, score) in others {
            let mut place = links.len() - 1;
            if score >= links[place].score
                || other == row
                || links.iter().fold(false, |known, link| known | (link.other == other))
            {
                continue;
            }
            while place > 0 && links[place - 1].score > score {
                links[place] = links[place - 1];
                place -= 1;
            }
            links[place] = Link { score, other };
        }
        let limit = links[links.len() - 1].score;
        self.limits[row as usize].store(limit.to_bits(), Ordering::Relaxed);
        limit
    }

    /// Whether the row has `other` as a neighbour, or else only rows that score no more than `score`.
    pub fn holds(&self, row: u32, other: u32, score: f32) -> bool {
        let (shelf, start) = self.shelf(row);
        score >= self.limit(row) || shelf[start..start + self.depth].iter().any(|link| link.other == other)
    }

    /// Appends the row's neighbours to `others`, the nearest first.
    pub fn list(&self, row: u32, others: &mut Vec<u32>) {
        let (shelf, start) = self.shelf(row);
        let links = shelf[start..start + self.depth].iter();
        others.extend(links.map(|link| link.other).take_while(|other| *other != NOBODY));
    }

    /// The first `depth` neighbours of each of `count` rows, all called by their `numbers`.
    pub fn into_candidates(self, depth: usize, numbers: &[u32], count: usize, job: &Job) -> Result<Vec<u32>> {
        let mut candidates = filled(NOBODY, count * depth)?;
        for (shelf, own) in self.shelves.into_iter().zip(numbers.chunks(SHELF)) {
            job.host.poll();
            let shelf = shelf.into_inner().unwrap_or_else(PoisonError::into_inner);
            for (links, number) in shelf.chunks(self.depth).zip(own) {
                for (candidate, link) in candidates[*number as usize * depth..][..depth].iter_mut().zip(links)
                {
                    *candidate = numbers[link.other as usize];
                }
            }
        }
        Ok(candidates)
    }
}
