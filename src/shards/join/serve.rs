//! A shard's part of a join.

use super::wire::{self, Pair, Request, Summary, TargetKey};
use crate::error::keeping_errors_whole;
use crate::fmgr::{Call, RowSet};
use crate::index::OrRaise;
use crate::join::arguments::Side;
use crate::join::joiner::{Access, Joiner};
use crate::join::keys::Keys;
use crate::join::select::Select;
use crate::join::targets::Targets;
use crate::nodes::Changed;
use crate::shards::{bytes, c_string, portably};
use crate::storage::{Work, with_job};
use crate::types::datum::Scratch;
use pgrx::pg_sys::{self, Datum, Oid};
use vector_ann_search::index::Found;
use vector_ann_search::join::{Queries, Report};
use zerocopy::IntoBytes;

/// A reply is sent once it is this long.
const REPLY_BYTES: usize = 1 << 18;

/// Hands `answered` the answers of each batch of the request's queries, in order.
fn join(targets: &Select, request: &Request, mut answered: impl FnMut(Vec<Vec<Found>>, &Keys)) -> Report {
    let settings = request.settings;
    with_job(Work::Join, |job| {
        let keys = Keys::new(targets, job);
        let mut source = Targets::new(targets, settings.metric, &keys);
        let index = source.index();
        let access = Access::find(targets, index.as_ref(), &settings);
        let (queries, mut batch): (Vec<_>, _) = (request.queries().collect(), Queries::new(request.layout));
        let mut joiner = Joiner::new(settings, queries.len() as f64, &mut source, access, &keys, job);
        for (query, left) in queries.iter().zip((0..queries.len()).rev()) {
            batch.push(query).or_raise(None);
            if left == 0 || batch.is_full(&settings, job.memory) {
                answered(joiner.answer(&batch, settings, left == 0), &keys);
                batch.clear();
            }
        }
        let report = joiner.close();
        source.close();
        report
    })
}

/// The rows of `vector_ann_shard_join`.
struct Replies {
    set: RowSet,
    pairs: Vec<u8>,
    next_query: u32,
    /// The keys' output function, unless they are integers.
    print: Option<Oid>,
}

impl Replies {
    /// # Safety
    /// `call` returns a set of `bytea`.
    unsafe fn new(call: Call, key_type: Oid) -> Replies {
        let (mut print, mut is_varlena) = (Oid::INVALID, false);
        // SAFETY: the caller's promise.
        unsafe {
            pg_sys::getTypeOutputInfo(key_type, &mut print, &mut is_varlena);
            let print = (key_type != pg_sys::INT8OID).then_some(print);
            Replies { set: RowSet::new(call), pairs: Vec::new(), next_query: 0, print }
        }
    }

    fn add(&mut self, answer: Vec<Found>, keys: &Keys) {
        pg_sys::check_for_interrupts!();
        for Found { distance, tid: target } in answer {
            let (query, pairs) = (self.next_query, &mut self.pairs);
            let mut write = |key: TargetKey| Pair { query, distance, key }.write(pairs);
            keys.with_value(target, |key| match (key, self.print) {
                (None, _) => write(TargetKey::Null),
                (Some(key), None) => write(TargetKey::Integer(key.value() as i64)),
                // SAFETY: the function prints this type into a string of its own.
                (Some(key), Some(print)) => unsafe {
                    let text = pg_sys::OidOutputFunctionCall(print, key);
                    write(TargetKey::Text(bytes(text)));
                    pg_sys::pfree(text.cast());
                },
            });
            if self.pairs.len() >= REPLY_BYTES {
                self.send(&Report::default());
            }
        }
        self.next_query += 1;
    }

    fn send(&mut self, report: &Report) {
        let [compared, verified, fell_short] =
            [report.compared, report.verified, report.fell_short].map(|n| n as u64);
        // SAFETY: the promise made to `new`. The set keeps a copy.
        unsafe {
            let summary =
                Summary { encoding: pg_sys::GetDatabaseEncoding().into(), compared, verified, fell_short };
            let reply = pgrx::rust_byte_slice_to_bytea(&[summary.as_bytes(), &self.pairs].concat()).into_pg();
            self.set.add([Some(reply.into())]);
            pg_sys::pfree(reply.cast());
        }
        self.pairs.clear();
    }
}

/// # Safety
/// `call` returns a set of `bytea`.
unsafe fn serve(targets: &[u8], request: &[u8], call: Call) {
    let request = Request::read(request).unwrap_or_else(|| wire::refuse());
    let side = Side { name: "targets", text: c_string(targets), key_type: None };
    let mut targets = Select::parse(&side);
    targets.agree(None, request.settings.metric);
    if targets.format.layout != request.layout {
        raise!(ERRCODE_DATATYPE_MISMATCH, "the queries cannot be compared with this shard's type {}", targets.format.kind.name();
            hint: "Give the vectors the same type on every server.");
    }
    // SAFETY: the caller's promise.
    let mut replies = unsafe { Replies::new(call, targets.key_type) };
    let report = join(&targets, &request, |answers, keys| {
        portably(|| answers.into_iter().for_each(|answer| replies.add(answer, keys)));
    });
    // The work done in an index would tell of rows that the user may not see.
    replies.send(&if targets.hides_rows() { Report::default() } else { report });
}

sql_functions! {
    fn shard_join(targets: Datum, request: Datum, call: Call) -> Datum {
        let [first, second] = &mut [Scratch::default(), Scratch::default()];
        // SAFETY: that is its SQL declaration. A transaction may always become read-only, and this one is put back.
        keeping_errors_whole(|| unsafe {
            let _read_only = Changed::new(&raw mut pg_sys::XactReadOnly, true);
            serve(first.payload(targets), second.payload(request), call)
        });
        Datum::null()
    }
}
