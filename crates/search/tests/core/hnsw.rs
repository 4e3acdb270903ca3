//! What the graph promises beyond what every method does.

use crate::table::*;
use std::rc::Rc;
use vector_ann_search::Tid;
use vector_ann_search::codec::Metric;
use vector_ann_search::hnsw::count_unanchored;
use vector_ann_search::index::{Effort, Found, Halt, Index, MethodId, Options, Ranker, Request, Verifier};
use vector_ann_search::job::Job;
use vector_ann_search::store::Store;

fn graph(metric: Metric, rows: Vec<Vec<f32>>) -> Table {
    Table::new(MethodId::Hnsw, metric, rows)
}

/// Built in bulk, and grown from empty.
fn both_ways(metric: Metric, rows: Vec<Vec<f32>>) -> [Table; 2] {
    let mut grown = graph(metric, Vec::new());
    grown.insert(rows.clone());
    [graph(metric, rows), grown]
}

#[track_caller]
fn assert_sound(table: &Table) {
    let index = table.index();
    table.assert_whole();
    assert_eq!(count_unanchored(index.store(), index.codec().unwrap()).unwrap(), 0);
}

/// Groups of 40 rows that are much nearer to each other than to any other.
fn tight_clusters(count: usize) -> Vec<Vec<f32>> {
    let (centres, offsets) = (cloud(1, count / 40, 24), cloud(2, count, 24));
    let row = |(at, offset): (usize, &Vec<f32>)| {
        centres[at / 40].iter().zip(offset).map(|(a, b)| a + b / 30.0).collect()
    };
    offsets.iter().enumerate().map(row).collect()
}

#[test]
fn tight_clusters_stay_reachable_through_any_deletes() {
    for mut table in both_ways(Metric::L2, tight_clusters(6000)) {
        let mut rng = fastrand::Rng::with_seed(3);
        for percent in [0, 3, 50, 3, 40, 95, 100] {
            table.vacuum(|_| rng.usize(..100) < percent);
            assert_sound(&table);
            let queries: Vec<_> = table.rows.values().step_by(41).cloned().collect();
            assert!(queries.is_empty() || table.recall(&queries, 5, DEFAULT, |_| true) >= 0.92, "{percent}%");
        }
        table.insert(cloud(4, 1500, 24));
        assert_sound(&table);
    }
}

#[test]
fn a_product_finds_the_long_rows_of_its_own_cluster() {
    let mut rng = fastrand::Rng::with_seed(8);
    let mut point = |at: usize, length: f32| -> Vec<f32> {
        let centre = |axis: usize| (1.7 * ((at % 40 + 1) * axis) as f32).sin();
        (1..=32).map(|axis| length * (centre(axis) + rng.f32() - 0.5)).collect()
    };
    let rows = (0..8000).map(|at| point(at, 10f32.powf((at % 401) as f32 / 100.0))).collect();
    let queries: Vec<_> = (0..400).map(|at| point(at, 1.0)).collect();
    let mut table = graph(Metric::Ip, rows);
    for deleted_one_in in [u64::MAX, 7] {
        table.vacuum(|row| row.0 % deleted_one_in == 1);
        assert_sound(&table);
        // With the least effort, a walk that is caught in another cluster finds nothing.
        let recall = table.recall(&queries, 10, Some(Effort::Manual(10)), |_| true);
        assert!(recall >= 0.93, "{recall}");
    }
}

#[test]
fn a_row_that_is_nearest_to_all_the_others_cuts_none_off() {
    let axis = |at: usize| (0..1200).map(|each| f32::from(each + 1 == at)).collect();
    both_ways(Metric::L2, (0..1201).map(axis).collect()).iter().for_each(assert_sound);
}

#[test]
fn equal_rows_share_a_node_and_reuse_its_buckets() {
    let distinct = cloud(5, 1500, 16);
    let copies = vec![distinct[0].clone(); 3000];
    for mut table in both_ways(Metric::Cosine, [distinct.clone(), copies.clone()].concat()) {
        assert_eq!(table.count("nodes"), 1500);
        assert_eq!(
            table.search(&copies[0], 3001, DEFAULT, |_| true),
            table.exact(&copies[0], 3001, |_| true)
        );
        let free = table.count("free slots");
        table.vacuum(|row| row >= tid(1500));
        table.insert(copies.clone());
        assert_sound(&table);
        assert_eq!(table.count("free slots"), free);
        table.vacuum(|row| row == tid(0) || row >= tid(1500));
        assert_sound(&table);
        assert!(table.count("free slots") > free + 30);
    }
}

