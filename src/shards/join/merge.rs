//! Merges the shards' replies, whichever engine has fetched them.

use super::wire::{self, Pair, Summary, TargetKey};
use crate::join::keys::Keys;
use crate::nodes::in_context;
use crate::shards::with_memory;
use crate::types::datum::Scratch;
use pgrx::pg_sys::{self, Datum, Oid, TupleTableSlot};
use vector_ann_search::index::Found;
use vector_ann_search::join::Report;
use zerocopy::FromBytes;

pub struct Merge<'a, 'b> {
    /// Each query's nearest targets so far, in order.
    pub answers: &'a mut [Vec<Found>],
    pub k: usize,
    pub keys: &'a Keys<'b>,
    pub key_type: Oid,
    pub report: &'a mut Report,
}

impl Merge<'_, '_> {
    /// # Safety
    /// `row` holds one `bytea`.
    pub unsafe fn add(&mut self, row: *mut TupleTableSlot) {
        // SAFETY: the caller's promise.
        with_memory(|memory| unsafe {
            pg_sys::slot_getallattrs(row);
            let (_context, mut scratch) = (in_context(memory), Scratch::default());
            self.add_reply(if *(*row).tts_isnull {
                wire::refuse()
            } else {
                scratch.payload(*(*row).tts_values)
            });
        });
    }

    fn add_reply(&mut self, reply: &[u8]) {
        let (summary, mut rest) = Summary::read_from_prefix(reply).unwrap_or_else(|_| wire::refuse());
        self.report.compared += summary.compared as usize;
        self.report.verified += summary.verified as usize;
        self.report.fell_short += summary.fell_short as usize;
        while !rest.is_empty() {
            let (first, _) = Pair::read(rest).unwrap_or_else(|| wire::refuse());
            let answer = self.answers.get_mut(first.query as usize).unwrap_or_else(|| wire::refuse());
            let bound = answer.get(self.k - 1).map_or(f64::NAN, |last| last.distance);
            while let Some((pair, more)) = Pair::read(rest).filter(|(pair, _)| pair.query == first.query) {
                if pair.distance <= bound || bound.is_nan() {
                    let key = value_of(pair.key, self.key_type, summary.encoding as i32);
                    // SAFETY: the value has the key's type.
                    answer.push(Found { distance: pair.distance, tid: unsafe { self.keys.number(key) } });
                }
                rest = more;
            }
            answer.sort();
            answer.truncate(self.k);
            pg_sys::check_for_interrupts!();
        }
    }
}

/// A key as a value of the type that it has on this server.
fn value_of(key: TargetKey, key_type: Oid, encoding: i32) -> Option<Datum> {
    let parse = |text: &[u8]| {
        let (mut input, mut parameter) = (Oid::INVALID, Oid::INVALID);
        let text = std::ffi::CString::new(text).unwrap_or_else(|_| wire::refuse());
        // SAFETY: the text is checked as it is converted, and again by the type's input function.
        unsafe {
            if !(0..pg_sys::pg_enc::_PG_LAST_ENCODING_ as i32).contains(&encoding) {
                wire::refuse();
            }
            let converted = pg_sys::pg_any_to_server(text.as_ptr(), text.count_bytes() as i32, encoding);
            pg_sys::getTypeInputInfo(key_type, &mut input, &mut parameter);
            pg_sys::OidInputFunctionCall(input, pg_sys::pstrdup(converted), parameter, -1)
        }
    };
    match key {
        TargetKey::Null => None,
        TargetKey::Integer(key) if key_type == pg_sys::INT8OID => Some(key.into()),
        TargetKey::Integer(key) => Some(parse(key.to_string().as_bytes())),
        TargetKey::Text(text) => Some(parse(text)),
    }
}
