//! A table with an index on it, and the brute-force answers.

use fastrand::Rng;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use vector_ann_search::codec::Metric;
use vector_ann_search::index::*;
use vector_ann_search::ivfpq::Traffic;
use vector_ann_search::job::Job;
use vector_ann_search::store::memory::MemoryStore;
use vector_ann_search::{Result, Tid, Value};

pub const LEARNED: Variant = Variant(MethodId::Ivfpq, Options { is_compact: false, ..COMPACT_LEARNED.1 });
pub const COMPACT: Variant = Variant(MethodId::Ivfpq, Options { is_compact: true, ..PLAIN });
/// Its codes are so short that the axes leave something out.
pub const COMPACT_LEARNED: Variant =
    Variant(MethodId::Ivfpq, Options { rotation: RotationChoice::Learned, code_bytes: Some(4), ..COMPACT.1 });
/// Between them they have every kind of page.
pub const VARIANTS: [Variant; 3] =
    [Variant(MethodId::Ivfpq, PLAIN), Variant(MethodId::Hnsw, PLAIN), COMPACT_LEARNED];
const PLAIN: Options = Options {
    lists: None,
    code_bytes: None,
    rotation: RotationChoice::Auto,
    is_compact: false,
    m: None,
    ef_construction: None,
};
pub const METRICS: [Metric; 3] = [Metric::L2, Metric::Cosine, Metric::Ip];
pub const DEFAULT: Option<Effort> = Some(Effort::Recall(0.95));

/// A method with its options.
#[derive(Clone, Copy, Debug)]
pub struct Variant(pub MethodId, pub Options);

impl From<MethodId> for Variant {
    fn from(method: MethodId) -> Variant {
        Variant(method, PLAIN)
    }
}

/// Points near a few-dimensional sheet, in loose clusters, as embeddings are.
pub fn cloud(seed: u64, count: usize, dimensions: usize) -> Vec<Vec<f32>> {
    let bell = |rng: &mut Rng| (0..4).map(|_| rng.f32() - 0.5).sum::<f32>();
    let mut fixed = Rng::with_seed(dimensions as u64);
    let axes: Vec<Vec<f32>> = (0..28).map(|_| (0..dimensions).map(|_| bell(&mut fixed)).collect()).collect();
    let mut rng = Rng::with_seed(seed);
    let mut point = || {
        let mut point: Vec<f32> = axes[rng.usize(8..28)].iter().map(|at| at + 0.3 * bell(&mut rng)).collect();
        for axis in &axes[..8] {
            let along = bell(&mut rng);
            point.iter_mut().zip(axis).for_each(|(value, axis)| *value += along * axis);
        }
        point
    };
    (0..count).map(|_| point()).collect()
}

pub fn tid(row: usize) -> Tid {
    Tid::new(row as u32 / 50, row as u16 % 50 + 1)
}

/// What kind of value the index is given for a row's coordinates.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    Dense,
    Bits,
    Sparse,
}

impl Form {
    pub fn value(self, row: &[f32]) -> Value<'_> {
        let byte = |bits: &[f32]| bits.iter().zip((0..8).rev()).map(|(bit, at)| (*bit as u8) << at).sum();
        match self {
            Form::Dense => row.into(),
            Form::Bits => Value::Bits { len: row.len(), bytes: row.chunks(8).map(byte).collect() },
            Form::Sparse => {
                let (indices, values) = (0..).zip(row).filter(|entry| *entry.1 != 0.0).unzip();
                Value::Sparse { dimensions: row.len(), indices, values }
            }
        }
    }
}

pub struct Table {
    pub form: Form,
    pub store: Rc<MemoryStore>,
    pub metric: Metric,
    pub rows: BTreeMap<Tid, Vec<f32>>,
    pub added: usize,
}

/// A table, a query and a filter.
pub struct Heap<'a, F>(pub &'a Table, pub &'a [f32], pub F);