#[test]
fn it_calibrates_itself_as_inserts_grow_it() {
    for metric in METRICS {
        let mut table = graph(metric, Vec::new());
        table.insert(cloud(6, 5000, 40));
        assert!(table.count("nodes when calibrated") > 2500);
        for target in [0.9, 0.99] {
            assert!(
                table.recall(&cloud(7, 100, 40), 10, Some(Effort::Recall(target)), |_| true) >= target - 0.02
            );
        }
    }
}

#[test]
fn five_replacements_of_every_row_keep_the_recall_of_a_fresh_build() {
    let (mut table, queries) = (graph(Metric::L2, cloud(8, 3000, 48)), cloud(9, 300, 48));
    // In steps small enough to be repaired one node at a time.
    for round in 0..75 {
        let oldest: Vec<_> = table.rows.keys().take(200).copied().collect();
        table.vacuum(|row| oldest.contains(&row));
        table.insert(cloud(100 + round, 200, 48));
    }
    assert_sound(&table);
    let fresh = graph(Metric::L2, table.rows.values().cloned().collect());
    let recall = |table: &Table| table.recall(&queries, 10, Some(Effort::Manual(15)), |_| true);
    assert!(recall(&table) >= recall(&fresh) - 0.01, "{} against {}", recall(&table), recall(&fresh));
    assert!(table.store.page_count() <= fresh.store.page_count() * 21 / 20);
}

#[test]
fn the_options_extremes_work_at_any_width() {
    for (m, ef_construction, dimensions, rows) in
        [(2, 4, 3, 3000), (100, 1000, 40, 1200), (100, 4, 16_000, 20)]
    {
        let options = Options { m: Some(m), ef_construction: Some(ef_construction), ..Options::default() };
        let mut table =
            Table::build(MethodId::Hnsw, Metric::L2, cloud(10, rows, dimensions), options, &Job::small());
        table.insert(cloud(11, 20, dimensions));
        table.vacuum(|row| row.0.is_multiple_of(9));
        assert_sound(&table);
        assert!(table.recall(&cloud(12, 30, dimensions), 10, DEFAULT, |_| true) >= 0.92);
    }
}

#[test]
fn every_plain_form_finds_its_rows_and_is_exact_when_asked() {
    let forms = [Metric::L2, Metric::Cosine, Metric::Ip, Metric::L1].map(|metric| (Form::Sparse, metric));
    let others = [(Form::Dense, Metric::L1), (Form::Bits, Metric::Hamming), (Form::Bits, Metric::Jaccard)];
    for (form, metric) in others.into_iter().chain(forms) {
        let rows = |seed, count, floor: f32| -> Vec<Vec<f32>> {
            let shape = |value: &f32| match form {
                Form::Dense => *value,
                Form::Bits => f32::from(*value > 0.0),
                Form::Sparse => {
                    if *value > floor {
                        *value
                    } else {
                        0.0
                    }
                }
            };
            cloud(seed, count, 100).iter().map(|row| row.iter().map(shape).collect()).collect()
        };
        let mut table = Table::build_as(
            form,
            MethodId::Hnsw,
            metric,
            rows(13, 4000, 0.6),
            Options::default(),
            &Job::small(),
        );
        // Sparse rows with more entries than their codes have room for.
        table.insert([rows(14, 500, 0.6), rows(15, 100, -0.6), vec![vec![0.0; 100]; 2]].concat());
        for one_in in [30, 3] {
            table.vacuum(|row| row.0 % one_in == 1);
            assert_sound(&table);
            let queries = [rows(16, 60, 0.6), rows(17, 10, 0.0)].concat();
            assert_eq!(table.recall(&queries, 10, None, |_| true), 1.0, "{form:?} {metric:?}");
            let recall = table.recall(&queries, 10, DEFAULT, |_| true);
            assert!(recall >= 0.92, "{form:?} {metric:?}: {recall}");
        }
    }
}

