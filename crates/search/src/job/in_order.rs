//! Shares out work so that no thread waits while an item has yet to be started.

use super::{Job, lock};
use crate::Result;
use std::collections::VecDeque;
use std::sync::Mutex;

/// Leaves the helpers nothing more to do, once the job's own thread has failed or been cancelled.
struct Abandon<'a, T>(&'a Mutex<VecDeque<T>>);

impl<T> Drop for Abandon<'_, T> {
    fn drop(&mut self) {
        lock(self.0).clear();
    }
}

impl Job<'_> {
    /// Runs `work` on each task on whichever thread is free, and `finish` on the results in order on this one.
    ///
    /// Unlike under [`Job::feed`], the helpers go on through all the tasks while `finish` waits for the disk.
    pub fn in_order<T: Send, R: Send>(
        &self,
        tasks: impl IntoIterator<Item = T>,
        work: impl Fn(T) -> Result<R> + Sync,
        finish: &mut impl FnMut(R) -> Result<()>,
    ) -> Result<()> {
        let mut queue = VecDeque::new();
        for task in tasks.into_iter().enumerate() {
            queue.try_reserve(1)?;
            queue.push_back(task);
        }
        let mut results: Vec<Mutex<Option<Result<R>>>> = Vec::new();
        results.try_reserve_exact(queue.len())?;
        results.resize_with(queue.len(), Mutex::default);
        let queue = Mutex::new(queue);
        let step = || {
            let next = lock(&queue).pop_front();
            next.map(|(at, task)| {
                let done = work(task);
                *lock(&results[at]) = Some(done);
            })
        };
        let mut unfinished = results.iter().peekable();
        let mut catch_up = || -> Result<()> {
            while let Some(done) = unfinished.peek().and_then(|result| lock(result).take()) {
                unfinished.next();
                finish(done?)?;
            }
            Ok(())
        };
        let mut lead = |call_helpers: &mut dyn FnMut()| -> Result<()> {
            let _abandon = Abandon(&queue);
            loop {
                self.host.poll();
                call_helpers();
                let Some(()) = step() else { return Ok(()) };
                catch_up()?;
            }
        };
        match self.helpers {
            None => lead(&mut || ())?,
            Some(pool) => pool.in_place_scope(|scope| {
                let mut idle = 1..self.threads().min(results.len());
                lead(&mut || {
                    if !idle.is_empty() && self.host.wake_helpers() {
                        idle.by_ref().for_each(|_| scope.spawn(|_| while step().is_some() {}));
                    }
                })
            })?,
        }
        catch_up()
    }

    pub fn map<T: Send, R: Send>(
        &self,
        tasks: impl IntoIterator<Item = T>,
        work: impl Fn(T) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let mut results = Vec::new();
        self.in_order(tasks, work, &mut |result| crate::error::push(&mut results, result))?;
        Ok(results)
    }
}
