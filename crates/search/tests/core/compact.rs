//! ivfpq with product codes alone, with finer codes for some rows, and with a learned rotation.

use crate::table::*;
use fastrand::Rng;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::{Effort, Options, RotationChoice};
use vector_ann_search::job::Job;

fn shifted(rows: Vec<Vec<f32>>, by: f32) -> Vec<Vec<f32>> {
    rows.iter().map(|row| row.iter().map(|value| value + by).collect()).collect()
}

#[test]
fn it_grows_drifts_and_shrinks_by_vacuum_alone() {
    for variant in [COMPACT, COMPACT_LEARNED] {
        let (mut table, queries) = (Table::new(variant, Metric::L2, Vec::new()), cloud(1, 100, 40));
        table.insert(cloud(2, 1500, 40));
        table.vacuum(|_| false);
        assert_eq!((table.count("lists"), table.recall(&queries, 10, DEFAULT, |_| true)), (1, 1.0));
        for (seed, rows, lists) in [(3, 1500, 40), (4, 7000, 140)] {
            table.insert(cloud(seed, rows, 40));
            table.vacuum(|_| false);
            table.assert_whole();
            assert!(table.count("lists") > lists);
            assert_eq!((table.count("unpacked rows"), table.count("refined rows")), (0, 0));
            assert!(table.recall(&queries, 10, DEFAULT, |_| true) >= 0.92, "{variant:?}");
        }
        let before = table.count("lists");
        table.insert(shifted(cloud(5, 4000, 40), 9.0));
        table.vacuum(|_| false);
        assert!(table.count("lists") > before + 30 && table.count("rows when trained") == 10_000);
        assert!(table.recall(&shifted(queries.clone(), 9.0), 10, DEFAULT, |_| true) >= 0.92, "{variant:?}");
        table.vacuum(|row| row > tid(900));
        table.assert_whole();
        assert_eq!((table.count("lists"), table.recall(&queries, 10, DEFAULT, |_| true)), (1, 1.0));
    }
}

#[test]
fn clustering_forgets_just_the_rows_that_the_table_has_lost() {
    let mut table = Table::new(COMPACT, Metric::L2, cloud(6, 2500, 16));
    table.rows.retain(|row, _| row.0 % 3 > 0);
    table.insert(cloud(7, 2600, 16));
    table.index().maintain(&table, &Job::small()).unwrap();
    table.assert_whole();
}

#[test]
fn favoured_rows_spare_the_table_and_outlast_every_kind_of_vacuum() {
    for metric in METRICS {
        let options = Options { code_bytes: Some(8), ..COMPACT.1 };
        let mut table = Table::new(Variant(COMPACT.0, options), metric, cloud(8, 6000, 64));
        table.insert(cloud(9, 200, 64));
        let (usual, others) = (cloud(10, 8, 64), cloud(11, 100, 64));
        let before = table.rows_read(&usual);
        assert_eq!((table.favour(&usual, 0.1), table.count("refined rows")), (620, 620));
        table.assert_whole();
        assert!(table.rows_read(&usual) < before * 2 / 3, "{metric:?}");
        assert!(table.recall(&others, 10, DEFAULT, |_| true) >= 0.92);

        // But for ties, the same queries choose the same rows again.
        let (first, count, favoured) = (table.refined(), table.favour(&usual, 0.1), table.refined());
        assert!(count == 620 && first.intersection(&favoured).count() > 600);
        for (seed, rows) in [(12, 1500), (13, 7000)] {
            table.insert(cloud(seed, rows, 64));
            table.vacuum(|row| row.0 % 7 == seed % 7);
            table.assert_whole();
            let alive = favoured.iter().filter(|row| table.rows.contains_key(row));
            assert!(table.refined().iter().filter(|row| **row < tid(6200)).eq(alive));
        }
        assert!(table.count("rows when trained") > 10_000);
        assert_eq!(table.favour(&usual[..1], 1.0), table.rows.len());
        assert_eq!(table.favour(&usual, 0.0), 0);
        table.assert_whole();
    }
}

#[test]
fn a_query_that_came_often_outweighs_one_that_came_once() {
    let (table, queries) = (Table::new(COMPACT, Metric::L2, cloud(14, 5000, 32)), cloud(15, 2, 32));
    table.favour(&[&queries[..1], &vec![queries[1].clone(); 50]].concat(), 0.02);
    let refined = table.refined();
    let held =
        |query| table.exact(query, 30, |_| true).iter().filter(|row| refined.contains(&row.tid)).count();
    assert_eq!((held(&queries[0]), held(&queries[1])), (0, 30));
}

#[test]
fn hundreds_of_copies_hide_no_nearer_row() {
    let (mut rows, query) = (cloud(16, 1900, 16), &cloud(17, 1, 16)[0]);
    let copied = rows[0].clone();
    rows[..600].fill(copied);
    assert_eq!(
        Table::new(COMPACT, Metric::L2, rows).recall(std::slice::from_ref(query), 10, DEFAULT, |_| true),
        1.0
    );
}

#[test]
fn the_rotation_is_learned_where_it_pays_and_not_elsewhere() {
    let build = |rotation, rows| {
        let options = Options { code_bytes: Some(8), rotation, ..COMPACT.1 };
        Table::new(Variant(COMPACT.0, options), Metric::L2, rows)
    };
    let (rows, queries) = (cloud(18, 6000, 128), cloud(19, 100, 128));
    let [fixed, chosen] =
        [RotationChoice::Fixed, RotationChoice::Auto].map(|choice| build(choice, rows.clone()));
    assert!(fixed.count("learned axes") == 0 && chosen.count("learned axes") > 0);
    assert!(chosen.rows_read(&queries) < fixed.rows_read(&queries) * 2 / 3);
    assert!(chosen.recall(&queries, 10, DEFAULT, |_| true) >= 0.93);

    let mut rng = Rng::with_seed(20);
    let noise = (0..6000).map(|_| (0..32).map(|_| rng.f32()).collect()).collect();
    assert_eq!(Table::new(COMPACT, Metric::L2, noise).count("learned axes"), 0);
}

/// The axes were learned from rows that lie otherwise.
#[test]
fn learned_axes_serve_near_duplicates_and_strangers() {
    let mut rng = Rng::with_seed(21);
    let mut near =
        |row: &[f32], by: f32| -> Vec<f32> { row.iter().map(|at| at + by * (rng.f32() - 0.5)).collect() };
    for metric in METRICS {
        let mut table = Table::new(COMPACT_LEARNED, metric, cloud(22, 8000, 96));
        let originals = cloud(23, 20, 96);
        let copies: Vec<_> = (0..800).map(|at| near(&originals[at % 20], 0.4)).collect();
        let strangers: Vec<_> = cloud(24, 900, 96).iter().map(|row| near(row, 4.0)).collect();
        table.insert([&copies[..700], &strangers[..800]].concat());
        table.vacuum(|_| false);
        assert_eq!(table.count("rows when trained"), 8000);
        for (name, queries) in [("copies", &copies[700..]), ("strangers", &strangers[800..])] {
            // Enough lists are read that the misses are the codes'.
            let recall = table.recall(queries, 10, Some(Effort::Manual(30)), |_| true);
            assert!(recall >= 0.95, "{metric:?}, {name}: {recall}");
        }
    }
}
