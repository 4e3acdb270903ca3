//! Stops an operation after each of its WAL records, and checks what is left.

use crate::table::*;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::check_pages;
use vector_ann_search::store::allocator::Usage;
use vector_ann_search::store::fixed;

/// Every crash must keep the rows that were there before and after, and the next VACUUM must lose no page.
pub fn crash_throughout(table: &mut Table, operation: impl FnOnce(&mut Table)) {
    let before: Vec<_> = table.rows.keys().copied().collect();
    table.store.record_history();
    operation(table);
    let crashes = table.store.crashes();
    assert!(!crashes.is_empty());
    let query = table.rows.values().next().unwrap();
    let every = crashes.len().div_ceil(25);
    for (at, store) in crashes.into_iter().enumerate() {
        let mut crashed = table.on(store);
        crashed.rows.retain(|tid, _| before.binary_search(tid).is_ok());
        let indexed = crashed.indexed();
        assert!(indexed.is_sorted_by(|a, b| a < b), "a row is there twice after record {at}");
        assert!(
            crashed.rows.keys().all(|tid| indexed.binary_search(tid).is_ok()),
            "a row is lost after record {at}"
        );
        assert_eq!(check_pages(crashed.store.clone()).unwrap(), [].into(), "after record {at}");
        assert_eq!(crashed.search(query, 20, DEFAULT, |_| true).len(), crashed.rows.len().min(20));
        if at % every == 0 {
            crashed.vacuum(|_| false);
            crashed.assert_whole();
            let counted: usize = crashed.index().facts().unwrap().pages.iter().map(|part| part.1).sum();
            let frame =
                crashed.index().codec().map_or(0, |codec| (4 * codec.dimensions() + 20).div_ceil(8128));
            assert_eq!(
                counted + frame + fixed::COUNT as usize,
                Usage::read(&*crashed.store).unwrap().end as usize
            );
        }
    }
}

#[test]
fn inserts_into_an_empty_index() {
    for variant in VARIANTS {
        for dimensions in [700, 9000] {
            let mut rows = cloud(1, 15, dimensions);
            rows[7].fill(0.0);
            crash_throughout(&mut Table::new(variant, Metric::Cosine, Vec::new()), |table| {
                table.insert(rows)
            });
        }
    }
}

#[test]
fn inserts_and_then_a_vacuum() {
    for variant in VARIANTS {
        let mut table = Table::new(variant, Metric::L2, cloud(2, 2200, 16));
        crash_throughout(&mut table, |table| table.insert(cloud(3, 40, 16)));
        crash_throughout(&mut table, |table| table.vacuum(|tid| tid.0.is_multiple_of(4)));
    }
}

#[test]
fn the_vacuum_that_trains_and_one_that_splits() {
    for variant in VARIANTS {
        let mut table = Table::new(variant, Metric::L2, Vec::new());
        table.insert(cloud(4, 2100, 16));
        crash_throughout(&mut table, |table| table.vacuum(|row| row == tid(0)));
        table.insert(
            cloud(5, 600, 16).into_iter().map(|row| row.iter().map(|value| value / 20.0).collect()).collect(),
        );
        crash_throughout(&mut table, |table| table.vacuum(|_| false));
    }
}

#[test]
fn favouring_rows_and_then_others() {
    let mut table = Table::new(COMPACT_LEARNED, Metric::Cosine, cloud(6, 2200, 16));
    table.insert(cloud(7, 30, 16));
    for seed in [8, 9] {
        crash_throughout(&mut table, |table| assert_eq!(table.favour(&cloud(seed, 2, 16), 0.1), 223));
    }
}