#[test]
fn a_hamming_search_knows_its_distances_without_the_table() {
    struct Unread;
    impl Verifier for Unread {
        fn verify(&mut self, _: Tid) -> Result<Option<Found>, Halt> {
            Err(Halt)
        }
        fn verify_known(&mut self, tid: Tid, distance: f64) -> Result<Option<Found>, Halt> {
            Ok(Some(Found { distance, tid }))
        }
    }
    let signs = |row: Vec<f32>| row.iter().map(|value| f32::from(*value > 0.0)).collect::<Vec<_>>();
    let mut rows: Vec<_> = cloud(26, 3000, 200).into_iter().map(signs).collect();
    rows.extend(vec![rows[0].clone(); 6]);
    let (options, job) = (Options::default(), Job::small());
    let table = Table::build_as(Form::Bits, MethodId::Hnsw, Metric::Hamming, rows.clone(), options, &job);
    let (index, request) =
        (table.index(), Request { k: 10, effort: DEFAULT, radius: f64::INFINITY, ties: false });
    for query in &rows[..20] {
        let mut ranker = Ranker::new(&index, Some(&Form::Bits.value(query)), request).unwrap();
        let found = ranker.next_batch(&index, &mut Unread).unwrap().ok().unwrap();
        assert_eq!(found, table.search(query, 10, DEFAULT, |_| true));
    }
}

#[test]
fn a_search_outlives_the_slots_that_are_reused_under_it() {
    for pins in (8..60).step_by(7) {
        let mut table = graph(Metric::L2, cloud(18, 2000, 16));
        table.reuse_under_a_search(pins, cloud(19, 500, 16));
        let query = &cloud(20, 1, 16)[0];
        assert_eq!(table.search(query, 1000, DEFAULT, |_| true), table.exact(query, 1000, |_| true));
    }
}

#[test]
fn rows_inserted_at_any_moment_of_a_vacuum_stay_reachable() {
    let rows = cloud(21, 1200, 16);
    for (pins, one_in) in (0..4000).step_by(97).chain((0..200).step_by(11)).zip([2, 20].into_iter().cycle()) {
        let mut table = graph(Metric::L2, [&rows[..], &vec![rows[1].clone(); 20]].concat());
        table.rows.retain(|row, vector| row.0 % one_in != 0 && *vector != rows[1]);
        // Some are equal to rows that are being removed.
        let (store, late) = (Rc::clone(&table.store), [&cloud(22, 60, 16), &rows[..40]].concat());
        table.rows.extend(late.iter().enumerate().map(|(at, row)| (tid(9000 + at), row.clone())));
        table.store.interrupt_after(pins, move || {
            let mut index = Index::open(store).unwrap();
            for (at, row) in late.iter().enumerate() {
                index.insert(tid(9000 + at), Some(&row[..].into())).unwrap();
            }
        });
        table.index().delete(&mut |row| !table.rows.contains_key(&row), &Job::small()).unwrap();
        table.index().maintain(&table, &Job::small()).unwrap();
        (0..pins / 40).for_each(|_| drop(table.indexed()));
        assert_sound(&table);
    }
}

#[test]
fn the_vacuum_after_any_crash_leaves_every_node_reachable() {
    let mut table = graph(Metric::L2, tight_clusters(1200));
    table.store.record_history();
    table.vacuum(|row| row.0 % 5 > 1);
    for store in table.store.crashes().into_iter().step_by(7) {
        let mut crashed = table.on(store);
        crashed.vacuum(|_| false);
        crashed.insert(cloud(23, 20, 24));
        assert_sound(&crashed);
    }
}

/// Rows that are all far apart, but for a few short ones that are nearest to each, and some queries.
fn with_short_rows(count: usize) -> (Vec<Vec<f32>>, Vec<Vec<f32>>) {
    let mut rng = fastrand::Rng::with_seed(5);
    let noisy = |row: Vec<f32>| row.iter().map(|value| value + 9.0 * (rng.f32() - 0.5)).collect();
    let mut rows: Vec<Vec<f32>> = cloud(1, count + 200, 96).into_iter().map(noisy).collect();
    let queries = rows.split_off(count);
    rows.iter_mut().step_by(50).flatten().for_each(|value| *value /= 20.0);
    (rows, queries)
}

