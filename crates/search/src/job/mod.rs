//! What a long job may use: threads, memory and temporary files.

mod in_order;

use crate::Result;
use rayon::ThreadPool;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Reading,
    Training,
    Assigning,
    Linking,
    Writing,
    Calibrating,
}

pub trait TempFile {
    fn write_at(&self, offset: u64, bytes: &[u8]);
    fn read_at(&self, offset: u64, bytes: &mut [u8]);
}

/// The program that runs the job. Only the job's own thread calls it.
pub trait Host {
    /// Unwinds if the job has been cancelled.
    fn poll(&self) {}
    fn progress(&self, _phase: Phase, _done: usize, _total: usize) {}
    /// Whether the helpers are running. A host may hold them back from a job that has barely begun.
    fn wake_helpers(&self) -> bool {
        true
    }
    fn temp_file(&self) -> Box<dyn TempFile> {
        Box::new(RefCell::new(Vec::new()))
    }
}

/// A host that never cancels, and keeps its files in memory.
impl Host for () {}

impl TempFile for RefCell<Vec<u8>> {
    fn write_at(&self, offset: u64, bytes: &[u8]) {
        let (mut file, range) = (self.borrow_mut(), offset as usize..offset as usize + bytes.len());
        let len = file.len().max(range.end);
        file.resize(len, 0);
        file[range].copy_from_slice(bytes);
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) {
        bytes.copy_from_slice(&self.borrow()[offset as usize..][..bytes.len()]);
    }
}

pub(crate) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub host: &'a dyn Host,
    /// Threads besides the job's own.
    pub helpers: Option<&'a ThreadPool>,
    /// In bytes.
    pub memory: usize,
}

impl Job<'_> {
    /// A job that is too small to need anything.
    pub fn small() -> Job<'static> {
        Job { host: &(), helpers: None, memory: 64 << 20 }
    }

    pub fn threads(&self) -> usize {
        1 + self.helpers.map_or(0, ThreadPool::current_num_threads)
    }

    /// Runs `produce` on this thread, and `work` on each item that it submits, on whichever thread is free.
    ///
    /// At most three items for each helper wait or run at a time; past that, submitting does the work
    /// itself. Cancels are answered between items, so an item should take well under a second.
    pub fn feed<T: Send>(
        &self,
        produce: impl FnOnce(&mut dyn FnMut(T)) -> Result<()>,
        work: impl Fn(T) -> Result<()> + Sync,
    ) -> Result<()> {
        let (failure, handed_out) = (OnceLock::new(), AtomicUsize::new(0));
        let run = |item| {
            if failure.get().is_none()
                && let Err(error) = work(item)
            {
                failure.get_or_init(|| error);
            }
        };
        let waiting = Mutex::new(VecDeque::new());
        let take = || lock(&waiting).pop_front();
        let run_here = |item| {
            self.host.poll();
            run(item)
        };
        match self.helpers {
            None => produce(&mut |item| run_here(item))?,
            Some(pool) => pool.in_place_scope(|scope| {
                produce(&mut |item| {
                    if handed_out.load(Ordering::Relaxed) >= 3 * pool.current_num_threads()
                        || !self.host.wake_helpers()
                    {
                        return run_here(item);
                    }
                    self.host.poll();
                    handed_out.fetch_add(1, Ordering::Relaxed);
                    lock(&waiting).push_back(item);
                    scope.spawn(|_| {
                        take().into_iter().for_each(run);
                        handed_out.fetch_sub(1, Ordering::Relaxed);
                    });
                })
                // Rather than wait for the helpers, this thread takes back what they have not begun.
                .inspect(|()| std::iter::from_fn(take).for_each(run_here))
            })?,
        }
        failure.into_inner().map_or(Ok(()), Err)
    }

    pub fn for_each<T: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        work: impl Fn(T) -> Result<()> + Sync,
    ) -> Result<()> {
        let produce = |submit: &mut dyn FnMut(T)| {
            items.into_iter().for_each(submit);
            Ok(())
        };
        self.feed(produce, work)
    }
}
