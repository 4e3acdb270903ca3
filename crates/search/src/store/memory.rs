//! Pages in a vector, for tests: it can crash after any WAL record, and interrupt a reader.

use super::{Block, Page, Store, Writers};
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

/// Runs between two page accesses, as another connection might.
type Interruption = Box<dyn FnOnce()>;

#[derive(Default)]
pub struct MemoryStore {
    pages: RefCell<Vec<Rc<Page>>>,
    /// The pages as they stood after each WAL record, once `record_history` has been called.
    history: RefCell<Option<Vec<Vec<Rc<Page>>>>>,
    interruption: RefCell<Option<(usize, Interruption)>>,
    locks: Cell<usize>,
}

impl MemoryStore {
    pub fn record_history(&self) {
        self.history.replace(Some(Vec::new()));
    }

    /// What a crash would have left after each WAL record since `record_history`.
    pub fn crashes(&self) -> Vec<MemoryStore> {
        let history = self.history.take().unwrap_or_default();
        history.into_iter().map(|pages| MemoryStore { pages: pages.into(), ..Default::default() }).collect()
    }

    /// The same pages, to be changed apart from these.
    pub fn fork(&self) -> MemoryStore {
        MemoryStore { pages: self.pages.clone(), ..Default::default() }
    }

    /// Runs `other` once, after `pins` more page reads, at a moment when the writers' lock is free.
    pub fn interrupt_after(&self, pins: usize, other: impl FnOnce() + 'static) {
        self.interruption.replace(Some((pins, Box::new(other))));
    }

    fn log(&self, written: impl IntoIterator<Item = (Block, Page)>) {
        let mut pages = self.pages.borrow_mut();
        for (block, mut page) in written {
            // As generic WAL does.
            let used = page.bytes().len();
            page.body[used..].fill(0);
            let len = pages.len().max(block as usize + 1);
            pages.resize(len, BLANK.with(Rc::clone));
            pages[block as usize] = Rc::new(page);
        }
        if let Some(history) = self.history.borrow_mut().as_mut() {
            history.push(pages.clone());
        }
    }

    /// A page past the end reads as one that nothing owns.
    fn page(&self, block: Block) -> Rc<Page> {
        self.pages.borrow().get(block as usize).cloned().unwrap_or_else(|| BLANK.with(Rc::clone))
    }
}

thread_local!(static BLANK: Rc<Page> = Rc::new(Page::new(0, &[])));

impl Store for MemoryStore {
    fn page_count(&self) -> Block {
        self.pages.borrow().len() as Block
    }

    fn grow_to(&self, pages: Block) {
        let len = self.page_count().max(pages);
        self.pages.borrow_mut().resize(len as usize, BLANK.with(Rc::clone));
    }

    fn pin_page(&self, block: Block) -> u32 {
        match self.interruption.take() {
            Some((0, other)) if self.locks.get() == 0 => other(),
            waiting => {
                drop(self.interruption.replace(waiting.map(|(pins, other)| (pins.saturating_sub(1), other))))
            }
        }
        block
    }

    fn unpin_page(&self, _: u32) {}

    fn prefetch_page(&self, block: u32, body: Range<usize>) {
        self.pages
            .borrow()
            .get(block as usize)
            .inspect(|page| vector_ann_kernels::prefetch(&page.body[body]));
    }

    /// Every other page, so that tests take both ways.
    fn glance(&self, block: Block, start: usize, copy: &mut [[u8; 16]]) -> bool {
        let copy = copy.as_flattened_mut();
        block
            .is_multiple_of(2)
            .then(|| copy.copy_from_slice(&self.page(block).body[start..][..copy.len()]))
            .is_some()
    }

    fn read_page(&self, block: u32, read: &mut dyn FnMut(&Page)) {
        read(&self.page(block));
    }

    fn update_pages(&self, blocks: &[Block], change: &mut dyn FnMut(&mut [&mut Page]) -> bool) {
        assert!(blocks.len() <= 4, "a WAL record takes four pages");
        let mut copies: Vec<Page> = blocks.iter().map(|block| Page::clone(&self.page(*block))).collect();
        if change(&mut copies.iter_mut().collect::<Vec<_>>()) {
            self.log(blocks.iter().copied().zip(copies));
        }
    }

    fn put(&self, block: Block, page: &Page) {
        self.log([(block, page.clone())]);
    }

    fn lock_writers(&self, _: Writers) {
        self.locks.set(self.locks.get() + 1);
    }

    fn unlock_writers(&self, _: Writers) {
        self.locks.set(self.locks.get() - 1);
    }
}
