//! Sparse vectors that share few dimensions, which get posting lists in place of a graph.

use crate::crashes::crash_throughout;
use crate::table::*;
use fastrand::Rng;
use std::rc::Rc;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::*;
use vector_ann_search::job::Job;
use vector_ann_search::store::Store;

const SPARSE_METRICS: [Metric; 4] = [Metric::L2, Metric::Cosine, Metric::Ip, Metric::L1];
const WORDS: usize = 1000;

/// Texts of up to `length` words on 40 topics, with heavier weights for rarer words.
pub fn texts(seed: u64, count: usize, length: usize, negative_share: f32) -> Vec<Vec<f32>> {
    let mut rng = Rng::with_seed(seed);
    let mut text = || {
        let (mut row, topic) = (vec![0.0; WORDS], rng.usize(..40));
        for _ in 0..rng.usize(1..=length) {
            let rank = (WORDS as f32).powf(rng.f32()) as usize - 1;
            let word = if rng.u8(..4) == 0 { rank } else { (rank + 25 * topic) % WORDS };
            let sign = if rng.f32() < negative_share { -1.0 } else { 1.0 };
            row[word] = sign * (2.0 + word as f32).ln() * (0.1 + rng.f32().powi(2));
        }
        row
    };
    (0..count).map(|_| text()).collect()
}

pub fn lists(metric: Metric, rows: Vec<Vec<f32>>) -> Table {
    Table::build_as(Form::Sparse, MethodId::Hnsw, metric, rows, Options::default(), &Job::small())
}

#[test]
fn only_rows_that_share_most_of_their_dimensions_get_a_graph() {
    let method = |rows| lists(Metric::L2, rows).index().method_id();
    for count in [1, 200] {
        assert_eq!(method(texts(1, count, 60, 0.0)), MethodId::Postings);
        assert_eq!(method(cloud(1, count, 20)), MethodId::Hnsw);
    }
}

#[test]
fn every_metric_finds_its_rows_through_inserts_and_vacuums() {
    for metric in SPARSE_METRICS {
        for (length, negative_share) in [(12, 0.0), (100, 0.3)] {
            let rows = |seed, count| texts(seed, count, length, negative_share);
            let mut table = lists(metric, rows(2, 1500));
            table.insert([rows(3, 1500), vec![vec![0.0; WORDS]; 2]].concat());
            let queries = [rows(4, 12), texts(5, 4, 3, 0.5)].concat();
            for one_in in [30, 3] {
                table.assert_whole();
                assert_eq!(table.recall(&queries[..5], 10, None, |_| true), 1.0, "{metric:?}");
                for (k, passing) in [(10, 1), (3, 20)] {
                    let recall = table.recall(&queries, k, DEFAULT, |row| row.0 % passing == 0);
                    assert!(recall >= 0.95, "{metric:?}, {length} words, one in {passing}: {recall}");
                }
                table.vacuum(|row| row.0 % one_in == 1);
            }
            table.assert_whole();
            assert_eq!([table.count("segments"), table.count("dead rows")], [1, 0]);
        }
    }
}

#[test]
fn near_rows_are_found_in_every_segment_when_most_postings_go_unread() {
    // Little memory makes many segments, and then one's floor is carried over to the next.
    let (job, queries) = (Job { memory: 1 << 16, ..Job::small() }, texts(26, 30, 150, 0.0));
    let rows = texts(25, 30_000, 60, 0.0);
    let table = Table::build_as(Form::Sparse, MethodId::Hnsw, Metric::Ip, rows, Options::default(), &job);
    assert!(table.count("segments") > 4);
    assert!(table.recall(&queries, 10, DEFAULT, |_| true) >= 0.95);
}

#[test]
fn a_query_that_meets_few_rows_gets_a_full_answer() {
    let mut rows = texts(6, 5000, 5, 0.0);
    rows.iter_mut().enumerate().for_each(|(at, row)| row[7] = f32::from(at < 3));
    let alone = |value| (0..WORDS).map(|word| if word == 7 { value } else { 0.0 }).collect();
    for metric in SPARSE_METRICS {
        let table = lists(metric, rows.clone());
        for k in [10, 500] {
            assert_eq!(table.recall(&[alone(1.0), alone(-1.0)], k, DEFAULT, |_| true), 1.0, "{metric:?}");
        }
    }
}

