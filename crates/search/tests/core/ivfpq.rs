//! How ivfpq looks after itself.

use crate::table::*;
use std::rc::Rc;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::{Index, MethodId, Options};
use vector_ann_search::job::Job;

#[test]
fn it_is_exact_until_it_trains_and_trains_again_as_it_grows() {
    let (mut table, queries) = (Table::new(MethodId::Ivfpq, Metric::L2, Vec::new()), cloud(1, 60, 24));
    table.insert(cloud(2, 3000, 24));
    assert_eq!((table.count("lists"), table.recall(&queries, 10, DEFAULT, |_| true)), (1, 1.0));
    for (seed, rows, lists) in [(3, 0, 40), (4, 9000, 160)] {
        table.insert(cloud(seed, rows, 24));
        table.vacuum(|_| false);
        table.assert_whole();
        assert!(table.count("lists") > lists && table.count("unpacked rows") == 0);
        assert!(table.recall(&queries, 10, DEFAULT, |_| true) >= 0.92);
    }
}

#[test]
fn drift_splits_lists_and_deletes_merge_them() {
    let mut table = Table::new(MethodId::Ivfpq, Metric::L2, cloud(5, 8000, 24));
    let shifted = |rows: Vec<Vec<f32>>| -> Vec<Vec<f32>> {
        rows.iter().map(|row| row.iter().map(|value| value + 9.0).collect()).collect()
    };
    let before = table.count("lists");
    table.insert(shifted(cloud(6, 4000, 24)));
    table.vacuum(|_| false);
    assert!(table.count("lists") > before + 40 && table.count("rows when trained") == 8000);
    assert!(table.recall(&shifted(cloud(7, 60, 24)), 10, DEFAULT, |_| true) >= 0.92);
    table.vacuum(|row| row > tid(8000) && !row.0.is_multiple_of(10));
    table.assert_whole();
    assert!(table.count("lists") < before + 15);
}

#[test]
fn every_code_size_searches_well() {
    for bytes in [1, 6, 12, 24, 240] {
        let options = Options { code_bytes: Some(bytes), lists: Some(10), ..Options::default() };
        let table = Table::build(MethodId::Ivfpq, Metric::L2, cloud(8, 3000, 48), options, &Job::small());
        assert_eq!(table.count("lists"), 10);
        assert!(table.recall(&cloud(9, 60, 48), 10, DEFAULT, |_| true) >= 0.92, "{bytes} bytes");
    }
}

#[test]
fn a_search_outlives_the_pages_that_vacuum_reuses_under_it() {
    let moments = [(DEFAULT, 14), (DEFAULT, 60), (None, 20)];
    let variants = [MethodId::Ivfpq.into(), COMPACT_LEARNED];
    for (variant, (effort, pins)) in
        variants.into_iter().flat_map(|each| moments.map(|moment| (each, moment)))
    {
        let mut table = Table::new(variant, Metric::L2, cloud(10, 3000, 16));
        table.rows.retain(|tid, _| tid.0 % 4 > 1);
        let (store, rows) = (table.store.clone(), table.on(table.store.fork()));
        table.store.interrupt_after(pins, move || {
            let index = Index::open(store).unwrap();
            for dead in 0..2 {
                index.delete(&mut |tid| tid.0 % 4 == dead, &Job::small()).unwrap();
                index.maintain(&rows, &Job::small()).unwrap();
            }
        });
        let query = &cloud(11, 1, 16)[0];
        assert_eq!(table.search(query, 3000, effort, |_| true), table.exact(query, 3000, |_| true));
        table.assert_whole();
    }
}

#[test]
fn rows_inserted_at_any_moment_of_a_vacuum_survive_it() {
    for pins in (0..600).step_by(13) {
        let mut table = Table::new(
            if pins % 2 == 0 { MethodId::Ivfpq.into() } else { COMPACT },
            Metric::L2,
            cloud(12, 2100, 16),
        );
        table.insert(cloud(13, 500, 16));
        let (store, late) = (Rc::clone(&table.store), cloud(14, 100, 16));
        table.rows.extend(late.iter().enumerate().map(|(at, row)| (tid(9000 + at), row.clone())));
        table.store.interrupt_after(pins, move || {
            let mut index = Index::open(store).unwrap();
            late.iter()
                .enumerate()
                .for_each(|(at, row)| index.insert(tid(9000 + at), Some(&row[..].into())).unwrap());
        });
        table.index().maintain(&table, &Job::small()).unwrap();
        (0..pins / 30).for_each(|_| drop(table.indexed()));
        table.assert_whole();
    }
}
