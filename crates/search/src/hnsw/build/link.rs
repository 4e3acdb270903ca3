//! Turns each node's nearest into edges, both ways.

use super::Layer;
use super::gather::{Gathered, Task};
use crate::Result;
use crate::clusters::centres::Router;
use crate::clusters::sketch;
use crate::error::filled;
use crate::hnsw::LAYER_RATIO;
use crate::hnsw::node::{Edge, Layout, Link, NodeId};
use crate::hnsw::prune::Pruner;
use crate::hnsw::ruler::Ruler;
use crate::job::Phase;
use crate::query::Scored;
use crate::rows::{HEAD_BYTES, Row};
use crate::spool::{Grouped, Spool, ranges};
use vector_ann_kernels::rotation::mix;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Edges back are sorted into groups of this many tasks.
const GROUP_TASKS: usize = 16;
const NONE: u32 = u32::MAX;
const PINNED: f32 = f32::NEG_INFINITY;
/// How far ahead of their use records are asked for.
const PREFETCHED_BYTES: usize = 3000;

/// Asks node `from` for an edge.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    from: u32,
    to: u32,
    /// [`PINNED`] for a pinned edge.
    rank: f32,
}

/// What the first pass leaves for the second.
struct Draft<'a> {
    /// The targets that each node chose.
    choices: Spool<'a>,
    requests: Spool<'a>,
    roots: Vec<u32>,
}