#[test]
fn rows_longer_than_a_page_are_kept_whole_in_little_memory() {
    let widened = |rows: Vec<Vec<f32>>, times| -> Vec<Vec<f32>> {
        rows.iter().map(|row| [row.repeat(times), vec![0.0; (16 - times) * WORDS]].concat()).collect()
    };
    let rows = [widened(texts(7, 200, 9, 0.0), 1), widened(cloud(8, 20, WORDS), 16)].concat();
    let job = Job { memory: 1 << 16, ..Job::small() };
    let mut table = Table::build_as(Form::Sparse, MethodId::Hnsw, Metric::Ip, rows, Options::default(), &job);
    assert!(table.count("segments") > 1);
    for seed in 9..14 {
        table.insert(
            [widened(cloud(seed, 1, WORDS), seed as usize), widened(texts(seed, 2, 9, 0.0), 1)].concat(),
        );
        table.assert_whole();
    }
    assert_eq!(table.recall(&widened(cloud(15, 5, WORDS), 16), 3, DEFAULT, |_| true), 1.0);
}

#[test]
fn a_crash_in_inserts_that_merge_or_in_a_vacuum_loses_nothing() {
    let mut table = lists(Metric::L2, Vec::new());
    crash_throughout(&mut table, |table| table.insert(texts(16, 5, 9, 0.0)));
    // A page each, so that four tails soon fill.
    crash_throughout(&mut table, |table| table.insert(cloud(17, 70, WORDS)));
    assert_eq!(table.count("segments"), 1);
    crash_throughout(&mut table, |table| table.vacuum(|row| row.0 % 3 == 0));
}

#[test]
fn a_search_outlives_the_pages_that_are_reused_under_it() {
    let (built, query) = (lists(Metric::Cosine, texts(18, 1500, 40, 0.0)), &texts(19, 1, 40, 0.0)[0]);
    for (pins, k) in (3..120).step_by(9).zip([10, 700].into_iter().cycle()) {
        let mut table = built.on(built.store.fork());
        table.reuse_under_a_search(pins, cloud(20, 40, WORDS));
        assert_eq!(table.search(query, k, DEFAULT, |_| true), table.exact(query, k, |_| true));
    }
}

#[test]
fn inserts_that_merge_at_any_moment_of_a_vacuum_bring_no_dead_row_back() {
    let (mut grown, late) = (lists(Metric::Ip, texts(21, 300, 40, 0.0)), cloud(22, 70, WORDS));
    grown.insert(cloud(23, 60, WORDS));
    for pins in (0..330).step_by(11) {
        let mut table = grown.on(grown.store.fork());
        table.rows.retain(|row, _| row.0 % 3 != 0);
        let (store, rows) = (Rc::clone(&table.store), late.clone());
        table.rows.extend(late.iter().enumerate().map(|(at, row)| (tid(9000 + at), row.clone())));
        table.store.interrupt_after(pins, move || {
            let mut index = Index::open(store).unwrap();
            for (at, row) in rows.iter().enumerate() {
                index.insert(tid(9000 + at), Some(&Form::Sparse.value(row))).unwrap();
            }
        });
        table.index().delete(&mut |row| !table.rows.contains_key(&row), &Job::small()).unwrap();
        table.index().maintain(&table, &Job::small()).unwrap();
        (0..pins).for_each(|_| drop(table.index()));
        table.assert_whole();
    }
}

#[test]
fn the_file_stops_growing_while_rows_are_replaced() {
    let (mut table, mut sizes) = (lists(Metric::Cosine, texts(24, 1500, 60, 0.0)), Vec::new());
    for round in 0..50 {
        let oldest: Vec<_> = table.rows.keys().take(200).copied().collect();
        table.vacuum(|row| oldest.contains(&row));
        table.insert(texts(100 + round, 200, 60, 0.0));
        sizes.push(table.store.page_count());
    }
    table.assert_whole();
    assert!(sizes[49] <= sizes[24] * 11 / 10 && sizes[49] <= 4 * sizes[0], "{sizes:?}");
}
