//! PostgreSQL's plain index scan, which knows neither the LIMIT nor the filter and is therefore exact.
//!
//! It reports true lower bounds from the int8 codes, and the executor puts the rows in order. Approximate
//! searches are the planner's own node, in `crate::scan`.

use super::{IndexRelation, OrRaise};
use crate::nodes::{cells, owned_by_context};
use crate::storage::{count_scan, item_pointer};
use pgrx::pg_guard;
use pgrx::pg_sys::{self, IndexScanDesc};
use vector_ann_search::Tid;
use vector_ann_search::codec::Uncoded;
use vector_ann_search::index::{Bag, BagRows, Index, Sweep};
use vector_ann_search::query::Query;

struct Scan {
    relation: IndexRelation,
    index: Index,
    query: Option<Query>,
    is_null_query: bool,
    sweep: Sweep,
    /// What is still to come, the next last. `None` stands for the rows that have codes.
    parts: Vec<Option<Bag>>,
    bag: Option<BagRows>,
}

impl Scan {
    /// A row, and a distance that is no more than its own.
    fn next(&mut self) -> Option<(Tid, Option<f64>)> {
        loop {
            if let Some(rows) = &mut self.bag
                && let Some(tid) = rows.next(self.index.store()).or_raise(self.relation)
            {
                let least = match rows.bag {
                    Bag::Null => None,
                    Bag::Uncoded(Uncoded::Zero) => Some(f64::NAN),
                    Bag::Uncoded(Uncoded::Remote) => Some(f64::NEG_INFINITY),
                };
                return Some((tid, least));
            }
            match *self.parts.last()? {
                Some(bag) => self.bag = Some(BagRows::new(bag)),
                None => {
                    let query = self.query.as_ref();
                    if let Some((tid, score)) =
                        self.sweep.next(&self.index, query, f32::INFINITY).or_raise(self.relation)
                    {
                        return Some((
                            tid,
                            Some(query.map_or(f64::NEG_INFINITY, |query| query.gauge.distance(score))),
                        ));
                    }
                }
            }
            self.parts.pop();
        }
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin(index: pg_sys::Relation, keys: i32, orders: i32) -> IndexScanDesc {
    // SAFETY: the index is open for as long as the scan, which has room for a bound for each order.
    unsafe {
        let scan = pg_sys::RelationGetIndexScan(index, keys, orders);
        (*scan).xs_orderbyvals = pg_sys::palloc0(size_of::<pg_sys::Datum>() * orders as usize).cast();
        (*scan).xs_orderbynulls = pg_sys::palloc0(orders as usize).cast();
        (*scan).opaque = owned_by_context(None::<Scan>).cast();
        scan
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn rescan(
    scan: IndexScanDesc,
    _keys: pg_sys::ScanKey,
    _key_count: i32,
    orders: pg_sys::ScanKey,
    count: i32,
) {
    // SAFETY: `begin` made the scan, and an order's argument is null or of the index's type.
    unsafe {
        let relation = IndexRelation::own((*scan).indexRelation);
        let index = relation.open();
        let order =
            orders.as_ref().filter(|order| count > 0 && order.sk_flags & pg_sys::SK_ISNULL as i32 == 0);
        let query = order.zip(index.codec()).and_then(|(order, codec)| {
            let value = relation.distance().kind.value(order.sk_argument);
            codec.check(&value).or_raise(relation);
            Query::of_value(codec, &value).ok()
        });
        let parts = vec![
            Some(Bag::Null),
            Some(Bag::Uncoded(Uncoded::Zero)),
            None,
            Some(Bag::Uncoded(Uncoded::Remote)),
        ];
        let (is_null_query, sweep, bag) = (order.is_none(), Sweep::new(0), None);
        *(*scan).opaque.cast() = Some(Scan { relation, index, query, is_null_query, sweep, parts, bag });
        count_scan(relation.relation);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn next(scan: IndexScanDesc, _direction: pg_sys::ScanDirection::Type) -> bool {
    // SAFETY: `begin` made the scan.
    unsafe {
        let Some(state) = &mut *(*scan).opaque.cast::<Option<Scan>>() else { return false };
        let relation = state.relation;
        let mut rows = std::iter::from_fn(|| state.next());
        let Some((tid, least)) = relation.guard(|| rows.find(|(tid, _)| tid.is_valid())) else {
            return false;
        };
        let orders = (*scan).numberOfOrderBys as usize;
        ((*scan).xs_heaptid, (*scan).xs_recheck, (*scan).xs_recheckorderby) =
            (item_pointer(tid), false, orders > 0);
        for order in 0..orders {
            // Nothing is known about a second order.
            let least =
                if order == 0 { least.filter(|_| !state.is_null_query) } else { Some(f64::NEG_INFINITY) };
            *(*scan).xs_orderbyvals.add(order) = least.unwrap_or(0.0).to_bits().into();
            *(*scan).xs_orderbynulls.add(order) = least.is_none();
        }
        true
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn end(scan: IndexScanDesc) {
    // SAFETY: `begin` made the scan.
    unsafe { *(*scan).opaque.cast::<Option<Scan>>() = None };
}

/// # Safety
/// The planner has locked the index, which is one of ours.
unsafe fn is_compact(index: &pg_sys::IndexOptInfo) -> bool {
    // SAFETY: the caller's promise.
    !index.hypothetical
        && unsafe {
            let relation = pg_sys::index_open(index.indexoid, pg_sys::NoLock as i32);
            let options = super::options::of(IndexRelation::own(relation));
            pg_sys::index_close(relation, pg_sys::NoLock as i32);
            options.is_compact
        }
}

#[pg_guard]
#[expect(clippy::too_many_arguments, reason = "the signature is PostgreSQL's")]
pub unsafe extern "C-unwind" fn estimate_cost(
    _root: *mut pg_sys::PlannerInfo,
    path: *mut pg_sys::IndexPath,
    _loops: f64,
    startup: *mut f64,
    total: *mut f64,
    selectivity: *mut f64,
    correlation: *mut f64,
    pages: *mut f64,
) {
    // SAFETY: the planner passes a path and places for the answers.
    unsafe {
        let index = &*(*path).indexinfo;
        let sweep =
            0.5 * index.pages as f64 * pg_sys::seq_page_cost + index.tuples * 2.0 * pg_sys::cpu_operator_cost;
        // Without an order the index is of no use, even where its predicate or no column at all is wanted.
        // A compact one has no bounds, so the executor would sort every row in memory, where a sort can spill.
        if cells((*path).indexorderbys).is_empty() || is_compact(index) {
            #[cfg(feature = "pg18")]
            {
                (*path).path.disabled_nodes = 2;
            }
            (*startup, *total) = (f64::INFINITY, f64::INFINITY);
        } else {
            (*startup, *total) = (sweep, sweep + index.tuples * pg_sys::cpu_index_tuple_cost);
        }
        let share = index.tuples / (*index.rel).tuples.max(1.0);
        (*selectivity, *correlation, *pages) = (share.clamp(0.0, 1.0), 0.0, index.pages as f64);
    }
}
