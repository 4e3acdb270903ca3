//! Shares out work so that no thread waits while an item has yet to be started.

use crate::Result;
use crate::job::Job;
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Leaves the helpers nothing more to do, once the job's own thread has failed or been cancelled.
struct Abandon<'a, T>(&'a Mutex<VecDeque<T>>);

impl<T> Drop for Abandon<'_, T> {
    fn drop(&mut self) {
        lock(self.0).clear();
    }
}

/// Unlike under [`Job::feed`], the helpers go on through all the tasks while `finish` waits for the disk.
pub fn in_order<T: Send, R: Send>(
    job: &Job,
    tasks: Vec<T>,
    work: impl Fn(T) -> Result<R> + Sync,
    finish: &mut impl FnMut(R) -> Result<()>,
) -> Result<()> {
    let results: Vec<Mutex<Option<Result<R>>>> = tasks.iter().map(|_| Mutex::new(None)).collect();
    let queue = Mutex::new(tasks.into_iter().zip(&results).collect::<VecDeque<_>>());
    let step = || {
        let next = lock(&queue).pop_front();
        next.map(|(task, result)| {
            let done = work(task);
            *lock(result) = Some(done);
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
    let mut lead = || -> Result<()> {
        let _abandon = Abandon(&queue);
        while step().is_some() {
            job.host.poll();
            catch_up()?;
        }
        Ok(())
    };
    match job.helpers.filter(|_| job.host.wake_helpers()) {
        None => lead()?,
        Some(pool) => pool.in_place_scope(|scope| {
            (1..job.threads()).for_each(|_| scope.spawn(|_| while step().is_some() {}));
            lead()
        })?,
    }
    catch_up()
}

pub fn map<T: Send, R: Send>(
    job: &Job,
    tasks: Vec<T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut results = Vec::new();
    in_order(job, tasks, work, &mut |result| crate::error::push(&mut results, result))?;
    Ok(results)
}