impl<F: Fn(Tid) -> bool> Verifier for Heap<'_, F> {
    fn verify(&mut self, tid: Tid) -> Result<Option<Found>, Halt> {
        let row = self.0.rows.get(&tid).filter(|_| (self.2)(tid));
        Ok(row.map(|row| Found { distance: self.0.metric.distance(row, self.1), tid }))
    }
}

impl Originals for Table {
    fn read(&self, tids: &[Tid], visit: VisitValue) -> Result<()> {
        let mut rows = tids.iter().filter_map(|tid| self.rows.get_key_value(tid));
        rows.try_for_each(|(tid, row)| visit(*tid, Some(&self.form.value(row))))
    }
}

impl Table {
    pub fn new(variant: impl Into<Variant>, metric: Metric, vectors: Vec<Vec<f32>>) -> Table {
        let Variant(method, options) = variant.into();
        Table::build(method, metric, vectors, options, &Job::small())
    }

    pub fn build(
        method: MethodId,
        metric: Metric,
        vectors: Vec<Vec<f32>>,
        options: Options,
        job: &Job,
    ) -> Table {
        Table::build_as(Form::Dense, method, metric, vectors, options, job)
    }

    pub fn build_as(
        form: Form,
        method: MethodId,
        metric: Metric,
        vectors: Vec<Vec<f32>>,
        options: Options,
        job: &Job,
    ) -> Table {
        let store = Rc::new(MemoryStore::default());
        let rows: BTreeMap<_, _> = vectors.into_iter().enumerate().map(|(at, row)| (tid(at), row)).collect();
        let mut builder = Builder::new(store.clone(), method, metric, options, job);
        rows.iter().for_each(|(tid, row)| builder.add(*tid, Some(&form.value(row))).unwrap());
        builder.finish().unwrap();
        Table { form, store, metric, added: rows.len(), rows }
    }

    /// The same rows over other pages.
    pub fn on(&self, store: MemoryStore) -> Table {
        Table { store: Rc::new(store), rows: self.rows.clone(), ..*self }
    }

    pub fn index(&self) -> Index {
        Index::open(self.store.clone()).unwrap()
    }

    pub fn insert(&mut self, vectors: Vec<Vec<f32>>) {
        let mut index = self.index();
        for vector in vectors {
            index.insert(tid(self.added), Some(&self.form.value(&vector))).unwrap();
            self.rows.insert(tid(self.added), vector);
            self.added += 1;
        }
    }

    /// Deletes the rows that `doomed` picks, and runs VACUUM.
    pub fn vacuum(&mut self, mut doomed: impl FnMut(Tid) -> bool) {
        self.rows.retain(|tid, _| !doomed(*tid));
        let tally = self.index().delete(&mut |tid| !self.rows.contains_key(&tid), &Job::small()).unwrap();
        assert_eq!(tally.live, self.rows.len());
        self.index().maintain(self, &Job::small()).unwrap();
    }

    /// Deletes the odd rows. After so many `pins` of the next search, VACUUM removes them from the index, and
    /// `later` rows take their room.
    pub fn reuse_under_a_search(&mut self, pins: usize, later: Vec<Vec<f32>>) {
        self.rows.retain(|row, _| row.0 % 2 == 0);
        let (store, form) = (self.store.clone(), self.form);
        self.store.interrupt_after(pins, move || {
            let mut index = Index::open(store).unwrap();
            index.delete(&mut |row| row.0 % 2 == 1, &Job::small()).unwrap();
            index.maintain(&Table::new(MethodId::Hnsw, Metric::L2, Vec::new()), &Job::small()).unwrap();
            for (at, row) in later.iter().enumerate() {
                index.insert(tid(9000 + at), Some(&form.value(row))).unwrap();
            }
        });
    }

    pub fn favour(&self, queries: &[Vec<f32>], share: f64) -> usize {
        let (index, job) = (self.index(), Job::small());
        let mut traffic = Traffic::new(index.codec(), &job);
        queries.iter().for_each(|query| traffic.add(query).unwrap());
        index.favour(&traffic, share, self, &job).unwrap()
    }

