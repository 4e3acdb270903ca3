//! Records of one size, in memory while they fit and in a temporary file after that.

use crate::Result;
use crate::error::filled;
use crate::job::{Host, Job, Phase, TempFile};
use crate::kmeans::{group_range, sort_by_group};
use crate::rows::permute;
use std::borrow::Cow;
use std::ops::Range;

/// How much is gathered for each write to the file.
const WRITE_BYTES: usize = 1 << 18;

pub struct Spool<'a> {
    host: &'a dyn Host,
    stride: usize,
    memory: usize,
    file: Option<Box<dyn TempFile>>,
    written: usize,
    /// The records after those in the file.
    pending: Vec<u8>,
}

impl<'a> Spool<'a> {
    pub fn new(host: &'a dyn Host, stride: usize, memory: usize) -> Spool<'a> {
        Spool { host, stride, memory, file: None, written: 0, pending: Vec::new() }
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn len(&self) -> usize {
        (self.written + self.pending.len()) / self.stride
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Unwinds if the job has been cancelled.
    pub fn poll(&self) {
        self.host.poll();
    }

    pub fn bytes_in_memory(&self) -> usize {
        self.pending.len()
    }

    pub fn is_in_memory(&self) -> bool {
        self.file.is_none()
    }

    pub fn extend(&mut self, records: &[u8]) -> Result<()> {
        let room = if self.is_in_memory() { self.memory } else { WRITE_BYTES };
        if self.pending.len() + records.len() > room {
            self.flush();
        }
        self.pending.try_reserve(records.len())?;
        self.pending.extend_from_slice(records);
        Ok(())
    }

    fn flush(&mut self) {
        let file = self.file.get_or_insert_with(|| self.host.temp_file());
        file.write_at(self.written as u64, &self.pending);
        self.written += self.pending.len();
        self.pending.clear();
        self.pending.shrink_to(WRITE_BYTES);
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let (start, end) = (rows.start * self.stride, rows.end * self.stride);
        let pending = &self.pending[start.saturating_sub(self.written)..end.saturating_sub(self.written)];
        let Some(file) = self.file.as_ref().filter(|_| start < self.written) else {
            return Ok(Cow::Borrowed(pending));
        };
        let mut records = filled(0, end - start)?;
        let (stored, rest) = records.split_at_mut(end - start - pending.len());
        file.read_at(start as u64, stored);
        rest.copy_from_slice(pending);
        Ok(Cow::Owned(records))
    }

    /// Lets `change` rewrite some records where they are.
    pub fn edit<T>(&mut self, rows: Range<usize>, change: impl FnOnce(&mut [u8]) -> Result<T>) -> Result<T> {
        if self.is_in_memory() {
            return change(&mut self.pending[rows.start * self.stride..rows.end * self.stride]);
        }
        self.flush();
        let mut records = self.read(rows.clone())?.into_owned();
        let outcome = change(&mut records)?;
        self.file.iter().for_each(|file| file.write_at((rows.start * self.stride) as u64, &records));
        Ok(outcome)
    }

    /// The records in order, cut into ranges of about `bytes`.
    pub fn ranges(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        ranges(self.len(), bytes / self.stride)
    }
}

/// A spool whose runs are sorted by group, where they lie, so that a group can be gathered from all the runs.
pub struct Grouped<'a> {
    spool: Spool<'a>,
    /// Each run's start, and where in it each group ends.
    runs: Vec<(usize, Vec<u32>)>,
}

impl<'a> Grouped<'a> {
    /// `assign` gives each record of a run one of `count` groups.
    pub fn new(
        mut spool: Spool<'a>,
        count: usize,
        run_bytes: usize,
        job: &Job,
        mut assign: impl FnMut(&[u8]) -> Result<Vec<u32>>,
    ) -> Result<Grouped<'a>> {
        let (stride, mut runs) = (spool.stride, Vec::new());
        // A run is also how long a cancel may have to wait for `permute`.
        for run in spool.ranges(run_bytes.min(64 << 20)) {
            job.host.poll();
            job.host.progress(Phase::Assigning, run.start, spool.len());
            let ends = spool.edit(run.clone(), |records| {
                let (sources, ends) = sort_by_group(&assign(records)?, count)?;
                permute(records, stride, sources);
                Ok(ends)
            })?;
            runs.push((run.start, ends));
        }
        Ok(Grouped { spool, runs })
    }

    /// Shows `visit` a group's records, a few at a time.
    pub fn read(&self, group: usize, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        for (start, ends) in &self.runs {
            let members = group_range(ends, group);
            for piece in ranges(members.len(), 2 * WRITE_BYTES / self.spool.stride) {
                let first = start + members.start;
                visit(&self.spool.read(first + piece.start..first + piece.end)?)?;
            }
        }
        Ok(())
    }
}

/// Cuts `0..len` into ranges of `step`, or of one.
pub fn ranges(len: usize, step: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..len).step_by(step.max(1)).map(move |start| start..len.min(start + step.max(1)))
}
