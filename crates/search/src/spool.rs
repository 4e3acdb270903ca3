//! Records of one size, in memory while they fit and in a temporary file after that.

use crate::Result;
use crate::error::filled;
use crate::job::{Host, TempFile};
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

/// Cuts `0..len` into ranges of `step`, or of one.
pub fn ranges(len: usize, step: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..len).step_by(step.max(1)).map(move |start| start..len.min(start + step.max(1)))
}
