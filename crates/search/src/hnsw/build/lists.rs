//! Sorts rows into small lists of similar ones, for a layer's build and for the join's kNN graph. It can set
//! aside the rows that repeat another's code.

use super::nearest::Batch;
use crate::codec::Codec;
use crate::hnsw::sketch;
use crate::job::Job;
use crate::kmeans::{self, group_range};
use crate::rows::{Rows, permute};
use crate::space::Space;
use crate::spool::{Grouped, Spool};
use crate::{Result, Tid};
use std::collections::HashMap;
use std::ops::Range;
use vector_ann_kernels::rotation::mix;

/// Fewer rows are all compared with one another.
const FEW_ROWS: usize = 2048;
const SAMPLE_PER_LIST: usize = 32;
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

    /// Also returns the copies, if it is to look for them.
    pub fn sort(codec: &Codec, rows: Spool, merges: bool, job: &Job<'a>) -> Result<(Lists<'a>, Spool<'a>)> {
        let (stride, centres) = (codec.stride(), choose_centres(codec, &rows, job)?);
        let most_rows = (IMBALANCE * rows.len() / centres.len()).min(job.memory / 16 / stride).max(64);
        let batch = Batch::new(codec.space(), centres.clone());
        // For a while there are two copies of the rows.
        let room = Some(rows.len() * stride).filter(|bytes| *bytes <= job.memory / 4).unwrap_or(0);
        let grouped = Grouped::new(rows, centres.len(), job.memory / 8, job, |records| {
            batch.assign(records, stride, job)
        })?;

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

fn choose_centres(codec: &Codec, rows: &Spool, job: &Job) -> Result<Rows> {
    let room = (job.memory / 4 / codec.stride()).max(8);
    let count = if rows.len() < FEW_ROWS { 1 } else { (2 * rows.len().isqrt()).min(room / 4) };
    let sample = kmeans::sample_of(rows, room.min(count * SAMPLE_PER_LIST), |_| true, job)?;
    let centres = match codec.space() {
        Space::Rotated if count > 1 => train_on_sketches(codec, &sample, count, job)?,
        _ => Rows::from_records(codec.stride(), sample.records(0..count).to_vec()),
    };
    // Similar lists side by side need the same others, which saves reading when the rows are in a file.
    let leaders = Rows::from_records(codec.stride(), sample.records(0..count.isqrt()).to_vec());
    let regions = Batch::new(codec.space(), leaders).assign(centres.bytes(), centres.stride(), job)?;
    let mut records = centres.into_records();
    permute(&mut records, codec.stride(), kmeans::sort_by_group(&regions, count.isqrt())?.0);
    Ok(Rows::from_records(codec.stride(), records))
}

/// A last round on the whole rows gives the centres their other coordinates.
fn train_on_sketches(codec: &Codec, sample: &Rows, count: usize, job: &Job) -> Result<Rows> {
    let (origin, width) = (codec.origin(), sketch::width(codec.width()));
    if width == codec.width() {
        return kmeans::train(sample, count, origin.as_deref(), job);
    }
    let sketches =
        kmeans::train(&sketch::rows(sample)?, count, origin.as_deref().map(sketch::point).as_deref(), job)?;
    let nearest = Batch::of_sketches(&sketches, width).assign(sample.bytes(), sample.stride(), job)?;
    let ((members, ends), mut centres) = (kmeans::sort_by_group(&nearest, count)?, Rows::new(codec.width()));
    for list in 0..count {
        job.host.poll();
        let members =
            Some(&members[group_range(&ends, list)]).filter(|members| !members.is_empty()).unwrap_or(&[0]);
        centres.push(
            Tid::DEAD,
            &kmeans::centre_of(members.iter().map(|at| sample.get(*at as usize)), origin.as_deref()),
        )?;
    }
    Ok(centres)
}
