//! Makes anew, from the table, the records that a compact index does not keep.

use super::list::List;
use crate::codec::Codec;
use crate::error::push;
use crate::index::Originals;
use crate::job::Job;
use crate::store::{Store, fixed};
use crate::{Error, Result, Tid};

#[derive(Clone, Copy)]
pub struct Recoder<'a> {
    pub store: &'a dyn Store,
    pub codec: &'a Codec,
    pub table: &'a dyn Originals,
    pub job: &'a Job<'a>,
}

impl Recoder<'_> {
    /// Shows `visit` a record for each live stub of `lists` that `keep` accepts, unless the table has lost its row.
    pub fn read(
        &self,
        lists: impl Iterator<Item = List>,
        keep: &dyn Fn(Tid) -> bool,
        visit: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut tids, mut lists, mut record) = (Vec::new(), lists.peekable(), vec![0; self.codec.stride()]);
        while let Some(list) = lists.next() {
            let stubs = list.read_stubs(self.store)?;
            let mut kept = stubs.iter().map(|stub| stub.tid()).filter(|tid| *tid != Tid::DEAD && keep(*tid));
            kept.try_for_each(|tid| push(&mut tids, tid))?;
            // The more rows are read in the table's order, the fewer pages are read twice.
            if !tids.is_empty() && (lists.peek().is_none() || size_of_val(&tids[..]) > self.job.memory / 8) {
                tids.sort_unstable();
                self.table.read(&std::mem::take(&mut tids), &mut |tid, value| {
                    let value = value.filter(|value| self.codec.check(value).is_ok());
                    match value.map(|value| self.codec.encode(tid, value, &mut record)) {
                        Some(Ok(())) => visit(&record),
                        _ => Err(Error::Damaged(
                            fixed::ROOT,
                            "a row of its lists has another value in the table",
                        )),
                    }
                })?;
            }
        }
        Ok(())
    }
}
