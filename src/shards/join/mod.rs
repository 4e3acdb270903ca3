//! A join whose targets are on shards. The queries travel out, and k keys for each come back from every shard.

mod merge;
mod serve;
mod wire;

use super::foreign::{self, Question, Round, Shippable};
use super::naming::naming_workers;
use super::{citus, constant, own_function, qualified_name, text_constant, with_memory};
use crate::join::keys::Keys;
use crate::join::partitions::with_share_of_time;
use crate::join::running::Running;
use crate::join::select::Select;
use crate::nodes::{contains, downcast, in_context, items, list_of};
use merge::Merge;
use pgrx::pg_sys::{self, Datum, Node, Oid, ScanState};
use std::ops::Range;
use std::time::Instant;
use vector_ann_search::index::Found;
use vector_ann_search::join::{Queries, Report, Settings};

/// A larger batch is sent in parts. The engines keep several copies of a request, some of them for each shard.
const REQUEST_WORDS: usize = 1 << 21;
const REPLIES_PER_FETCH: i32 = 64;

struct ForeignTable {
    oid: Oid,
    user: Oid,
    /// A SELECT of its targets, for its server.
    targets: Vec<u8>,
}

pub struct Shards<'a> {
    side: &'a Select<'a>,
    /// None under Citus, which finds the shards itself.
    foreign: Vec<ForeignTable>,
}

/// Whether a SELECT that reads `table` has a LIMIT or an OFFSET. postgres_fdw may then have made that a part of
/// its scan, which shows in nothing but the scan's SQL.
fn is_limited(side: &Select, table: Oid) -> bool {
    // SAFETY: it only reads the query.
    unsafe {
        let is_table = |node: *mut Node| {
            downcast::<pg_sys::RangeTblEntry>(node).is_some_and(|entry| entry.relid == table)
        };
        contains(side.query.cast(), &|node| {
            downcast::<pg_sys::Query>(node)
                .is_some_and(|query| !query.limitCount.is_null() || !query.limitOffset.is_null())
                && contains(node, &is_table)
        })
    }
}

impl ForeignTable {
    /// # Safety
    /// `scan` is a foreign scan of one table that has begun, and returns a key and a vector.
    unsafe fn of(scan: &ScanState, side: &Select, has_policies: bool) -> Option<ForeignTable> {
        // SAFETY: the caller's promise. postgres_fdw keeps the conditions that it sends, to test rows again.
        unsafe {
            let (plan, oid) =
                (&*scan.ps.plan.cast::<pg_sys::ForeignScan>(), (*scan.ss_currentRelation).rd_id);
            let columns = items::<pg_sys::TargetEntry>(plan.scan.plan.targetlist).take(2);
            let columns: Vec<*mut Node> = columns.map(|column| (*column).expr.cast()).collect();
            let conditions = items::<Node>(plan.fdw_recheck_quals).chain(items(plan.scan.plan.qual));
            let condition = pg_sys::make_ands_explicit(list_of(conditions)).cast();
            #[cfg(feature = "pg15")]
            let user = (*pg_sys::rt_fetch(plan.scan.scanrelid, (*scan.ps.state).es_range_table)).checkAsUser;
            #[cfg(not(feature = "pg15"))]
            let user = plan.checkAsUser;
            // The shard may test conditions in any order, and a user's own could tell of a row that a policy hides.
            if has_policies && pg_sys::contain_leaked_vars(condition) || is_limited(side, oid) {
                return None;
            }
            Shippable::of(oid)?
                .allows(list_of(columns.iter().copied().chain([condition])).cast())
                .then(|| ForeignTable { oid, user, targets: foreign::select(scan, &columns, condition) })
        }
    }

    /// # Safety
    /// `request` is a `text`.
    unsafe fn question(&self, request: Datum) -> Question {
        let function = qualified_name(own_function("shard_join").expect("it is installed with the join"));
        // SAFETY: the function takes two texts, and returns `bytea`.
        let (request, reply) = unsafe {
            let reply = constant(pg_sys::BYTEAOID, None).cast();
            (
                constant(pg_sys::TEXTOID, Some(request)),
                pg_sys::makeTargetEntry(reply, 1, std::ptr::null_mut(), false),
            )
        };
        Question {
            table: self.oid,
            user: self.user,
            sql: [b"SELECT ", &function[..], b"($1::text, $2::text)"].concat(),
            parameters: list_of([text_constant(&self.targets), request]),
            row: list_of([reply]),
            returned: vec![1],
            rows_per_fetch: REPLIES_PER_FETCH,
        }
    }
}

