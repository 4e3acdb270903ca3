//! Turns each node's nearest into edges, both ways, and writes the layer.

use super::gather::{Gathered, Task};
use super::nearest::Batch;
use super::{Layer, id_of};
use crate::error::filled;
use crate::hnsw::LAYER_RATIO;
use crate::hnsw::node::{Layout, Link};
use crate::hnsw::prune::Pruner;
use crate::job::Phase;
use crate::rows::Row;
use crate::spool::{Grouped, Spool, ranges};
use crate::store::{BODY_BYTES, Block};
use crate::{Result, Tid};
use vector_ann_kernels::rotation::mix;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Edges back are sorted into groups of this many tasks.
const GROUP_TASKS: usize = 16;
const NONE: u32 = u32::MAX;

/// Asks node `from` for an edge.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    from: u32,
    to: u32,
    /// Negative for a pinned edge.
    length: f32,
}

/// What the first pass leaves for the second.
struct Draft<'a> {
    /// The targets that each node chose.
    choices: Spool<'a>,
    requests: Spool<'a>,
    roots: Vec<u32>,
}

impl<'a> Layer<'a> {
    /// Returns the records of the next layer, each pointing at its node in this one.
    pub fn link(&self) -> Result<Spool<'a>> {
        let Draft { choices, requests, roots } = self.draft()?;
        let (layout, count, step) = (self.graph.layout, self.lists.rows.len(), self.task_rows());
        let group_rows = (step * GROUP_TASKS).max(count >> 14).next_multiple_of(step);
        let parse = |bytes: &[u8]| Request::read_from_bytes(bytes).expect("a whole request");
        let run_bytes = (requests.len() * size_of::<Request>() / 64).max(4 << 20).min(self.memory / 4);
        let requests = Grouped::new(requests, count.div_ceil(group_rows), run_bytes, self.job, |run| {
            Ok(run
                .chunks_exact(size_of::<Request>())
                .map(|each| parse(each).from / group_rows as u32)
                .collect())
        })?;

        let mut asked: Vec<Vec<Link>> = Vec::new();
        let task = |rows: std::ops::Range<usize>| {
            self.job.host.progress(Phase::Writing, rows.start, count);
            if rows.start.is_multiple_of(group_rows) {
                asked.resize_with(group_rows, Vec::new);
                requests.read(rows.start / group_rows, |piece| {
                    piece.chunks_exact(size_of::<Request>()).map(parse).try_for_each(
                        |Request { from, to, length }| {
                            let link =
                                Link { target: to, length: length.abs(), pinned: length.is_sign_negative() };
                            crate::error::push(&mut asked[from as usize % group_rows], link)
                        },
                    )
                })?;
            }
            let mut task = Task { first: rows.start, links: Vec::new() };
            for (row, choice) in rows.clone().zip(choices.read(rows)?.chunks_exact(choices.stride())) {
                task.links.push(merge(&layout, choice, &mut asked[row % group_rows]));
            }
            Ok(task)
        };
        let (first_block, level) = (self.first_block, self.level);
        let write =
            |task: Task, gathered: &Gathered| Ok(pages_of(&layout, first_block, level, task, gathered));
        self.run(ranges(count, step).map(task), write, |(block, bytes)| {
            self.graph.put(block, &bytes);
            Ok(())
        })?;

