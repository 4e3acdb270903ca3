//! Damages pages, at random and by design.

use crate::postings::{lists, texts};
use crate::survival::*;
use crate::table::*;
use fastrand::Rng;
use std::panic::{AssertUnwindSafe, catch_unwind};
use vector_ann_search::codec::Metric;
use vector_ann_search::index::*;
use vector_ann_search::store::allocator::{self, Usage};
use vector_ann_search::store::{Page, Store, fixed};
use zerocopy::{FromZeros, IntoBytes};

/// `make soak` sets `SOAK` to the share of the full amount that it wants.
fn rounds() -> u64 {
    let share: f64 = std::env::var("SOAK").map_or(0.0, |share| share.parse().unwrap());
    ((share * 20_000.0) as u64).max(150)
}

fn damage(store: &dyn Store, rng: &mut Rng) {
    let pages = store.page_count();
    let block =
        if rng.bool() { rng.u32(..pages) } else { [0, 1, 2, 2, 2, 4, rng.u32(..pages)][rng.usize(..7)] };
    let mut page = page_of(store, block);
    let (len, kind) = (40 + page.bytes().len(), rng.u8(..10));
    let at = [rng.usize(..len), rng.usize(..len.min(100)), rng.usize(4..20)][rng.usize(..3)];
    let bytes = page.as_mut_bytes();
    match kind {
        0 => bytes.fill(0),
        1 => page = page_of(store, rng.u32(..pages)),
        2 => page.next = [block, rng.u32(..pages), pages + 5][rng.usize(..3)],
        3 => rng.fill(&mut bytes[at..len.max(at)]),
        4 => bytes[at..].fill(0xff),
        5 | 6 => bytes[at] ^= 1 << rng.u8(..8),
        _ => {
            let odd = [0, 1, block, pages, 1 << 31, u32::MAX, f32::INFINITY.to_bits(), rng.u32(..)];
            bytes[at / 4 * 4..][..4].copy_from_slice(&odd[rng.usize(..odd.len())].to_le_bytes());
        }
    }
    store.put(block, &page);
}

#[test]
fn no_damage_panics_hangs_or_hides_a_lost_row() {
    let mut failed = Vec::new();
    for variant in VARIANTS {
        for (metric, rows, dimensions) in [(Metric::Cosine, 2400, 16), (Metric::Ip, 20, 9000)] {
            let (table, query) = (lived_in(variant, metric, rows, dimensions), &cloud(3, 1, dimensions)[0]);
            let whole = search(&table, query, 1 << 20, DEFAULT).unwrap().len();
            for seed in 0..if rows > 1000 { rounds() } else { rounds() / 5 } {
                let damaged = table.on(table.store.fork());
                damage(&*damaged.store, &mut Rng::with_seed(seed));
                if catch_unwind(AssertUnwindSafe(|| survive(&damaged, query, whole))).is_err() {
                    eprintln!("that was {variant:?}, {dimensions} dimensions, seed {seed}");
                    failed.push((format!("{variant:?}"), dimensions, seed));
                }
            }
        }
    }
    assert_eq!(failed, []);
}

#[test]
fn nor_does_damage_to_posting_lists() {
    let mut table = lists(Metric::L2, texts(1, 600, 30, 0.2));
    table.vacuum(|tid| tid.0.is_multiple_of(7));
    table.insert([cloud(2, 18, 1000), texts(3, 30, 30, 0.2)].concat());
    let query = &texts(4, 1, 30, 0.2)[0];
    for seed in 0..rounds() {
        let damaged = table.on(table.store.fork());
        damage(&*damaged.store, &mut Rng::with_seed(seed));
        let survived = catch_unwind(AssertUnwindSafe(|| survive(&damaged, query, table.rows.len())));
        assert!(survived.is_ok(), "seed {seed}");
    }
}

#[test]
fn a_blank_page_never_shortens_an_exact_answer() {
    for variant in VARIANTS {
        let (table, query) = (lived_in(variant, Metric::L2, 2400, 16), &cloud(3, 1, 16)[0]);
        let mut refused = 0;
        for block in 0..table.store.page_count() {
            let damaged = table.on(table.store.fork());
            damaged.store.put(block, &Page::new_zeroed());
            match search(&damaged, query, 1 << 20, None) {
                Ok(found) => assert_eq!(found.len(), table.rows.len(), "{variant:?}, page {block}"),
                Err(_) => refused += !damaged.faults().is_empty() as u32,
            }
        }
        assert!(refused > 20);
    }
}

#[test]
fn a_root_that_ends_in_nonsense_never_shortens_an_answer() {
    let (table, query) = (lived_in(MethodId::Hnsw, Metric::L2, 2400, 16), &cloud(3, 1, 16)[0]);
    for start in (0..240).step_by(4) {
        let (damaged, mut root) = (table.on(table.store.fork()), page_of(&*table.store, fixed::ROOT));
        root.body[start..].fill(0xff);
        damaged.store.put(fixed::ROOT, &root);
        assert!(search(&damaged, query, 10, DEFAULT).map_or(true, |found| found.len() == 10), "from {start}");
    }
}

#[test]
fn the_check_names_each_wrong_row() {
    for variant in VARIANTS {
        let mut table = lived_in(variant, Metric::L2, 2400, 16);
        let [twice, changed] = [1, 1500].map(|at| *table.rows.keys().nth(at).unwrap());
        table.index().insert(twice, Some(&table.form.value(&table.rows[&twice]))).unwrap();
        table.rows.get_mut(&changed).unwrap()[3] += 1.0;
        table.rows.insert(tid(9000), vec![1.0; 16]);
        let expected = [
            Fault::Row(twice, "it is in the index twice"),
            Fault::Row(changed, "its entry does not match its value"),
            Fault::Row(tid(9000), "it is missing from the index"),
        ];
        assert_eq!(table.faults(), expected.into());
    }
}

#[test]
fn the_check_sees_nodes_that_nothing_leads_to() {
    let mut table = Table::new(MethodId::Hnsw, Metric::L2, cloud(1, 50, 16));
    let before = table.store.fork();
    let is_unreached =
        |fault: &Fault| matches!(fault, Fault::Page(_, problem) if problem.contains("reached"));
    table.insert(cloud(3, 100, 16));
    assert!(!table.faults().iter().any(is_unreached));
    // The root and the older nodes forget their edges to the newer.
    (fixed::ROOT..before.page_count()).for_each(|block| table.store.put(block, &page_of(&before, block)));
    assert!(table.faults().iter().any(is_unreached));
}

#[test]
fn the_check_sees_a_page_that_is_used_and_free() {
    for variant in VARIANTS {
        let table = Table::new(variant, Metric::L2, cloud(1, 100, 16));
        allocator::free(&*table.store, std::iter::once(fixed::COUNT..fixed::COUNT + 1)).unwrap();
        assert_eq!(table.faults(), [Fault::Page(fixed::COUNT, "it is both used and free")].into());
    }
}

/// As on a full disk, where each insert fails after it has been handed a page.
#[test]
fn pages_are_not_handed_out_far_past_the_file() {
    let table = Table::new(MethodId::Ivfpq, Metric::L2, Vec::new());
    (0..100).for_each(|_| _ = allocator::allocate(&*table.store, 1).unwrap());
    assert_eq!(Usage::read(&*table.store).unwrap().end, table.store.page_count() + 1);
}
