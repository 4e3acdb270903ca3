//! What must hold however an index is damaged. The fuzzer uses it too.

use crate::table::*;
use std::collections::BTreeSet;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::*;
use vector_ann_search::job::Job;
use vector_ann_search::store::{Block, Page, Store};
use vector_ann_search::{Error, Result};

/// An index with every kind of page: bags, tails, buckets, free pages and free slots.
pub fn lived_in(variant: impl Into<Variant>, metric: Metric, rows: usize, dimensions: usize) -> Table {
    let mut table = Table::new(variant, metric, cloud(1, rows, dimensions));
    table.insert(vec![vec![0.0; dimensions]; 5]);
    table.insert(vec![vec![1.0; dimensions]; 20]);
    table.vacuum(|tid| tid.0.is_multiple_of(7));
    table.favour(&cloud(4, 3, dimensions), 0.2);
    table.insert(cloud(2, rows / 20, dimensions));
    assert_eq!(table.faults(), BTreeSet::new());
    table
}

pub fn page_of(store: &dyn Store, block: Block) -> Page {
    store.read(block, store.tag_of(block), |page| Ok(page.clone())).unwrap()
}

pub fn search(table: &Table, query: &[f32], k: usize, effort: Option<Effort>) -> Result<Vec<Found>> {
    let index = Index::open(table.store.clone())?;
    let request = Request { k, effort, radius: f64::INFINITY, ties: false };
    let mut ranker = Ranker::new(&index, Some(&table.form.value(query)), request)?;
    Ok(ranker.next_batch(&index, &mut Heap(table, query, |_| true))?.unwrap_or_default())
}

/// Every operation ends, with an answer or an error, and the check notices whatever costs one of `whole` rows.
pub fn survive(table: &Table, query: &[f32], whole: usize) {
    let (open, job) = (|| Index::open(table.store.clone()), Job::small());
    let (is_sound, pages) = (table.faults().is_empty(), table.store.page_count());
    let all = search(table, query, 1 << 20, DEFAULT).map(|found| found.len());
    assert!(!is_sound || all == Ok(whole), "the check passed an index that gives {all:?} of {whole} rows");
    let outcomes = [
        search(table, query, 10, DEFAULT).map(drop),
        search(table, query, 10, Some(Effort::Manual(30))).map(drop),
        search(table, query, 10, None).map(drop),
        open().and_then(|index| index.facts()).map(drop),
        open().and_then(|mut index| {
            (0..3).try_for_each(|at| index.insert(tid(90_000 + at), Some(&table.form.value(query))))
        }),
        open().and_then(|mut index| index.insert(tid(90_003), None)),
        open().and_then(|index| index.delete(&mut |tid| tid.0.is_multiple_of(61), &job)).map(drop),
        open().and_then(|index| index.maintain(table, &job)),
    ];
    for error in outcomes.into_iter().filter_map(Result::err) {
        let says_damaged =
            matches!(error, Error::Damaged(..) | Error::Reused(_) | Error::Foreign | Error::Version(_));
        assert!(says_damaged || !is_sound && matches!(error, Error::Dimensions { .. }), "{error:?}");
    }
    assert!(table.store.page_count() < 2 * pages + (1 << 18), "the file has run away");
}
