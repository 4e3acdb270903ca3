//! Reads each chosen list once, on the job's own thread, and scores it for all its queries on any thread.

use super::choices::Choices;
use super::pace::Pace;
use super::product::{CodedTargets, Scorer};
use super::verify::Selection;
use crate::codec::Codec;
use crate::ivfpq::directory::Directory;
use crate::job::Job;
use crate::query::{Caution, Query};
use crate::rows::Rows;
use crate::shortlist::Shortlists;
use crate::store::Store;
use crate::targets;
use crate::{Result, Tid};
use std::cell::Cell;

/// Small lists are handed to a thread together, until they make this many products of coordinates.
const WORTH_A_THREAD: usize = 1 << 26;

enum Piece {
    Int8(Rows),
    Product(CodedTargets),
}

/// What was in a list when it was read.
#[derive(Clone, Copy)]
pub struct Count {
    pub rows: u32,
    pub targets: u32,
}

pub struct Reader<'a> {
    pub store: &'a dyn Store,
    pub codec: &'a Codec,
    pub directory: Directory,
    pub selection: Option<&'a Selection>,
    pub counts: Vec<Option<Count>>,
}

/// How rows are scored: by their int8 codes, with this caution, or by their product codes.
#[derive(Clone, Copy)]
pub enum Scoring<'a> {
    Int8(Caution),
    Product(&'a Scorer),
}

impl Reader<'_> {
    pub fn targets_in(&self, list: usize) -> u32 {
        self.counts[list].map_or(0, |count| count.targets)
    }

    /// With a `pace` come more choices, which count only while there is time. Returns the number of pairs.
    pub fn compare(
        &mut self,
        queries: &[Query],
        choices: &Choices,
        pace: Option<(&Choices, &mut Pace)>,
        scoring: Scoring,
        shortlists: &Shortlists,
        job: &Job,
    ) -> Result<usize> {
        let Reader { store, codec, directory, selection, counts } = self;
        let (mut takers, mut pairs) = (choices.takers(directory.len()), 0);
        let (optional, mut pace) = pace.unzip();
        let rows: usize = directory.lists().map(|list| list.entry.packed as usize).sum();
        // Finding one record costs about as much as passing a kilobyte of them.
        let is_sparse = selection
            .is_some_and(|selection| selection.len() * (codec.stride() + 1000) < rows * codec.stride());
        let read = |submit: &mut dyn FnMut(Vec<(usize, bool, Piece)>)| {
            let (mut pieces, mut work) = (Vec::new(), 0);
            for (at, list) in directory.lists().enumerate() {
                let more_takers = pace.as_mut().map_or(0, |pace| pace.admitted(at));
                takers[at] += more_takers;
                if takers[at] == 0 || counts[at].is_some_and(|count| count.targets == 0) {
                    continue;
                }
                let (rows, targets) = (Cell::new(0), Cell::new(0));
                let is_target = |tid: Tid| {
                    let is_target = selection.is_none_or(|selection| selection.rows.position(tid).is_some());
                    rows.update(|rows| rows + 1);
                    targets.update(|targets| targets + is_target as u32);
                    is_target
                };
                let mut add = |len: usize, piece| {
                    pieces.push((at, more_takers > 0, piece));
                    pairs += len * takers[at] as usize;
                    // A row or a query has a cost of its own, worth about this many pairs.
                    work += (len + 64) * (takers[at] as usize + 16) * codec.width();
                    if work >= WORTH_A_THREAD {
                        submit(std::mem::take(&mut pieces));
                        work = 0;
                    }
                };
                match scoring {
                    Scoring::Int8(_) => list
                        .rows(*store, is_sparse, is_target, &mut |rows| add(rows.len(), Piece::Int8(rows)))?,
                    Scoring::Product(scorer) => {
                        let (encoder, centroid) = (&scorer.encoder, scorer.centroids.get(at));
                        let coded = CodedTargets::read(*store, codec, encoder, (list, centroid), is_target)?;
                        add(coded.len(), Piece::Product(coded));
                    }
                }
                counts[at] = Some(Count { rows: rows.get(), targets: targets.get() });
            }
            submit(pieces);
            Ok(())
        };
        job.feed(read, |pieces| {
            let mut chosen = Vec::new();
            pieces.into_iter().try_for_each(|(list, has_more_takers, piece)| {
                chosen.clear();
                for choices in [choices].into_iter().chain(optional.filter(|_| has_more_takers)) {
                    choices.queries_of(list, &mut chosen);
                }
                match (piece, scoring) {
                    (Piece::Product(targets), Scoring::Product(scorer)) => {
                        scorer.compare(&targets, list, queries, &chosen, shortlists)
                    }
                    (Piece::Int8(rows), Scoring::Int8(_)) if rows.is_empty() => Ok(()),
                    (Piece::Int8(rows), Scoring::Int8(caution)) => {
                        targets::offer((list as u32, &rows), queries, &chosen, caution, shortlists)
                    }
                    _ => unreachable!("lists are read for their scoring"),
                }
            })
        })?;
        Ok(pairs)
    }
}