impl<'a> Shards<'a> {
    /// `None` unless the side has shards, and every one can work out its own targets.
    ///
    /// # Safety
    /// `scans` are all the foreign scans of the side's plan, which has been started.
    pub unsafe fn find(side: &'a Select<'a>, scans: &[&mut ScanState]) -> Option<Shards<'a>> {
        // SAFETY: the caller's promise.
        unsafe {
            let has_policies = contains(side.query.cast(), &|node| {
                downcast::<pg_sys::RangeTblEntry>(node).is_some_and(|entry| !entry.securityQuals.is_null())
            });
            let foreign: Vec<_> =
                scans.iter().map(|scan| ForeignTable::of(scan, side, has_policies)).collect::<Option<_>>()?;
            let has_shards =
                !foreign.is_empty() || citus::splits(&*side.query) && citus::reads_shards(side.query);
            // A key comes back as text, which an anonymous row cannot be read from.
            (has_shards && pg_sys::get_typtype(side.key_type) as u8 != pg_sys::TYPTYPE_PSEUDO)
                .then_some(Shards { side, foreign })
        }
    }

    /// Merges the shards' answers into those of `local`, which runs while they work.
    pub fn join(
        &self,
        queries: &Queries,
        settings: Settings,
        keys: &Keys,
        report: &mut Report,
        local: impl FnOnce(&mut Report) -> Vec<Vec<Found>>,
    ) -> Vec<Vec<Found>> {
        let (mut local, mut answers) = (Some(local), Vec::new());
        let parts = parts(queries);
        for (part, left) in parts.iter().zip((1..=parts.len()).rev()) {
            let asked = with_share_of_time(settings, 1.0 / (left * self.turns()) as f64);
            let start = Instant::now();
            // SAFETY: `memory` outlasts the round, and each engine's rows are replies.
            with_memory(|memory| unsafe {
                let sending = in_context(memory);
                let request = wire::write_request(&asked, queries, part.clone());
                let questions = self.foreign.iter().map(|table| table.question(request));
                let round = (!self.foreign.is_empty()).then(|| Round::start(questions));
                drop(sending);
                report.spent("send queries", start);
                if let Some(local) = local.take() {
                    answers = local(report);
                }
                let (_context, start) = (in_context(memory), Instant::now());
                let (answers, key_type) = (&mut answers[part.clone()], self.side.key_type);
                let mut merge = Merge { answers, k: settings.k, keys, key_type, report };
                match round {
                    Some(round) => round.finish(|_, row| merge.add(row)),
                    None => naming_workers(|| self.ask_citus(request, &mut merge)),
                }
                report.spent("wait for shards", start);
            });
        }
        // Shards do not count theirs.
        report.targets = 0;
        report.used("on shards", queries.len());
        answers
    }

    /// The most shards that share a server, and so take turns on its connection.
    fn turns(&self) -> usize {
        // SAFETY: a catalog look-up of a foreign table.
        let server =
            |table: &ForeignTable| unsafe { (*pg_sys::GetForeignTable(table.oid)).serverid.to_u32() };
        let mut servers: Vec<_> = self.foreign.iter().map(server).collect();
        servers.sort();
        servers.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(1)
    }

    /// # Safety
    /// `request` is a `text`.
    unsafe fn ask_citus(&self, request: Datum, merge: &mut Merge) {
        // SAFETY: `find` has seen that the side splits. The query has one parameter, and its rows are replies.
        unsafe {
            let parameters = pg_sys::makeParamList(1);
            (*parameters).params.as_mut_slice(1)[0] =
                pg_sys::ParamExternData { value: request, isnull: false, pflags: 0, ptype: pg_sys::TEXTOID };
            let query = citus::replies_query(self.side.query);
            let plan = pg_sys::pg_plan_query(query, self.side.text.as_ptr(), 0, parameters);
            let mut replies = Running::start_with(self.side.text, self.side.format, plan, parameters);
            while let Some(row) = replies.next() {
                merge.add(row);
            }
            replies.close();
        }
    }
}

/// The queries of each request.
fn parts(queries: &Queries) -> Vec<Range<usize>> {
    let (mut parts, mut start, mut words) = (Vec::new(), 0, 0);
    for end in 1..=queries.len() {
        words += 1 + queries.get(end as u32 - 1).len();
        if words >= REQUEST_WORDS || end == queries.len() {
            parts.push(start..end);
            (start, words) = (end, 0);
        }
    }
    parts
}
