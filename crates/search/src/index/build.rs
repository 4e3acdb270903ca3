//! Takes a table's rows, one by one, and hands their codes to the index method.

use super::{Bag, Index, Meta, MethodId, Options};
use crate::codec::{Codec, Metric};
use crate::job::Job;
use crate::spool::Spool;
use crate::store::{BODY_BYTES, Page, Store, allocator, fixed};
use crate::{Error, Result, Tid, Value};
use std::rc::Rc;

pub struct Builder<'a> {
    index: Index,
    job: &'a Job<'a>,
    /// The first vectors wait here until there are enough to choose the centre.
    waiting: (Vec<Tid>, Vec<Value<'static>>),
    coded: Option<(Codec, Spool<'a>)>,
    /// Up to a page of pointers for each of `Bag::ALL`.
    bags: [Vec<u8>; 3],
    record: Vec<u8>,
}

impl<'a> Builder<'a> {
    pub fn new(
        store: Rc<dyn Store>,
        method: MethodId,
        metric: Metric,
        options: Options,
        job: &'a Job,
    ) -> Builder<'a> {
        let meta = Meta { method, metric, options, frame: None };
        meta.write(&*store);
        allocator::create(&*store);
        (fixed::ROOT..fixed::COUNT).for_each(|block| store.put(block, &Page::new(fixed::tag(block), &[])));
        let (index, record) = (Index { store, meta, codec: None }, Vec::new());
        Builder { index, job, waiting: Default::default(), coded: None, bags: Default::default(), record }
    }

    pub fn add(&mut self, tid: Tid, vector: Option<&Value>) -> Result<()> {
        let Some(vector) = vector else { return self.add_to_bag(Bag::Null, tid) };
        let Some((codec, spool)) = &mut self.coded else {
            let (tids, values) = &mut self.waiting;
            let (expected, found) = (values.first().unwrap_or(vector).dimensions(), vector.dimensions());
            if expected != found {
                return Err(Error::Dimensions { expected, found });
            }
            tids.push(tid);
            values.push(vector.clone().into_owned());
            return if tids.len() < Codec::SAMPLE { Ok(()) } else { self.start_coding() };
        };
        codec.check(vector)?;
        if let Err(reason) = codec.encode(tid, vector, &mut self.record) {
            return self.add_to_bag(Bag::Uncoded(reason), tid);
        }
        spool.extend(&self.record)
    }

    fn start_coding(&mut self) -> Result<()> {
        let (tids, values) = std::mem::take(&mut self.waiting);
        let codec = Codec::fit_values(self.index.metric(), &values);
        self.record = vec![0; codec.stride()];
        self.coded = Some((codec, Spool::new(self.job.host, self.record.len(), self.job.memory / 2)));
        tids.into_iter().zip(&values).try_for_each(|(tid, vector)| self.add(tid, Some(vector)))
    }

    fn add_to_bag(&mut self, bag: Bag, tid: Tid) -> Result<()> {
        for (_, tids) in Bag::ALL.iter().zip(&mut self.bags).filter(|(each, _)| **each == bag) {
            tids.extend(tid.to_bytes());
            if tids.len() + Tid::BYTES > BODY_BYTES {
                bag.chain().append(self.index.store(), &std::mem::take(tids))?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Index> {
        if !self.waiting.0.is_empty() {
            self.start_coding()?;
        }
        for (bag, tids) in Bag::ALL.iter().zip(&self.bags).filter(|(_, tids)| !tids.is_empty()) {
            bag.chain().append(self.index.store(), tids)?;
        }
        if let Some((codec, rows)) = self.coded {
            self.index.start(codec, rows, self.job)?;
        }
        Ok(self.index)
    }
}
