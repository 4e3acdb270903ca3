//! The rows that have no code.

use crate::codec::Uncoded;
use crate::store::chain::{Chain, Cursor};
use crate::store::{Store, fixed};
use crate::{Result, Tid};

/// Why they have none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bag {
    Null,
    Uncoded(Uncoded),
}

impl Bag {
    pub const ALL: [Bag; 3] = [Bag::Null, Bag::Uncoded(Uncoded::Zero), Bag::Uncoded(Uncoded::Remote)];

    pub(super) fn chain(self) -> Chain {
        let head = match self {
            Bag::Null => fixed::NULL_ROWS,
            Bag::Uncoded(Uncoded::Zero) => fixed::ZERO_ROWS,
            Bag::Uncoded(Uncoded::Remote) => fixed::REMOTE_ROWS,
        };
        Chain { head, tag: fixed::tag(head), stride: Tid::BYTES }
    }
}

/// Reads a bag a page at a time. A bag never gives up a page, so it may pause for any time.
pub struct BagRows {
    pub bag: Bag,
    cursor: Option<Cursor>,
    page: Vec<u8>,
}

impl BagRows {
    pub fn new(bag: Bag) -> BagRows {
        BagRows { bag, cursor: None, page: Vec::new() }
    }

    pub fn next(&mut self, store: &dyn Store) -> Result<Option<Tid>> {
        let cursor = match &mut self.cursor {
            Some(cursor) => cursor,
            None => self.cursor.insert(Cursor::at(self.bag.chain().top(store)?)),
        };
        loop {
            while let Some(start) =
                (self.page.len() / Tid::BYTES).checked_sub(1).map(|last| last * Tid::BYTES)
            {
                let tid = Tid::read(&self.page[start..]);
                self.page.truncate(start);
                if tid != Tid::DEAD {
                    return Ok(Some(tid));
                }
            }
            if cursor.next(store, self.bag.chain().tag, &mut self.page)?.is_none() {
                return Ok(None);
            }
        }
    }
}
