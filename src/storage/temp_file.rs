//! A temporary file of PostgreSQL's, which obeys `temp_tablespaces` and `temp_file_limit`.
//!
//! It has no buffer, as a `BufFile` has: spools write large pieces, and read large or scattered ones.

use pgrx::PgSqlErrorCode::{ERRCODE_DISK_FULL, ERRCODE_IO_ERROR};
use pgrx::pg_sys::{self, PG_WAIT_EXTENSION};
use std::io::{Error, ErrorKind};
use vector_ann_search::job::TempFile;

/// One system call moves no more than this.
const MOST_BYTES: usize = 1 << 26;

pub struct File(pg_sys::File);

impl File {
    pub fn new() -> File {
        // SAFETY: a transaction is in progress, and it closes a file that an error leaves open.
        unsafe {
            pg_sys::PrepareTempTablespaces();
            File(pg_sys::OpenTemporaryFile(false))
        }
    }

    /// # Safety
    /// `start` points at `len` bytes, which for a read may be written.
    unsafe fn transfer(&self, is_write: bool, offset: u64, start: *mut u8, len: usize) {
        let mut done = 0;
        while done < len {
            let (at, count) = ((offset + done as u64) as i64, (len - done).min(MOST_BYTES));
            // SAFETY: the file is open, and the caller's promise covers the bytes.
            let moved = unsafe {
                let bytes = start.add(done).cast();
                #[cfg(any(feature = "pg15", feature = "pg16"))]
                let (read, write, bytes, count) = (pg_sys::FileRead, pg_sys::FileWrite, bytes, count as _);
                #[cfg(not(any(feature = "pg15", feature = "pg16")))]
                let (read, write, bytes, count) = (
                    pg_sys::FileReadV,
                    pg_sys::FileWriteV,
                    &pg_sys::iovec { iov_base: bytes, iov_len: count },
                    1,
                );
                if is_write {
                    write(self.0, bytes, count, at, PG_WAIT_EXTENSION)
                } else {
                    read(self.0, bytes, count, at, PG_WAIT_EXTENSION)
                }
            };
            if moved <= 0 {
                let cause = if moved == 0 && !is_write {
                    ErrorKind::UnexpectedEof.into()
                } else {
                    Error::last_os_error()
                };
                let code =
                    if cause.kind() == ErrorKind::StorageFull { ERRCODE_DISK_FULL } else { ERRCODE_IO_ERROR };
                let verb = if is_write { "write to" } else { "read from" };
                crate::error::raise(
                    code,
                    format_args!("could not {verb} a temporary file: {cause}"),
                    None,
                    None,
                );
            }
            done += moved as usize;
        }
    }
}

impl TempFile for File {
    fn write_at(&self, offset: u64, bytes: &[u8]) {
        // SAFETY: a write only reads the bytes.
        unsafe { self.transfer(true, offset, bytes.as_ptr().cast_mut(), bytes.len()) }
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) {
        // SAFETY: the bytes are ours to fill.
        unsafe { self.transfer(false, offset, bytes.as_mut_ptr(), bytes.len()) }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: the file is open, and is not used again.
            unsafe { pg_sys::FileClose(self.0) };
        }
    }
}
