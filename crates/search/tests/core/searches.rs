//! What every index method promises of a search.

use crate::table::*;
use vector_ann_search::Tid;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::Effort;
use vector_ann_search::job::Job;
use vector_ann_search::store::Store;

fn each_variant_and_metric(test: impl Fn(Variant, Metric)) {
    VARIANTS
        .iter()
        .chain([&COMPACT])
        .for_each(|variant| METRICS.iter().for_each(|metric| test(*variant, *metric)));
}

#[test]
fn recall_follows_the_target_at_any_k_and_filter() {
    each_variant_and_metric(|variant, metric| {
        let (table, queries) = (Table::new(variant, metric, cloud(1, 12_000, 40)), cloud(2, 300, 40));
        for (k, one_in, target, count) in [
            (1, 1, 0.95, 300),
            (10, 1, 0.9, 100),
            (10, 1, 0.99, 100),
            (100, 1, 0.95, 40),
            (10, 50, 0.95, 100),
        ] {
            let filter = |tid: Tid| tid.0.is_multiple_of(one_in);
            let recall = table.recall(&queries[..count], k, Some(Effort::Recall(target)), filter);
            assert!(
                recall >= target - 0.03,
                "{variant:?} {metric:?}, k {k}, 1 in {one_in}: {recall} for {target}"
            );
        }
    });
}

#[test]
fn a_search_for_everything_returns_every_row_once() {
    each_variant_and_metric(|variant, metric| {
        let mut table = Table::new(variant, metric, cloud(3, 2500, 20));
        table.insert(cloud(4, 300, 20));
        let query = &cloud(5, 1, 20)[0];
        assert_eq!(
            table.search(query, 9999, Some(Effort::Manual(1)), |_| true),
            table.exact(query, 9999, |_| true)
        );
    });
}

#[test]
fn odd_numbers_give_exact_answers_when_asked_and_good_ones_otherwise() {
    type Change = fn(usize, usize, f32) -> f32;
    let changes: [(&str, Change); 8] = [
        ("plain", |_, _, value| value),
        ("a large offset", |_, _, value| value + 1e3),
        ("denormals", |_, _, value| value * 1e-40),
        ("near the limit", |_, _, value| value * 1e37),
        ("one outlier", |row, _, value| if row == 0 { 3e38 } else { value }),
        ("constant dimensions", |_, at, value| if at < 3 { value } else { 7.0 }),
        ("all equal", |_, _, _| 1.0),
        ("very different lengths", |row, _, value| value * 10f32.powi(row as i32 % 5 - 2)),
    ];
    each_variant_and_metric(|variant, metric| {
        for (name, change) in changes {
            let mut rows = cloud(6, 2530, 24);
            for (row, vector) in rows.iter_mut().enumerate() {
                vector.iter_mut().enumerate().for_each(|(at, value)| *value = change(row, at, *value));
            }
            let queries = rows.split_off(2500);
            let table = Table::new(variant, metric, rows);
            table.assert_whole();
            assert_eq!(table.recall(&queries, 10, None, |_| true), 1.0, "{variant:?} {metric:?}, {name}");
            // With that offset, f32 angles and products are mostly rounding.
            if name != "a large offset" || metric == Metric::L2 {
                let recall = table.recall(&queries, 10, DEFAULT, |_| true);
                assert!(recall >= 0.9, "{variant:?} {metric:?}, {name}: {recall}");
            }
        }
    });
}

#[test]
fn a_build_that_spills_on_threads_holds_every_row() {
    let helpers = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let job = Job { host: &(), helpers: Some(&helpers), memory: 1 << 20 };
    for variant in VARIANTS {
        let table = Table::build(variant.0, Metric::L2, cloud(7, 12_000, 100), variant.1, &job);
        table.assert_whole();
        assert!(table.recall(&cloud(8, 60, 100), 10, DEFAULT, |_| true) >= 0.92);
    }
}

#[test]
fn rows_wider_than_a_page_are_built_inserted_and_deleted() {
    for variant in VARIANTS {
        let mut table = Table::new(variant, Metric::L2, cloud(9, 30, 16_000));
        table.insert(cloud(10, 30, 16_000));
        for _ in 0..2 {
            assert_eq!(table.recall(&cloud(11, 3, 16_000), 5, DEFAULT, |_| true), 1.0);
            table.vacuum(|tid| tid.0.is_multiple_of(3));
            table.assert_whole();
        }
    }
}

#[test]
fn replacing_every_row_again_and_again_keeps_recall_and_stops_growing() {
    for variant in VARIANTS {
        let (mut table, mut sizes) = (Table::new(variant, Metric::Cosine, cloud(12, 4000, 32)), Vec::new());
        let mut rng = fastrand::Rng::with_seed(13);
        for round in 0..16 {
            table.vacuum(|_| rng.usize(..3) == 0);
            let mut fresh = cloud(100 + round, 4000 - table.rows.len(), 32);
            fresh[..100].fill(vec![0.0; 32]);
            table.insert(fresh);
            sizes.push(table.store.page_count());
        }
        table.assert_whole();
        assert!(table.recall(&cloud(14, 100, 32), 10, DEFAULT, |_| true) >= 0.92);
        assert!(sizes[15] <= sizes[7] + sizes[7] / 10, "{variant:?}: {sizes:?}");
    }
}