    /// The rows that have int8 codes.
    pub fn refined(&self) -> BTreeSet<Tid> {
        let mut tids = BTreeSet::new();
        let mut note = |row: vector_ann_search::rows::Row| {
            tids.extend((!row.code.is_empty()).then_some(row.tid));
            Ok(())
        };
        self.index().for_each_row(&mut note).unwrap();
        tids
    }

    /// How many of the table's rows the searches for ten read.
    pub fn rows_read(&self, queries: &[Vec<f32>]) -> usize {
        let read = Cell::new(0);
        let count = |_| {
            read.update(|read| read + 1);
            true
        };
        queries.iter().for_each(|query| drop(self.search(query, 10, DEFAULT, count)));
        read.get()
    }

    /// Every pointer in the index, in order, as often as it is there.
    pub fn indexed(&self) -> Vec<Tid> {
        let index = self.index();
        let mut tids: Vec<Tid> = Bag::ALL.iter().flat_map(|bag| index.bag(*bag).unwrap()).collect();
        index
            .for_each_row(&mut |row| {
                tids.push(row.tid);
                Ok(())
            })
            .unwrap();
        tids.sort();
        tids
    }

    pub fn assert_whole(&self) {
        assert!(self.indexed().iter().eq(self.rows.keys()), "the index does not hold each row once");
        assert_eq!(self.faults(), BTreeSet::new());
    }

    /// What the check finds, in so little memory that it takes the rows in several rounds.
    pub fn faults(&self) -> BTreeSet<Fault> {
        let (mut faults, mut first) = (check_pages(self.store.clone()).unwrap(), Some(0));
        let Ok(index) = Index::open(self.store.clone()) else { return faults };
        while let Some(page) = first {
            let mut entries = match Entries::read(&index, page, 48 * 1500) {
                Ok(entries) => entries,
                Err(error) => return faults.into_iter().chain(Fault::of(error)).collect(),
            };
            faults.extend(
                self.rows.iter().filter_map(|(tid, row)| entries.compare(*tid, Some(&self.form.value(row)))),
            );
            first = entries.rest();
        }
        faults
    }

    pub fn count(&self, name: &str) -> usize {
        self.index().facts().unwrap().counts.iter().find(|fact| fact.0 == name).unwrap().1
    }

    pub fn search(
        &self,
        query: &[f32],
        k: usize,
        effort: Option<Effort>,
        filter: impl Fn(Tid) -> bool,
    ) -> Vec<Found> {
        let index = self.index();
        let request = Request { k, effort, radius: f64::INFINITY, ties: false };
        let mut ranker = Ranker::new(&index, Some(&self.form.value(query)), request).unwrap();
        ranker.next_batch(&index, &mut Heap(self, query, filter)).unwrap().ok().unwrap()
    }

    pub fn exact(&self, query: &[f32], k: usize, filter: impl Fn(Tid) -> bool) -> Vec<Found> {
        let mut heap = Heap(self, query, filter);
        let mut all: Vec<Found> =
            self.rows.keys().filter_map(|tid| heap.verify(*tid).ok().flatten()).collect();
        all.sort();
        all.truncate(k);
        all
    }

    /// Also checks that every answer is full and in order.
    pub fn recall(
        &self,
        queries: &[Vec<f32>],
        k: usize,
        effort: Option<Effort>,
        filter: impl Fn(Tid) -> bool,
    ) -> f32 {
        let (mut hits, mut wanted) = (0, 0);
        for query in queries {
            let (found, truth) = (self.search(query, k, effort, &filter), self.exact(query, k, &filter));
            assert!(found.len() == truth.len() && found.is_sorted_by(|a, b| a < b));
            hits += found
                .iter()
                .filter(|row| truth.last().is_some_and(|last| row.distance <= last.distance))
                .count();
            wanted += truth.len();
        }
        hits as f32 / wanted as f32
    }
}
