//! Writes over the pages of an index that has been lived in, and then uses it in every way.
//!
//! The input's first byte picks the index. Each 8 after it are a page, a place and the word to put there.

#![no_main]

#[path = "../../crates/search/tests/core/survival.rs"]
mod survival;
#[path = "../../crates/search/tests/core/table.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod table;

use survival::{lived_in, page_of, search, survive};
use table::{DEFAULT, Table, VARIANTS, cloud};
use vector_ann_search::codec::Metric;
use vector_ann_search::store::{Page, Store};
use zerocopy::IntoBytes;

/// Enough rows for lists and a graph, and rows so wide that they span pages.
const SHAPES: [(Metric, usize, usize); 2] = [(Metric::Cosine, 2400, 16), (Metric::Ip, 20, 9000)];

/// A table, a query, and how many rows a search can return.
fn sound_tables() -> Vec<(Table, Vec<f32>, usize)> {
    let sound = |variant, (metric, rows, dimensions)| {
        let (table, query) = (lived_in(variant, metric, rows, dimensions), cloud(3, 1, dimensions).remove(0));
        let whole = search(&table, &query, 1 << 20, DEFAULT).unwrap().len();
        (table, query, whole)
    };
    VARIANTS.iter().flat_map(|variant| SHAPES.map(|shape| sound(*variant, shape))).collect()
}

thread_local!(static TABLES: Vec<(Table, Vec<f32>, usize)> = sound_tables());

libfuzzer_sys::fuzz_target!(init: TABLES.with(|_| ()), |bytes: &[u8]| {
    let Some((which, edits)) = bytes.split_first() else { return };
    TABLES.with(|tables| {
        let (table, query, whole) = &tables[*which as usize % tables.len()];
        let damaged = table.on(table.store.fork());
        for [low, high, near, far, word @ ..] in edits.as_chunks::<8>().0.iter().copied() {
            let block = u16::from_le_bytes([low, high]) as u32 % damaged.store.page_count();
            let mut page = page_of(&*damaged.store, block);
            let used = std::mem::offset_of!(Page, body) + page.bytes().len();
            let at = u16::from_le_bytes([near, far]) as usize % (used - 3);
            page.as_mut_bytes()[at..at + 4].copy_from_slice(&word);
            damaged.store.put(block, &page);
        }
        survive(&damaged, query, *whole);
    });
});
