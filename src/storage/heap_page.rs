//! The rows on a table's page.

use super::{item_pointer, tid_of};
use pgrx::pg_sys::{self, HeapTupleData, PageHeaderData};
use vector_ann_search::Tid;

/// More than a page can hold.
pub const MAX_PAGE_ROWS: usize = pg_sys::BLCKSZ as usize / 16;

/// A page in a buffer. Unless it is locked, it may hold anything, but no read leaves the buffer.
#[derive(Clone, Copy)]
pub struct HeapPage(*const u8);

/// Where one version of a row lies.
#[derive(Clone, Copy)]
pub struct Version {
    pub tid: Tid,
    pub start: *const u8,
    pub len: u32,
}

impl HeapPage {
    /// # Safety
    /// `start` is that of a buffer's page.
    #[inline]
    pub unsafe fn new(start: *const impl Sized) -> HeapPage {
        HeapPage(start.cast())
    }

    #[inline]
    fn header(self) -> *const PageHeaderData {
        self.0.cast()
    }

    #[inline]
    pub fn is_all_visible(self) -> bool {
        // SAFETY: the promise made to `new`.
        unsafe { (*self.header()).pd_flags as u32 & pg_sys::PD_ALL_VISIBLE != 0 }
    }

    #[inline]
    pub fn last_place(self) -> u16 {
        // SAFETY: the promise made to `new`.
        let end = unsafe { (&raw const (*self.header()).pd_lower).read_volatile() };
        (end.saturating_sub(size_of::<PageHeaderData>() as u16) / 4).min(MAX_PAGE_ROWS as u16)
    }

    /// `None` where the place holds no row.
    #[inline]
    pub fn version(self, tid: Tid) -> Option<Version> {
        let at = (tid.place() as usize).checked_sub(1).filter(|at| *at < MAX_PAGE_ROWS)?;
        // SAFETY: so few items end inside the page. They are `ItemIdData`, whose bindings read it bit by bit.
        let item = unsafe { self.header().add(1).cast::<u32>().add(at).read_volatile() };
        let (offset, flags, len) = (item & 0x7fff, item >> 15 & 3, item >> 17);
        (flags == pg_sys::LP_NORMAL).then(|| Version {
            tid,
            start: self.0.wrapping_add(offset as usize),
            len,
        })
    }
}

impl Version {
    #[inline]
    pub fn of(row: &HeapTupleData) -> Version {
        Version { tid: tid_of(row.t_self), start: row.t_data.cast(), len: row.t_len }
    }

    /// Leaves the table's identifier as it is.
    #[inline]
    pub fn fill(self, row: &mut HeapTupleData) {
        (row.t_len, row.t_self, row.t_data) =
            (self.len, item_pointer(self.tid), self.start.cast_mut().cast());
    }

    /// Whether an update made it, and left the indexes pointing at an earlier version.
    ///
    /// # Safety
    /// Its page is pinned, and was locked when it was found.
    #[inline]
    pub unsafe fn is_heap_only(self) -> bool {
        // SAFETY: the caller's promise. The flag is set when a version is made, and stays.
        unsafe {
            (*self.start.cast::<pg_sys::HeapTupleHeaderData>()).t_infomask2 as u32 & pg_sys::HEAP_ONLY_TUPLE
                != 0
        }
    }
}
