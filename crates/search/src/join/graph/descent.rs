//! NN-descent: two rows that share a neighbour are likely to be near each other.

use super::NOBODY;
use super::block::Block;
use super::neighbours::Neighbours;
use super::sweep::Run;
use crate::Result;
use crate::error::filled;
use crate::job::Job;
use crate::join::cost::pair_nanos;
use crate::rows::HEAD_BYTES;
use crate::spool::ranges;
use vector_ann_kernels::LANES;

/// A row's *circle* is its `depth` neighbours, and as many of its followers: the rows whose neighbour it is.
pub struct Descent {
    pub depth: usize,
    pub nanos_per_row: f64,
    width: usize,
}

impl Descent {
    pub fn new(depth: usize, width: usize) -> Descent {
        let depth = depth.next_multiple_of(LANES);
        let circle = 2.0 * depth as f64;
        let nanos_per_row = circle * (circle * (2.7 + pair_nanos(width as f64)) + width as f64 / 16.0);
        Descent { depth, nanos_per_row, width }
    }

    /// It needs every row's code at hand.
    pub fn bytes_per_row(&self) -> usize {
        Neighbours::bytes_per_row(self.depth) + 4 * self.depth + HEAD_BYTES + self.width
    }

    /// Whether the two rows are in one circle, as far as that shows without knowing the followers.
    pub fn would_pair(neighbours: &Neighbours, row: u32, other: u32) -> bool {
        let of = |row: u32| {
            let mut others = Vec::new();
            neighbours.list(row, &mut others);
            others
        };
        let (own, others) = (of(row), of(other));
        own.iter().any(|between| others.contains(between) || of(*between).contains(&other))
            || others.iter().any(|between| of(*between).contains(&row))
    }

    /// Compares the rows of each circle with each other. `all` holds every row.
    pub fn run(&self, all: &Run, neighbours: &Neighbours, job: &Job) -> Result<()> {
        let (mut followers, mut others) = (filled(NOBODY, all.rows.len() * self.depth)?, Vec::new());
        for row in all.rows.clone() {
            job.host.poll();
            others.clear();
            neighbours.list(row, &mut others);
            for other in &others {
                let places = &mut followers[*other as usize * self.depth..][..self.depth];
                if let Some(place) = places.iter_mut().find(|place| **place == NOBODY) {
                    *place = row;
                }
            }
        }
        job.for_each(ranges(all.rows.len(), (1e6 / self.nanos_per_row) as usize), |some| {
            let (mut block, mut circle) = (Block::new(self.width), Vec::new());
            for row in some {
                circle.clear();
                neighbours.list(row as u32, &mut circle);
                for follower in
                    followers[row * self.depth..][..self.depth].iter().take_while(|row| **row != NOBODY)
                {
                    if !circle.contains(follower) {
                        circle.push(*follower);
                    }
                }
                circle.iter().for_each(|member| all.row(*member).prefetch());
                block.fill(circle.iter().copied(), |member| all.row(member));
                block.compare_members(|member| all.row(member), neighbours);
            }
            Ok(())
        })
    }
}
