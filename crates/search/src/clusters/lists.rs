//! Sorts rows into small lists of similar ones, for a layer's build and for the join's kNN graph. It can set
//! aside the rows that repeat another's code.

use super::centres::Centres;
use crate::codec::Codec;
use crate::job::Job;
use crate::kmeans::group_range;
use crate::rows::Rows;
use crate::spool::{Grouped, Spool};
use crate::{Result, Tid};
use std::collections::HashMap;
use std::ops::Range;
use vector_ann_kernels::rotation::mix;

/// Fewer rows are all compared with one another.
const FEW_ROWS: usize = 2048;
/// The mean size of a large layer's lists.
const LIST_ROWS: usize = 160;
/// A list this many times the mean size is cut, so that lopsided data does not make the work quadratic.
const IMBALANCE: usize = 8;
/// A copy is its row's pointer and its node's number.
pub const COPY_BYTES: usize = Tid::BYTES + 4;

pub fn parse_copy(copy: &[u8]) -> (u32, Tid) {
    (u32::from_le_bytes(copy[Tid::BYTES..].as_chunks().0[0]), Tid::read(copy))
}

pub struct Lists<'a> {
    pub rows: Spool<'a>,
    pub centres: Rows,
    ends: Vec<u32>,
}

impl<'a> Lists<'a> {
    pub fn range(&self, list: usize) -> Range<usize> {
        group_range(&self.ends, list)
    }

    pub fn list_of(&self, row: usize) -> usize {
        self.ends.partition_point(|end| *end as usize <= row)
    }

    /// Makes lists that grow with the root of the rows. Also returns the copies, if it is to look for them.
    pub fn sort(codec: &Codec, rows: Spool, merges: bool, job: &Job<'a>) -> Result<(Lists<'a>, Spool<'a>)> {
        Lists::sort_into(2 * rows.len().isqrt(), codec, rows, merges, job)
    }

    /// The same, but the lists stop growing, so that a row's work does too.
    pub fn small(codec: &Codec, rows: Spool, merges: bool, job: &Job<'a>) -> Result<(Lists<'a>, Spool<'a>)> {
        // Each run of the sort notes where every list ends in it.
        let runs = rows.len() * rows.stride() / (job.memory / 8).min(64 << 20) + 1;
        let count = (rows.len() / LIST_ROWS).min(job.memory / 32 / runs);
        Lists::sort_into(count.max(2 * rows.len().isqrt()), codec, rows, merges, job)
    }

    fn sort_into(
        count: usize,
        codec: &Codec,
        rows: Spool,
        merges: bool,
        job: &Job<'a>,
    ) -> Result<(Lists<'a>, Spool<'a>)> {
        let (stride, sample_room) = (codec.stride(), (job.memory / 4 / codec.stride()).max(8));
        let count = if rows.len() < FEW_ROWS { 1 } else { count.min(sample_room / 4) };
        let trained = Centres::train(codec, &rows, count, sample_room, job)?;
        let centres = &trained.rows;
        let most_rows = (IMBALANCE * rows.len() / centres.len()).min(job.memory / 16 / stride).max(64);
        // For a while there are two copies of the rows.
        let room = Some(rows.len() * stride).filter(|bytes| *bytes <= job.memory / 4).unwrap_or(0);
        let grouped =
            Grouped::new(rows, centres.len(), job.memory / 8, job, |records| trained.assign(records, job))?;

        let sorted = Spool::new(job.host, stride, room);
        let mut lists = Lists { rows: sorted, centres: Rows::new(codec.width()), ends: Vec::new() };
        let mut copies = Spool::new(job.host, COPY_BYTES, job.memory / 32);
        let (mut open, mut known) = (Rows::new(codec.width()), HashMap::new());
        for list in 0..centres.len() {
            job.host.poll();
            let centre = centres.records(list..list + 1);
            grouped.read(list, |records| {
                for record in records.chunks_exact(stride) {
                    let code = &record[Tid::BYTES..];
                    let twin = *known.entry(hash(code)).or_insert(open.len());
                    if merges && twin < open.len() && open.records(twin..twin + 1)[Tid::BYTES..] == *code {
                        let number = (lists.rows.len() + twin) as u32;
                        copies.extend(&[&record[..Tid::BYTES], &number.to_le_bytes()].concat())?;
                        continue;
                    }
                    open.extend(record)?;
                    if open.len() == most_rows {
                        lists.close(centre, &mut open)?;
                        known.clear();
                    }
                }
                Ok(())
            })?;
            lists.close(centre, &mut open)?;
            known.clear();
        }
        Ok((lists, copies))
    }

    fn close(&mut self, centre: &[u8], open: &mut Rows) -> Result<()> {
        if !open.is_empty() {
            self.rows.extend(open.bytes())?;
            self.centres.extend(centre)?;
            self.ends.push(self.rows.len() as u32);
            open.clear();
        }
        Ok(())
    }
}

pub fn hash(code: &[u8]) -> u64 {
    // From the end, since the code's length is a multiple of eight and its head's is not.
    let words = code.as_rchunks::<8>().1.iter().enumerate();
    words.fold(0, |sum, (at, word)| sum ^ mix(u64::from_le_bytes(*word), at as u64))
}
