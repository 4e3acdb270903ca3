//! Pages that one job makes for itself, in memory or in a temporary file.

use super::{Block, Page, Store, Writers};
use crate::job::TempFile;
use std::cell::{Cell, RefCell};
use std::ops::Range;
use zerocopy::{FromZeros, IntoBytes};

pub struct ScratchStore {
    file: Option<Box<dyn TempFile>>,
    pages: RefCell<Vec<Option<Box<Page>>>>,
    count: Cell<Block>,
}

impl ScratchStore {
    pub fn new(file: Option<Box<dyn TempFile>>) -> ScratchStore {
        ScratchStore { file, pages: RefCell::default(), count: Cell::new(0) }
    }
}

fn offset(block: Block) -> u64 {
    block as u64 * size_of::<Page>() as u64
}

impl Store for ScratchStore {
    fn page_count(&self) -> Block {
        self.count.get()
    }

    fn grow_to(&self, pages: Block) {
        (self.count.get()..pages).for_each(|block| self.put(block, &Page::new_zeroed()));
    }

    fn pin_page(&self, block: Block) -> u32 {
        block
    }

    fn unpin_page(&self, _: u32) {}

    fn prefetch_page(&self, _: u32, _: Range<usize>) {}

    fn read_page(&self, block: u32, read: &mut dyn FnMut(&Page)) {
        let Some(file) = &self.file else {
            return read(self.pages.borrow()[block as usize].as_ref().expect("the page was written"));
        };
        let mut page = Page::new_zeroed();
        file.read_at(offset(block), page.as_mut_bytes());
        read(&page);
    }

    fn update_pages(&self, blocks: &[Block], change: &mut dyn FnMut(&mut [&mut Page]) -> bool) {
        let mut copies = Vec::new();
        blocks.iter().for_each(|block| self.read_page(*block, &mut |page| copies.push(page.clone())));
        if change(&mut copies.iter_mut().collect::<Vec<_>>()) {
            blocks.iter().zip(&copies).for_each(|(block, page)| self.put(*block, page));
        }
    }

    /// New pages come in the order in which they were allocated, so a file has no holes.
    fn put(&self, block: Block, page: &Page) {
        self.count.set(self.count.get().max(block + 1));
        match &self.file {
            Some(file) => file.write_at(offset(block), page.as_bytes()),
            None => {
                let mut pages = self.pages.borrow_mut();
                pages.resize(self.count.get() as usize, None);
                pages[block as usize] = Some(Box::new(page.clone()));
            }
        }
    }

    fn lock_writers(&self, _: Writers) {}

    fn unlock_writers(&self, _: Writers) {}
}
