//! Threads, memory and progress for a long job.

use super::reserve::Reserve;
use super::temp_file::File;
use crate::settings::JOIN_MEMORY;
use pgrx::pg_sys;
use rayon::{ThreadBuilder, ThreadPoolBuilder};
use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use vector_ann_search::job::{Host, Job, Phase, TempFile};

/// Starting and ending a thread takes a fifth of this.
const WORTH_THREADS: Duration = Duration::from_micros(500);

unsafe extern "C" {
    static autovacuum_work_mem: i32;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Build,
    Vacuum,
    Join,
}

/// Runs `run` with what the settings allow for `work`. Its threads have ended by the time it returns.
pub fn with_job<T>(work: Work, run: impl FnOnce(&Job) -> T) -> T {
    // SAFETY: plain reads of settings, on the backend's thread.
    let (helpers, kilobytes) = unsafe {
        let (helpers, kilobytes) = match work {
            Work::Join => (pg_sys::max_parallel_workers_per_gather, JOIN_MEMORY.get()),
            _ if pg_sys::MyBackendType != pg_sys::BackendType::B_AUTOVAC_WORKER => {
                (pg_sys::max_parallel_maintenance_workers, pg_sys::maintenance_work_mem)
            }
            _ => {
                (0, if autovacuum_work_mem < 0 { pg_sys::maintenance_work_mem } else { autovacuum_work_mem })
            }
        };
        (helpers.min(pg_sys::max_parallel_workers) as usize, kilobytes as usize)
    };
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    let helpers = helpers.min(*CORES - 1);
    let _reserve = Reserve::new(helpers);
    let host =
        Backend { work, began: Instant::now(), waiting: RefCell::default(), running: RefCell::default() };
    let hold_back = |thread| {
        host.waiting.borrow_mut().push(thread);
        Ok(())
    };
    // It is dropped before the host, which ends the threads that the host then waits for.
    let pool = (helpers > 0)
        .then(|| ThreadPoolBuilder::new().num_threads(helpers).spawn_handler(hold_back).build().ok());
    run(&Job { host: &host, helpers: pool.as_ref().and_then(Option::as_ref), memory: kilobytes << 10 })
}

/// Threads inherit the mask, so that PostgreSQL's signal handlers run on the backend's thread alone.
struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    fn new() -> BlockedSignals {
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each call fills the set that it is given.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            BlockedSignals(before.assume_init())
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: it restores the mask that `new` saved.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, null_mut()) };
    }
}

struct Backend {
    work: Work,
    began: Instant,
    waiting: RefCell<Vec<ThreadBuilder>>,
    running: RefCell<Vec<JoinHandle<()>>>,
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.running.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl Host for Backend {
    fn poll(&self) {
        pg_sys::check_for_interrupts!();
        Reserve::poll();
    }

    fn progress(&self, phase: Phase, done: usize, total: usize) {
        use pg_sys::{
            PROGRESS_CREATEIDX_SUBPHASE, PROGRESS_CREATEIDX_TUPLES_DONE, PROGRESS_CREATEIDX_TUPLES_TOTAL,
        };
        let slots =
            [PROGRESS_CREATEIDX_SUBPHASE, PROGRESS_CREATEIDX_TUPLES_DONE, PROGRESS_CREATEIDX_TUPLES_TOTAL];
        let values = [crate::index::phase_number(phase), done as i64, total as i64];
        if self.work == Work::Build {
            // SAFETY: both arrays have three elements.
            unsafe { pg_sys::pgstat_progress_update_multi_param(3, slots.as_ptr().cast(), values.as_ptr()) };
        }
    }

    fn wake_helpers(&self) -> bool {
        if !self.waiting.borrow().is_empty() && self.began.elapsed() > WORTH_THREADS {
            Reserve::release_threads_share();
            let _blocked = BlockedSignals::new();
            // Threads that cannot be started are done without.
            let started = self
                .waiting
                .take()
                .into_iter()
                .map_while(|thread| std::thread::Builder::new().spawn(|| thread.run()).ok());
            self.running.borrow_mut().extend(started);
        }
        !self.running.borrow().is_empty()
    }

    fn temp_file(&self) -> Box<dyn TempFile> {
        Box::new(File::new())
    }
}