#[test]
fn short_rows_that_are_nearest_to_all_neither_swell_the_graph_nor_hide_the_long() {
    let (rows, queries) = with_short_rows(5000);
    for metric in [Metric::L2, Metric::Ip] {
        let table = graph(metric, rows.clone());
        assert_sound(&table);
        assert!(table.count("upper nodes") < rows.len() / 2);
        assert!(table.recall(&queries, 10, DEFAULT, |_| true) >= 0.93);
    }
}

/// The nodes and codes that searches read at the least `ef_search` that reaches a recall of 0.95.
fn work_at_equal_recall(table: &Table, queries: &[Vec<f32>]) -> usize {
    let mut efforts =
        (0..25).map(|step| (10.0 * 1.1f32.powi(step)) as u32).map(|list| Some(Effort::Manual(list)));
    let effort = efforts.find(|effort| table.recall(queries, 10, *effort, |_| true) >= 0.95).unwrap();
    let (index, request) = (table.index(), Request { k: 10, effort, radius: f64::INFINITY, ties: false });
    let work = |query: &Vec<f32>| {
        let mut ranker = Ranker::new(&index, Some(&query[..].into()), request).unwrap();
        assert!(ranker.next_batch(&index, &mut Heap(table, query, |_| true)).unwrap().is_ok());
        ranker.work().iter().map(|work| work.1).sum::<usize>()
    };
    queries.iter().map(work).sum()
}

#[test]
fn a_graph_of_products_is_as_good_after_inserts_and_deletes_as_a_built_one() {
    let (mut rows, queries) = with_short_rows(3000);
    let built = graph(Metric::Ip, rows.clone());
    let most_work = work_at_equal_recall(&built, &queries) * 6 / 5;
    let assert_as_good = |table: &Table| {
        assert_sound(table);
        assert!(table.recall(&queries, 10, DEFAULT, |_| true) >= 0.93);
        assert!(table.count("upper nodes") < table.rows.len() / 16);
        let work = work_at_equal_recall(table, &queries);
        assert!(work <= most_work, "{work} against {most_work}");
    };
    let grow = |rows: &[Vec<f32>]| {
        let mut table = graph(Metric::Ip, Vec::new());
        table.insert(rows.to_vec());
        assert_as_good(&table);
        table
    };
    let mut table = grow(&rows);
    let replace = |table: &mut Table, some: &[Vec<f32>]| {
        let oldest: Vec<_> = table.rows.keys().take(some.len()).copied().collect();
        table.vacuum(|row| oldest.contains(&row));
        table.insert(some.to_vec());
    };
    // In steps small enough to be repaired one node at a time, and then in one that is not.
    rows[..1500].chunks(75).for_each(|some| replace(&mut table, some));
    assert_as_good(&table);
    replace(&mut table, &rows[1500..]);
    assert_as_good(&table);
    rows.sort_by_cached_key(|row| (-Metric::Ip.distance(row, row)).to_bits());
    grow(&rows);
    rows.reverse();
    grow(&rows);
}

#[test]
fn a_few_long_rows_that_are_best_for_all_cut_none_off_and_hide_no_twin() {
    let mut rows = cloud(24, 4000, 24);
    rows.iter_mut().flatten().for_each(|value| *value += 3.0);
    rows[..150].iter_mut().flatten().for_each(|value| *value *= 100.0);
    for mut table in both_ways(Metric::Ip, rows) {
        let nodes = table.count("nodes");
        table
            .insert([cloud(25, 5, 24), vec![vec![0.0; 24]]].concat().into_iter().cycle().take(600).collect());
        assert_sound(&table);
        assert!(table.count("nodes") <= nodes + 12, "{} after {nodes}", table.count("nodes"));
    }
}

#[test]
fn an_update_under_inner_product_adds_no_node() {
    let rows = with_short_rows(2000).0;
    for mut table in both_ways(Metric::Ip, rows.clone()) {
        table.insert(rows.clone());
        assert!(table.count("nodes") <= 2020, "{}", table.count("nodes"));
    }
}
