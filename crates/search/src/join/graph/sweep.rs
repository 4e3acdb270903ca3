//! Takes the rows through the lists. Rows are numbered as they lie in the lists.

use super::block::Block;
use super::neighbours::Neighbours;
use crate::Result;
use crate::clusters::lists::Lists;
use crate::ivfpq::route::{Route, Router};
use crate::job::Job;
use crate::join::Report;
use crate::join::choices::Choices;
use crate::rows::{HEAD_BYTES, Row, Rows};
use crate::spool::ranges;
use crate::targets::Targets;
use std::borrow::Cow;
use std::ops::Range;
use std::time::Instant;

/// A piece of work has no more products of coordinates than this, so that a cancel is soon answered.
const MOST_PRODUCTS: usize = 1 << 31;

/// Adjacent rows.
pub struct Run<'a> {
    pub rows: Range<u32>,
    stride: usize,
    records: Cow<'a, [u8]>,
}

impl Run<'_> {
    #[inline]
    pub fn row(&self, row: u32) -> Row<'_> {
        Row::parse(&self.records[(row - self.rows.start) as usize * self.stride..][..self.stride])
    }

    pub fn width(&self) -> usize {
        self.stride - HEAD_BYTES
    }

    pub fn into_rows(self) -> Rows {
        Rows::from_records(self.stride, self.records.into_owned())
    }

    fn block(&self) -> Block {
        let mut block = Block::new(self.width());
        block.fill(self.rows.clone(), |row| self.row(row));
        block
    }
}

pub struct Sweeper<'a> {
    pub lists: &'a Lists<'a>,
    pub router: Router,
    pub sizes: Vec<u32>,
    job: &'a Job<'a>,
}

/// The lists that `route` reaches by `toll`, and on until they hold `fewest` rows, each with its toll.
pub fn stops<'a>(
    mut route: Route<'a>,
    sizes: &'a [u32],
    toll: f32,
    fewest: usize,
) -> impl Iterator<Item = (usize, f32)> {
    let mut rows = 0;
    std::iter::from_fn(move || {
        let stop = route.next(|list| sizes[list])?;
        let price = if rows < fewest { 0.0 } else { stop.toll };
        rows += sizes[stop.list] as usize;
        (price <= toll).then_some((stop.list, price))
    })
}

impl<'a> Sweeper<'a> {
    pub fn new(lists: &'a Lists, job: &'a Job) -> Sweeper<'a> {
        let sizes = (0..lists.centres.len()).map(|list| lists.range(list).len() as u32).collect();
        Sweeper { lists, router: Router::new(&lists.centres, false, 0.0), sizes, job }
    }

    pub fn run(&self, rows: Range<usize>) -> Result<Run<'a>> {
        let (stride, records) = (self.lists.rows.stride(), self.lists.rows.read(rows.clone())?);
        Ok(Run { rows: rows.start as u32..rows.end as u32, stride, records })
    }

    /// A list's rows, in pieces that suit a block.
    pub fn pieces(&self, list: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (rows, most) = (self.lists.range(list), Targets::capacity(self.lists.centres.width()));
        let step = rows.len().div_ceil(rows.len().div_ceil(most)).next_multiple_of(64);
        ranges(rows.len(), step).map(move |piece| rows.start + piece.start..rows.start + piece.end)
    }

    /// Compares each piece's rows with each other. The limits that this sets keep most later pairs out.
    pub fn compare_own_lists(&self, neighbours: &Neighbours) -> Result<()> {
        let pieces = (0..self.sizes.len()).flat_map(|list| self.pieces(list));
        self.job.for_each(pieces.map(|rows| self.run(rows)), |run| {
            run.map(|run| run.block().compare_members(|row| run.row(row), neighbours))
        })
    }

    /// Compares each row with the lists whose tolls are over `from` and up to `to`, using about `room` bytes.
    pub fn compare_near_lists(
        &self,
        from: f32,
        to: f32,
        neighbours: &Neighbours,
        room: usize,
        report: &mut Report,
    ) -> Result<()> {
        let (router, sizes, stride) = (&self.router, &self.sizes, self.lists.rows.stride());
        for chunk in ranges(self.lists.rows.len(), room * 7 / 8 / (stride + sizes.len() / 8 + 8)) {
            let (start, chunk) = (Instant::now(), self.run(chunk)?);
            let first = chunk.rows.start;
            let choices = Choices::of(chunk.rows.len(), sizes.len(), self.job, |members, take| {
                let rows: Vec<Row> = members.clone().map(|at| chunk.row(first + at as u32)).collect();
                router.for_rows(&rows, |at, route| {
                    let lists = stops(route, sizes, to, neighbours.depth + 1);
                    lists.filter(|stop| stop.1 > from).for_each(|(list, _)| take(members.start + at, list));
                })
            })?;
            report.spent("choose lists", start);

            let (start, mut takers) = (Instant::now(), Vec::new());
            let read = |submit: &mut dyn FnMut((Run<'a>, Vec<u32>))| {
                for list in 0..sizes.len() {
                    takers.clear();
                    choices.queries_of(list, &mut takers);
                    for piece in self.pieces(list) {
                        let outsiders = takers.iter().map(|at| first + at);
                        let visitors: Vec<u32> =
                            outsiders.filter(|row| !piece.contains(&(*row as usize))).collect();
                        report.compared += visitors.len() * piece.len();
                        for some in visitors.chunks(MOST_PRODUCTS / (piece.len() * stride)) {
                            submit((self.run(piece.clone())?, some.to_vec()));
                        }
                    }
                }
                Ok(())
            };
            self.job.feed(read, |(run, visitors)| {
                run.block().compare(&visitors, |row| chunk.row(row), neighbours);
                Ok(())
            })?;
            report.spent("compare codes", start);
        }
        Ok(())
    }
}
