//! The rows that other indexes say may pass the filter.

use pgrx::pg_sys;
use vector_ann_search::{Result, Tid, TidSet};

pub struct Bitmap {
    pub rows: TidSet,
    /// Pages of which any row may pass, because the bitmap outgrew its memory.
    pub whole_pages: Vec<u32>,
}

impl Bitmap {
    /// # Safety
    /// `source` is a node that makes a bitmap, ready to run.
    pub unsafe fn make(source: *mut pg_sys::PlanState) -> Result<Bitmap> {
        let (mut rows, mut whole_pages) = (Vec::new(), Vec::new());
        let most_rows = super::memory() / TidSet::BYTES_PER_MEMBER;
        let mut add = |page: u32, places: Option<&[u16]>| {
            pg_sys::check_for_interrupts!();
            match places.filter(|_| rows.len() < most_rows) {
                Some(places) => rows
                    .try_reserve(places.len())
                    .map(|()| rows.extend(places.iter().map(|place| Tid::new(page, *place)))),
                None => whole_pages.try_reserve(1).map(|()| whole_pages.push(page)),
            }
        };
        // SAFETY: the caller's promise. The iterator gives pages in order, each with its rows in order.
        unsafe {
            let bitmap = pg_sys::MultiExecProcNode(source).cast::<pg_sys::TIDBitmap>();
            #[cfg(feature = "pg18")]
            {
                let (iterator, mut page) =
                    (pg_sys::tbm_begin_private_iterate(bitmap), pg_sys::TBMIterateResult::default());
                let mut places = [0; pg_sys::BLCKSZ as usize / 16];
                while pg_sys::tbm_private_iterate(iterator, &mut page) {
                    let count = (!page.lossy).then(|| {
                        pg_sys::tbm_extract_page_tuple(&mut page, places.as_mut_ptr(), places.len() as u32)
                    });
                    add(page.blockno, count.map(|count| &places[..count as usize]))?;
                }
                pg_sys::tbm_end_private_iterate(iterator);
            }
            #[cfg(not(feature = "pg18"))]
            {
                let iterator = pg_sys::tbm_begin_iterate(bitmap);
                while let Some(page) = pg_sys::tbm_iterate(iterator).as_ref() {
                    add(
                        page.blockno,
                        usize::try_from(page.ntuples).ok().map(|count| page.offsets.as_slice(count)),
                    )?;
                }
                pg_sys::tbm_end_iterate(iterator);
            }
            pg_sys::tbm_free(bitmap);
        }
        Ok(Bitmap { rows: TidSet::new(rows)?, whole_pages })
    }

    pub fn may_hold(&self, tid: Tid) -> bool {
        self.rows.position(tid).is_some() || self.whole_pages.binary_search(&tid.page()).is_ok()
    }
}