        let mut above = Spool::new(self.job.host, layout.stride, self.memory / 4);
        for root in roots {
            let mut record = self.lists.rows.read(root as usize..root as usize + 1)?.into_owned();
            record[..Tid::BYTES].copy_from_slice(&Tid(id_of(&layout, first_block, root) as u64).to_bytes());
            above.extend(&record)?;
        }
        Ok(above)
    }

    fn draft(&self) -> Result<Draft<'a>> {
        let (layout, count, job) = (self.graph.layout, self.lists.rows.len(), self.job);
        let mut draft = Draft {
            choices: Spool::new(job.host, 4 * layout.degree, self.memory / 16),
            requests: Spool::new(job.host, size_of::<Request>(), self.memory / 16),
            roots: Vec::new(),
        };
        let (mut children, seniority) =
            (filled(0u8, count)?, |node: u32| mix(self.level as u64, node as u64));
        let (centres, step) = (Batch::new(layout.space, self.lists.centres.clone()), self.task_rows());
        for chunk in ranges(count, self.chunk_rows()) {
            job.host.progress(Phase::Linking, chunk.start, count);
            let records = self.lists.rows.read(chunk.clone())?;
            let tasks = job.map(self.nearest(chunk, &records, &centres)?, |group| {
                Ok(group.into_tasks(layout.space, step))
            })?;
            let prune = |task: Task, gathered: &Gathered| {
                let mut pruner = Pruner::default();
                let choose = |links: &Vec<Link>| pruner.choose(&layout, links, &rows_of(links, gathered));
                Ok((task.links.iter().map(choose).collect::<Vec<_>>(), task))
            };
            self.run(tasks.into_iter().flatten().map(Ok), prune, |(choices, task)| {
                let (mut words, mut requests) = (Vec::new(), Vec::new());
                for ((node, links), choice) in (task.first as u32..).zip(&task.links).zip(choices) {
                    let kept = choice.kept.iter().map(|at| links[*at].target).chain(std::iter::repeat(NONE));
                    words.extend(kept.take(layout.degree));
                    let request = |link: &Link, length| Request { from: link.target, to: node, length };
                    requests
                        .extend(choice.kept.iter().map(|at| request(&links[*at], links[*at].length.abs())));
                    let parent = links.iter().take(LAYER_RATIO - 1).find(|link| {
                        seniority(link.target) < seniority(node)
                            && (children[link.target as usize] as usize) < layout.max_pinned()
                    });
                    match parent {
                        Some(parent) => {
                            children[parent.target as usize] += 1;
                            requests.push(request(parent, -parent.length.abs()));
                        }
                        None => crate::error::push(&mut draft.roots, node)?,
                    }
                }
                draft.choices.extend(words.as_bytes())?;
                draft.requests.extend(requests.as_bytes())
            })?;
        }
        Ok(draft)
    }
}

fn rows_of<'a>(links: &[Link], gathered: &'a Gathered) -> Vec<Row<'a>> {
    links.iter().for_each(|link| vector_ann_kernels::prefetch(&gathered.record(link.target)[..32]));
    links.iter().map(|link| Row::parse(gathered.record(link.target))).collect()
}

/// A node's candidates: the edges asked of it and its own choices.
fn merge(layout: &Layout, choices: &[u8], asked: &mut Vec<Link>) -> Vec<Link> {
    // A hub is asked by thousands.
    if asked.len() > 2 * layout.degree {
        asked.select_nth_unstable_by_key(2 * layout.degree, |link| (!link.pinned, link.length.to_bits()));
        asked.truncate(2 * layout.degree);
    }
    let chosen =
        choices.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).filter(|target| *target != NONE);
    let mut links: Vec<Link> =
        asked.drain(..).chain(chosen.map(|target| Link { target, ..Link::EMPTY })).collect();
    links.sort_unstable_by_key(|link| (link.target as u64) << 1 | !link.pinned as u64);
    links.dedup_by_key(|link| link.target);
    links
}

/// The first page of a task's nodes, and the bodies of their pages.
fn pages_of(
    layout: &Layout,
    first_block: Block,
    level: u8,
    task: Task,
    gathered: &Gathered,
) -> (Block, Vec<u8>) {
    let mut bytes = vec![0; task.links.len().div_ceil(layout.per_page) * layout.span * BODY_BYTES];
    let (id, mut pruner) = (|number| id_of(layout, first_block, number), Pruner::default());
    let start = layout.locate(id(task.first as u32)).0;
    for (node, mut links) in (task.first as u32..).zip(task.links) {
        let (record, own) = (gathered.record(node), Row::parse(gathered.record(node)));
        for (row, link) in rows_of(&links, gathered).into_iter().zip(&mut links) {
            link.length = layout.space.separation(own, row);
        }
        links.sort_unstable_by_key(|link| link.length.to_bits());
        let rows = rows_of(&links, gathered);
        let kept = match links.len() > layout.degree {
            true => pruner.choose(layout, &links, &rows).kept,
            false => (0..links.len()).collect(),
        };
        let edges = kept.into_iter().map(|at| {
            let mut edge = layout.edge(own, rows[at], id(links[at].target), links[at].length);
            edge.link.pinned = links[at].pinned;
            edge
        });
        let (block, slot) = layout.locate(id(node));
        layout.write(&mut bytes[(block - start) as usize * BODY_BYTES + slot.start..], level, record, edges);
    }
    (start, bytes)
}