impl<'a> Layer<'a> {
    /// Gives `finish` what `work` makes of each task, whose candidates are the edges that were chosen either
    /// way. With `anchors`, it pins an edge to every node but those that it returns.
    pub fn link<R: Send>(
        &self,
        anchors: bool,
        work: impl Fn(Task, &Gathered) -> R + Sync,
        finish: impl FnMut(R) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let Draft { choices, requests, roots } = self.draft(anchors)?;
        let (layout, count, step) = (self.graph.layout, self.lists.rows.len(), self.task_rows());
        let group_rows = (step * GROUP_TASKS).max(count >> 14).next_multiple_of(step);
        let parse = |bytes: &[u8]| Request::read_from_bytes(bytes).expect("a whole request");
        let run_bytes = (requests.len() * size_of::<Request>() / 64).max(4 << 20).min(self.memory / 8);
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
                        |Request { from, to, rank }| {
                            let link = Link { target: to, rank, pinned: rank == PINNED, ..Link::EMPTY };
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
        self.run(ranges(count, step).map(task), |task, gathered| Ok(work(task, gathered)), finish)?;
        Ok(roots)
    }

    fn draft(&self, anchors: bool) -> Result<Draft<'a>> {
        let (layout, count, job) = (self.graph.layout, self.lists.rows.len(), self.job);
        let mut draft = Draft {
            choices: Spool::new(job.host, 4 * layout.degree, self.memory / 32),
            requests: Spool::new(job.host, size_of::<Request>(), self.memory / 16),
            roots: Vec::new(),
        };
        let (mut children, seniority) = (filled(0u8, count)?, |node: u32| mix(count as u64, node as u64));
        let mut youngest = filled(NONE, if anchors { count } else { 0 })?;
        let (router, step) = (Router::new(layout.space, &self.lists.centres), self.task_rows());
        for chunk in ranges(count, self.chunk_rows()) {
            job.host.progress(Phase::Linking, chunk.start, count);
            let records = self.lists.rows.read(chunk.clone())?;
            let tasks = job.map(self.nearest(chunk, &records, &router)?, |party| {
                Ok(party.into_tasks(layout.space, step))
            })?;
            let ruler = &self.ruler;
            let prune = |mut task: Task, gathered: &Gathered| {
                let mut pruner = Pruner::default();
                for (node, links) in
                    (task.first as u32..).zip(&mut task.links).filter(|_| ruler.is_by_product())
                {
                    measure(&layout, ruler, node, links, gathered);
                }
                let choose = |links: &Vec<Link>| pruner.choose(&layout, links, &rows_of(links, gathered));
                Ok((task.links.iter().map(choose).collect::<Vec<_>>(), task))
            };
            self.run(tasks.into_iter().flatten().map(Ok), prune, |(choices, mut task)| {
                let (mut words, mut requests) = (Vec::new(), Vec::new());
                for ((node, links), choice) in (task.first as u32..).zip(&mut task.links).zip(choices) {
                    let kept = choice.iter().map(|at| links[*at].target).chain(std::iter::repeat(NONE));
                    words.extend(kept.take(layout.degree));
                    let request =
                        |link: &Link| Request { from: link.target, to: node, rank: link.back_to(node).rank };
                    requests.extend(choice.iter().map(|at| request(&links[*at])));
                    if !anchors {
                        continue;
                    }
                    // By length, which spares the long rows: every search passes through them.
                    if ruler.is_by_product() {
                        links.sort_unstable_by_key(|link| link.length.to_bits());
                    }
                    let seniors = || {
                        links
                            .iter()
                            .take(LAYER_RATIO - 1)
                            .filter(|link| seniority(link.target) < seniority(node))
                    };
                    let has_room = |parent: u32| {
                        children
                            .get(parent as usize)
                            .is_some_and(|count| (*count as usize) < layout.max_pinned())
                    };
                    // Where all the seniors are full, as hubs are, the last node that one of them took stands in.
                    let parent = seniors()
                        .map(|link| (link, link.target))
                        .chain(seniors().map(|link| (link, youngest[link.target as usize])))
                        .find(|(_, parent)| has_room(*parent));
                    match parent {
                        Some((senior, parent)) => {
                            children[parent as usize] += 1;
                            youngest[senior.target as usize] = node;
                            requests.push(Request { from: parent, to: node, rank: PINNED });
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
    let records = links.iter().map(|link| gathered.record(link.target));
    let sketched = |record: &'a [u8]| &record[..HEAD_BYTES + sketch::width(record.len() - HEAD_BYTES)];
    records.clone().map(sketched).for_each(vector_ann_kernels::prefetch);
    records.map(Row::parse).collect()
}

/// Sorts a node's links by their true ranks.
fn measure(layout: &Layout, ruler: &Ruler, node: u32, links: &mut [Link], gathered: &Gathered) {
    let link_to = ruler.links_from(Row::parse(gathered.record(node)));
    let ahead = PREFETCHED_BYTES.div_ceil(layout.stride);
    for at in 0..links.len() + ahead {
        links.get(at).inspect(|later| vector_ann_kernels::prefetch(gathered.record(later.target)));
        if let Some(link) = at.checked_sub(ahead).map(|at| &mut links[at]) {
            *link = Link {
                pinned: link.pinned,
                ..link_to(link.target, Row::parse(gathered.record(link.target)))
            };
        }
    }
    links.sort_unstable_by_key(|link| Scored::new(link.rank, ()));
}

/// A node's candidates: the edges asked of it and its own choices, some of them twice.
fn merge(layout: &Layout, choices: &[u8], asked: &mut Vec<Link>) -> Vec<Link> {
    // A hub is asked by thousands.
    if asked.len() > 2 * layout.degree {
        asked.select_nth_unstable_by_key(2 * layout.degree, |link| Scored::new(link.rank, ()));
        asked.truncate(2 * layout.degree);
    }
    let chosen =
        choices.as_chunks().0.iter().map(|word| u32::from_ne_bytes(*word)).filter(|target| *target != NONE);
    let mut links = Vec::with_capacity(asked.len() + layout.degree);
    links.append(asked);
    links.extend(chosen.map(|target| Link { target, ..Link::EMPTY }));
    links
}

/// Each of a task's nodes and its edges. `id` tells where the node with a number is.
pub fn edges_of(
    layout: &Layout,
    ruler: &Ruler,
    task: Task,
    gathered: &Gathered,
    id: impl Fn(u32) -> NodeId,
) -> impl Iterator<Item = (u32, Vec<Edge>)> {
    let mut pruner = Pruner::default();
    (task.first as u32..).zip(task.links).map(move |(node, mut links)| {
        links.sort_unstable_by_key(|link| (link.target as u64) << 1 | !link.pinned as u64);
        links.dedup_by_key(|link| link.target);
        let own = Row::parse(gathered.record(node));
        measure(layout, ruler, node, &mut links, gathered);
        let rows: Vec<Row> = links.iter().map(|link| Row::parse(gathered.record(link.target))).collect();
        let kept = match links.len() > layout.degree {
            true => pruner.choose(layout, &links, &rows),
            false => (0..links.len()).collect(),
        };
        let edge = |at: usize| layout.edge(own, rows[at], Link { target: id(links[at].target), ..links[at] });
        (node, kept.into_iter().map(edge).collect())
    })
}
