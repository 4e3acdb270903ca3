//! Hands out pages and tags. All of its state is one page, so each step is one WAL record.
//!
//! Pages that a crash leaves allocated and unused, and free runs that do not fit in the page, are found
//! again by [`reclaim`].

use super::{BODY_BYTES, Block, Page, Store, Writers, fixed};
use crate::error::filled;
use crate::{Error, Result};
use std::ops::Range;
use zerocopy::{FromBytes, IntoBytes};

const TAG: u32 = fixed::tag(fixed::ALLOCATOR);
/// The words of `Page::extra`: the first page never handed out, the last tag, and how often pages were freed.
const END: usize = 0;
const LAST_TAG: usize = 1;
const FREES: usize = 2;
/// Pages are handed out before the file has them, but outside a build never this many at once.
const MOST_UNWRITTEN: Block = 1 << 17;

/// The start and end of free runs, in order.
fn runs(page: &Page) -> Vec<[Block; 2]> {
    page.bytes().chunks_exact(8).filter_map(|run| FromBytes::read_from_bytes(run).ok()).collect()
}

fn set_runs(page: &mut Page, runs: &[[Block; 2]]) {
    page.used = 0;
    page.append(runs.as_bytes());
}

pub fn create(store: &dyn Store) {
    let mut page = Page::new(TAG, &[]);
    page.extra[END] = fixed::COUNT;
    store.put(fixed::ALLOCATOR, &page);
}

/// Returns the first of `count` adjacent pages, which the caller must `put` before anything else, and a new tag.
pub fn allocate(store: &dyn Store, count: u32) -> Result<(Block, u32)> {
    loop {
        let (pages, mut refusal) = (store.page_count(), Ok(0));
        let allocated = store.update(fixed::ALLOCATOR, TAG, |page| {
            let Usage { mut end, free: mut runs, .. } = Usage::of(page).map_err(|e| refusal = Err(e)).ok()?;
            // The tightest run keeps the long ones for lists.
            let fitting = runs.iter_mut().filter(|[start, end]| end - start >= count);
            let start = match fitting.min_by_key(|[start, end]| end - start) {
                Some([start, _]) => start,
                None if end <= pages => &mut end,
                None => {
                    refusal = Ok(end);
                    return None;
                }
            };
            let first = *start;
            *start = first.checked_add(count).ok_or_else(|| refusal = Err(Error::Full)).ok()?;
            runs.retain(|[start, end]| start < end);
            set_runs(page, &runs);
            (page.extra[END], page.extra[LAST_TAG]) = (end, page.extra[LAST_TAG].wrapping_add(1));
            Some((first, page.extra[LAST_TAG]))
        })?;
        if let Some(allocated) = allocated {
            return Ok(allocated);
        }
        // The file catches up first. Otherwise, on a full disk, every failed insert would use up a page.
        let end = refusal?;
        check_end(store, end)?;
        store.grow_to(end);
    }
}

fn check_end(store: &dyn Store, end: Block) -> Result<()> {
    match end.saturating_sub(store.page_count()) {
        ..=MOST_UNWRITTEN => Ok(()),
        _ => Err(Error::Damaged(fixed::ALLOCATOR, "it counts more pages than the file has")),
    }
}

/// The pages may be handed out again at once, so nothing current may point at them.
pub fn free(store: &dyn Store, freed: impl IntoIterator<Item = Range<Block>>) -> Result<()> {
    let mut all: Vec<_> =
        freed.into_iter().filter(|run| !run.is_empty()).map(|run| [run.start, run.end]).collect();
    if all.is_empty() {
        return Ok(());
    }
    store.update(fixed::ALLOCATOR, TAG, |page| {
        all.extend(runs(page));
        all.sort_unstable();
        all.dedup_by(|[start, end], [_, last_end]| {
            let adjacent = start <= last_end;
            if adjacent {
                *last_end = *end.max(last_end);
            }
            adjacent
        });
        all.sort_by_key(|[start, end]| std::cmp::Reverse(end.saturating_sub(*start)));
        all.truncate(BODY_BYTES / 8);
        all.sort_unstable();
        set_runs(page, &all);
        page.extra[FREES] = page.extra[FREES].wrapping_add(1);
        Some(())
    })?;
    Ok(())
}

pub struct Usage {
    /// The first page that was never handed out.
    pub end: Block,
    pub free: Vec<[Block; 2]>,
    /// Changes whenever pages are freed.
    pub frees: u32,
}

impl Usage {
    pub fn read(store: &dyn Store) -> Result<Usage> {
        let usage = store.read(fixed::ALLOCATOR, TAG, Usage::of)?;
        check_end(store, usage.end).map(|()| usage)
    }

    fn of(page: &Page) -> Result<Usage> {
        let usage = Usage { end: page.extra[END], free: runs(page), frees: page.extra[FREES] };
        match [&[fixed::COUNT], usage.free.as_flattened(), &[usage.end]].into_iter().flatten().is_sorted() {
            true => Ok(usage),
            false => Err(Error::Damaged(fixed::ALLOCATOR, "its free pages are out of order")),
        }
    }

    pub fn is_free(&self, block: Block) -> bool {
        let run = self.free.get(self.free.partition_point(|[_, end]| *end <= block));
        block >= self.end || run.is_some_and(|[start, _]| *start <= block)
    }

    pub fn free_pages(&self) -> u32 {
        self.free.iter().map(|[start, end]| end.saturating_sub(*start)).sum()
    }
}

/// Frees the pages that are neither free nor among those that `mark_used` reports. For VACUUM alone.
pub fn reclaim(
    store: &dyn Store,
    mark_used: impl FnOnce(&mut dyn FnMut(Range<Block>)) -> Result<()>,
) -> Result<()> {
    // With no insert under way, a page in use is reachable, and stays so until VACUUM itself frees it.
    let usage = {
        let _no_inserts = store.writers(Writers::Exclusive);
        Usage::read(store)?
    };
    let mut used = filled(false, usage.end as usize)?;
    let mut mark = |run: Range<Block>| {
        used[run.start.min(usage.end) as usize..].iter_mut().take(run.len()).for_each(|used| *used = true)
    };
    mark(0..fixed::COUNT);
    usage.free.iter().for_each(|[start, end]| mark(*start..*end));
    mark_used(&mut mark)?;
    free(store, (0..usage.end).filter(|block| !used[*block as usize]).map(|block| block..block + 1))
}
