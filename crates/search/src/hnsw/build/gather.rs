//! Runs tasks that need the records of their nodes' candidates, wherever in the layer those lie.

use super::Layer;
use crate::Result;
use crate::hnsw::node::Link;
use crate::hnsw::sets::Bitmap;
use std::borrow::Cow;

/// Records this close in the file are fetched by one read, of no more than `READ_BYTES`.
const GAP_BYTES: usize = 8 << 10;
const READ_BYTES: usize = 256 << 10;

/// Adjacent nodes and their candidates, whose targets are positions in the layer.
pub struct Task {
    pub first: usize,
    pub links: Vec<Vec<Link>>,
}

pub struct Gathered<'a> {
    stride: usize,
    records: Cow<'a, [u8]>,
    /// Which rows are here, unless all are, and how many come before each word of the bitmap.
    present: Option<(Bitmap, Vec<u32>)>,
}

impl Gathered<'_> {
    #[inline]
    pub fn record(&self, number: u32) -> &[u8] {
        let at = self.present.as_ref().map_or(number, |(bitmap, before)| {
            let word = number as usize / 64;
            before[word] + (bitmap.0[word] & ((1 << (number % 64)) - 1)).count_ones()
        });
        &self.records[at as usize * self.stride..][..self.stride]
    }
}

impl Layer<'_> {
    /// How many nodes make a task, so that one task's records are a small part of the memory.
    pub fn task_rows(&self) -> usize {
        let rows = self.memory / 16 / (2 * self.candidates * self.lists.rows.stride());
        rows.clamp(1, 128).next_multiple_of(self.graph.layout.per_page)
    }

    fn gather(&self, wanted: Bitmap, count: usize) -> Result<Gathered<'_>> {
        let (rows, stride) = (&self.lists.rows, self.lists.rows.stride());
        if rows.is_in_memory() {
            return Ok(Gathered { stride, records: rows.read(0..rows.len())?, present: None });
        }
        let (mut records, mut run) = (Vec::new(), Vec::new());
        records.try_reserve_exact(count * stride)?;
        let mut numbers = wanted.iter().map(|number| number as usize).peekable();
        while let Some(first) = numbers.next() {
            run.clear();
            run.push(first);
            let is_near = |last: usize, next: usize| {
                (next - last) * stride <= GAP_BYTES && (next - first) * stride < READ_BYTES
            };
            while let Some(next) = numbers.next_if(|next| is_near(run[run.len() - 1], *next)) {
                run.push(next);
            }
            let read = rows.read(first..run[run.len() - 1] + 1)?;
            run.iter()
                .for_each(|number| records.extend_from_slice(&read[(number - first) * stride..][..stride]));
        }
        drop(numbers);
        let before = wanted
            .0
            .iter()
            .scan(0, |sum, word| Some(std::mem::replace(sum, *sum + word.count_ones())))
            .collect();
        Ok(Gathered { stride, records: Cow::Owned(records), present: Some((wanted, before)) })
    }

    /// Runs `work` on all the threads, and `finish` on this one, in the order of the tasks.
    pub fn run<R: Send>(
        &self,
        tasks: impl Iterator<Item = Result<Task>>,
        work: impl Fn(Task, &Gathered) -> Result<R> + Sync,
        mut finish: impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        let (rows, mut tasks) = (&self.lists.rows, tasks.peekable());
        while tasks.peek().is_some() {
            let (mut batch, mut wanted, mut count, mut links) = (Vec::new(), Bitmap::default(), 0, 0);
            // A whole batch's nodes may be waiting to be written.
            let mut node_bytes = 0;
            while let Some(task) = tasks.next_if(|_| {
                count * rows.stride() + links * size_of::<Link>() + node_bytes <= self.memory / 5
                    && links < 1 << 20
            }) {
                let task = task?;
                node_bytes += task.links.len() * self.graph.layout.slot_bytes * self.graph.layout.span;
                for (own, candidates) in (task.first as u32..).zip(&task.links) {
                    links += candidates.len() + 4;
                    for number in candidates
                        .iter()
                        .map(|link| link.target)
                        .chain([own])
                        .filter(|_| !rows.is_in_memory())
                    {
                        count += wanted.insert(number)? as usize;
                    }
                }
                batch.push(task);
            }
            let gathered = self.gather(wanted, count)?;
            self.job.in_order(batch, |task| work(task, &gathered), &mut finish)?;
        }
        Ok(())
    }
}
