//! Asks several shards side by side.
//!
//! Each question is a foreign scan with our SQL in it, which postgres_fdw runs as it runs a join that it has
//! pushed down: on its own connection, in its remote transaction, and through its asynchronous callbacks.

use crate::nodes::{filled, in_context, list_of, new_node};
use crate::shards::c_string;
use crate::shards::naming::{naming, quoted};
use pgrx::pg_sys::{self, AsyncRequest, List, Oid, TupleTableSlot};
use std::collections::VecDeque;
use std::ptr::null_mut;

pub struct Question {
    /// The foreign table, which says where to ask.
    pub table: Oid,
    /// Whose user mapping applies, if not the current user's.
    pub user: Oid,
    pub sql: Vec<u8>,
    /// Constants for `$1` and so on.
    pub parameters: *mut List,
    /// A target list that gives the types of a row, and the number in it of each column that the SQL returns.
    pub row: *mut List,
    pub returned: Vec<i32>,
    pub rows_per_fetch: i32,
}

struct Shard {
    number: usize,
    question: Question,
    server: Oid,
    /// postgres_fdw has one connection for each user mapping.
    mapping: Oid,
    name: Vec<u8>,
    /// Null until it has been asked.
    request: *mut AsyncRequest,
}

/// After an error, postgres_fdw cancels whatever is still running when the transaction aborts.
pub struct Round {
    asked: VecDeque<Shard>,
    /// Those whose connection is busy with another.
    waiting: Vec<Shard>,
}

impl Round {
    /// # Safety
    /// Each table is postgres_fdw's. The current memory context lasts until [`Round::finish`].
    pub unsafe fn start(questions: impl IntoIterator<Item = Question>) -> Round {
        let mut round = Round { asked: VecDeque::new(), waiting: Vec::new() };
        for (number, question) in questions.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                let shard = Shard::new(number, question);
                if round.asked.iter().any(|other| other.mapping == shard.mapping) {
                    round.waiting.push(shard);
                } else {
                    round.asked.push_back(shard.ask());
                }
            }
        }
        round
    }

    /// Calls `visit` with the number of each question and each of its rows.
    pub fn finish(mut self, mut visit: impl FnMut(usize, *mut TupleTableSlot)) {
        while let Some(shard) = self.asked.pop_front() {
            // SAFETY: the promise made to `start`.
            unsafe {
                naming(&shard.name, || shard.read(&mut visit));
                if let Some(next) = self.waiting.iter().position(|other| other.mapping == shard.mapping) {
                    self.asked.push_back(self.waiting.remove(next).ask());
                }
            }
        }
    }
}

impl Shard {
    unsafe fn new(number: usize, question: Question) -> Shard {
        // SAFETY: catalog look-ups of a foreign table.
        unsafe {
            let server = (*pg_sys::GetForeignTable(question.table)).serverid;
            let user = if question.user == Oid::INVALID { pg_sys::GetUserId() } else { question.user };
            let [table, place] =
                [pg_sys::get_rel_name(question.table), (*pg_sys::GetForeignServer(server)).servername];
            let name = [quoted(table), quoted(place)].join(&b" on server "[..]);
            let mapping = (*pg_sys::GetUserMapping(user, server)).umid;
            Shard { number, question, server, mapping, name, request: null_mut() }
        }
    }

    /// Sends the question, and does not wait for its rows.
    unsafe fn ask(mut self) -> Shard {
        // SAFETY: the scan has an executor of its own, whose only table is the shard.
        unsafe {
            let executor = pg_sys::CreateExecutorState();
            let _context = in_context((*executor).es_query_cxt);
            let entry = new_node::<pg_sys::RangeTblEntry>();
            entry.relid = self.question.table;
            let scan = self.scan();
            #[cfg(feature = "pg15")]
            (entry.checkAsUser = self.question.user);
            #[cfg(not(feature = "pg15"))]
            ((scan.checkAsUser, scan.fs_base_relids) = (self.question.user, scan.fs_relids));
            ((*executor).es_range_table, (*executor).es_range_table_size) = (list_of([&raw mut *entry]), 1);

            self.request = pg_sys::palloc0(size_of::<AsyncRequest>()).cast();
            // If another scan needs the connection meanwhile, postgres_fdw may tell the requestor of an empty result.
            (*self.request).requestor = &raw mut new_node::<pg_sys::AppendState>().ps;
            naming(&self.name, || {
                (*self.request).requestee = pg_sys::ExecInitNode(&raw mut scan.scan.plan, executor, 0);
                self.step();
            });
            // The parameters have been sent, so their text need not stay until the shard answers.
            pg_sys::MemoryContextReset((*(*(*self.request).requestee).ps_ExprContext).ecxt_per_tuple_memory);
            self
        }
    }

    unsafe fn scan<'a>(&self) -> &'a mut pg_sys::ForeignScan {
        let (scan, question) = (new_node::<pg_sys::ForeignScan>(), &self.question);
        (scan.operation, scan.fs_server) = (pg_sys::CmdType::CMD_SELECT, self.server);
        (scan.fdw_exprs, scan.fdw_scan_tlist) = (question.parameters, question.row);
        scan.scan.plan.async_capable = true;
        // SAFETY: these three, in this order, are what postgres_fdw's planner tells its executor.
        unsafe {
            scan.fs_relids = pg_sys::bms_make_singleton(1);
            scan.fdw_private = list_of::<pg_sys::Node>([
                pg_sys::makeString(pg_sys::pstrdup(c_string(&question.sql[..]).as_ptr())).cast(),
                question.returned.iter().fold(null_mut(), |list, at| pg_sys::lappend_int(list, *at)).cast(),
                pg_sys::makeInteger(question.rows_per_fetch).cast(),
            ]);
        }
        scan
    }

    /// Waits for the rows that are on their way, or else requests the next.
    unsafe fn step(&self) {
        // SAFETY: the scan has begun. The request is prepared as the executor prepares one.
        unsafe {
            let (request, scan) =
                (self.request, (*self.request).requestee.cast::<pg_sys::ForeignScanState>());
            let routine = &*(*scan).fdwroutine;
            let callback = if (*request).callback_pending {
                routine.ForeignAsyncNotify
            } else {
                routine.ForeignAsyncRequest
            };
            let callback = callback.expect("postgres_fdw is asynchronous");
            ((*request).callback_pending, (*request).request_complete) = (false, false);
            pg_sys::ffi::pg_guard_ffi_boundary(|| callback(request));
        }
    }

    unsafe fn read(&self, visit: &mut impl FnMut(usize, *mut TupleTableSlot)) {
        // SAFETY: the shard has been asked, and its scan is not used again.
        unsafe {
            let (request, scan) = (self.request, (*self.request).requestee.cast::<pg_sys::ScanState>());
            loop {
                if (*request).request_complete {
                    if filled((*request).result).is_none() {
                        break;
                    }
                    visit(self.number, (*scan).ss_ScanTupleSlot);
                }
                self.step();
            }
            let executor = (*scan).ps.state;
            pg_sys::ExecEndNode(scan.cast());
            pg_sys::ExecResetTupleTable((*executor).es_tupleTable, false);
            pg_sys::FreeExecutorState(executor);
        }
    }
}
