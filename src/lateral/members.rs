//! Finds the rows of each group: those that share some values with a query. One pass serves all groups.

use super::batch::{Group, group_of};
use crate::join::table::{Choice, Rows};
use crate::scan::Bitmap;
use crate::storage::{FILTER_BYTES, Row};
use pgrx::pg_sys::{self, ExprState};
use std::collections::HashMap;
use std::rc::Rc;
use vector_ann_search::join::Key;
use vector_ann_search::{Result, Tid};

/// Where the targets are to be looked for. It holds for one run of a batch's queries.
pub struct Places {
    /// The node that makes a bitmap of the filter's rows, until it has been run.
    pub source: *mut pg_sys::PlanState,
    pub bitmap: Option<Rc<[Tid]>>,
    /// The queries' groups, and once a pass has found them, their rows.
    pub groups: HashMap<Group, Option<Rc<[Tid]>>>,
}

/// The targets of one group.
pub struct Members<'a> {
    pub group: Group,
    pub hashes: &'a [*mut ExprState],
    /// Those of the current outer row, or null.
    pub conditions: *mut ExprState,
    pub places: &'a mut Places,
}

impl Choice for Members<'_> {
    fn key(&self, row: Row, tid: Tid) -> Option<Key> {
        (group_of(row, self.hashes) == Some(self.group) && row.passes(self.conditions)).then_some(tid)
    }

    fn among(&mut self, rows: &mut Rows) -> Result<Option<Rc<[Tid]>>> {
        let Places { source, bitmap, groups } = self.places;
        if !source.is_null() {
            // SAFETY: it is a node that makes a bitmap, and this makes it ready to run.
            let made = unsafe { (pg_sys::ExecReScan(*source), Bitmap::make(std::mem::take(source))?).1 };
            *bitmap = made.whole_pages.is_empty().then(|| made.rows.members().into());
        }
        if self.hashes.is_empty() {
            return Ok(bitmap.clone());
        }
        if groups[&self.group].is_none() {
            let mut found: HashMap<Group, Vec<Tid>> =
                groups.keys().map(|group| (*group, Vec::new())).collect();
            rows.for_each(bitmap.as_deref(), FILTER_BYTES, |_, tid, loaded| {
                let members = group_of(loaded.row, self.hashes).and_then(|group| found.get_mut(&group));
                members.map_or(Ok(()), |members| members.try_reserve(1).map(|()| members.push(tid)))
            })?;
            *groups = found.into_iter().map(|(group, members)| (group, Some(members.into()))).collect();
        }
        Ok(groups[&self.group].clone())
    }
}
