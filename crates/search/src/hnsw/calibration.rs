//! Which toll reaches a recall, measured by searching for some of the graph's own nodes without them.

use super::graph::{Graph, Root};
use super::node::{Node, NodeId, pointing_at};
use super::peaks::link_peaks;
use super::ruler::Ruler;
use super::search::{HIGHEST_TOLL, Horizon, most_steps, reach};
use super::walk::{Guide, Walk};
use crate::Result;
use crate::calibration::{RANKS, Tolls, Trial};
use crate::codec::Codec;
use crate::job::{Job, Phase};
use crate::query::Query;
use crate::rows::Rows;
use crate::shortlist::Entry;
use crate::targets::Targets;
use vector_ann_kernels::rotation::mix;

/// A smaller graph is searched exactly, which is as quick.
pub const MIN_NODES: u32 = 1000;
/// Every query tries the first few `RANKS`, and one in `DEEP_ONE_IN` all of them, which takes longer.
const SHALLOW_RANKS: usize = 3;
const DEEP_ONE_IN: usize = 8;
/// A walk is cut off here, and what it has not found is taken to cost twice the toll that it had reached.
const LONGEST_WALK: usize = 6000;
/// If such walks miss more than this share, the rest may lie where no walk goes, and only a sweep finds them.
const MOST_GUESSED: f32 = 0.03;

/// Follows one walk as searches for each of `RANKS` would.
struct Examiner<'a> {
    query: &'a Query,
    zero: f32,
    truth: &'a [Entry],
    /// The true neighbours and their ranks, sorted.
    ranks: Vec<(NodeId, usize)>,
    searches: Vec<Attempt>,
    most_steps: usize,
}

struct Attempt {
    horizon: Horizon,
    /// The highest toll so far.
    paid: f32,
    wanted: usize,
    tolls: Vec<f32>,
}

impl Guide for Examiner<'_> {
    const LOOKS_AHEAD: bool = false;

    fn wants(&mut self, estimate: f32, steps: usize) -> bool {
        let mut goes_on = false;
        for search in self.searches.iter_mut().filter(|search| search.tolls.len() < search.wanted) {
            search.paid = search.paid.max(search.horizon.toll(estimate, self.zero, steps));
            goes_on = steps < self.most_steps;
        }
        goes_on
    }

    fn found(&mut self, id: NodeId, node: Node, score: f32) -> Result<()> {
        let rank =
            self.ranks.binary_search_by_key(&id, |each| each.0).map_or(usize::MAX, |at| self.ranks[at].1);
        let most = reach(self.query, node, score).1;
        for search in self.searches.iter_mut().filter(|search| search.tolls.len() < search.wanted) {
            // A node that ties with the last true neighbour is as good.
            if rank < search.wanted || score == self.truth[search.wanted - 1].score {
                search.tolls.push(search.paid);
            }
            search.horizon.add(most)?;
        }
        Ok(())
    }
}

/// Compares some nodes with all. Pointers in the result are the nodes' numbers.
///
/// Each of `parts` makes a trial: of so many queries in each `DEEP_ONE_IN`, for the first so many `RANKS`.
fn prepare<const N: usize>(
    graph: &Graph,
    codec: &Codec,
    nodes: u32,
    seed: u64,
    parts: [(usize, usize); N],
    job: &Job,
) -> Result<([Trial; N], usize)> {
    let (count, mut seen) = (Trial::size(codec, job).min(nodes as usize / 8), 0);
    let mut sample: Vec<(u64, NodeId)> = Vec::new();
    let least = (u64::MAX / nodes as u64).saturating_mul(2 * count as u64);
    graph.for_each_slot(|id, node| {
        seen += node.holds_rows() as usize;
        sample
            .extend(Some((mix(seed, id as u64), id)).filter(|(hash, _)| node.holds_rows() && *hash <= least));
        Ok(())
    })?;
    sample.sort_unstable();
    let mut rows = Rows::new(codec.width());
    for (_, id) in sample.into_iter().take(count) {
        graph.read(id, |node| rows.extend(&pointing_at(id, node.record())))?;
    }
    let mut taken = 0;
    let trials = parts.map(|(share, ranks)| {
        let [start, end] = [taken, taken + share].map(|shares| rows.len() * shares / DEEP_ONE_IN);
        taken += share;
        let rows = Rows::from_records(rows.stride(), rows.records(start..end).to_vec());
        Trial::to_depth(codec, rows, RANKS[ranks - 1] as usize)
    });
    let (blocks, capacity) = (graph.blocks(), Targets::capacity(codec.width()));
    let read = |submit: &mut dyn FnMut(Rows)| {
        let mut rows = Rows::new(codec.width());
        for block in blocks.clone() {
            graph.read_block(block, |id, node| match node.holds_rows() {
                true => rows.extend(&pointing_at(id, node.record())),
                false => Ok(()),
            })?;
            if rows.len() >= capacity || block + 1 == blocks.end {
                job.host.progress(Phase::Calibrating, block as usize, blocks.end as usize);
                submit(std::mem::replace(&mut rows, Rows::new(codec.width())));
            }
        }
        Ok(())
    };
    job.feed(read, |rows| trials.iter().try_for_each(|trial| trial.compare_rows(&rows)))?;
    Ok((trials, seen))
}

pub fn calibrate(graph: &Graph, codec: &Codec, job: &Job) -> Result<()> {
    let root = Root::read(graph.store)?;
    let mut tolls: [Vec<f32>; RANKS.len()] = Default::default();
    let (mut nodes, mut guessed) = (0, [const { Vec::new() }; RANKS.len()]);
    if root.nodes >= MIN_NODES {
        let ruler = Ruler::new(codec);
        if ruler.is_by_product() {
            // Other queries than those that measure the recall, whose answers would be found too easily.
            let ([trial], _) = prepare(graph, codec, root.nodes, 4, [(DEEP_ONE_IN, SHALLOW_RANKS)], job)?;
            link_peaks(graph, &ruler, &root, &trial, job)?;
        }
        let parts = [(1, RANKS.len()), (DEEP_ONE_IN - 1, SHALLOW_RANKS)];
        let trials;
        (trials, nodes) = prepare(graph, codec, root.nodes, 3, parts, job)?;
        let most_steps = most_steps(root.nodes as usize);
        let queries = trials.iter().zip(parts).flat_map(|(trial, (_, ranks))| {
            trial
                .queries
                .iter()
                .enumerate()
                .map(move |(at, query)| (query, trial.nearest(at), &RANKS[..ranks]))
        });
        for (query, truth, ranks) in queries {
            let attempt = |rank: &f32| {
                let wanted = truth.len().min(*rank as usize);
                Attempt { horizon: Horizon::new(*rank as usize), paid: 0.0, wanted, tolls: Vec::new() }
            };
            let mut examiner = Examiner {
                query,
                zero: query.gauge.score(0.0),
                truth: &truth,
                ranks: truth.iter().enumerate().map(|(rank, entry)| (entry.tid.0 as NodeId, rank)).collect(),
                searches: ranks.iter().map(attempt).collect(),
                most_steps: most_steps.min(LONGEST_WALK * if graph.layout.is_coded() { 1 } else { 4 }),
            };
            examiner.ranks.sort_unstable();
            let mut walk = Walk::from_top(graph, &root, 0)?;
            walk.avoid(query.row().tid.0 as NodeId)?;
            walk.run(graph, query, &mut examiner)?;
            let gave_up = walk.steps >= most_steps || walk.is_exhausted();
            for ((all, guessed), mut search) in tolls.iter_mut().zip(&mut guessed).zip(examiner.searches) {
                let unfound = match (gave_up, graph.layout.is_coded()) {
                    (false, _) => 2.0 * search.paid,
                    // A real search would have turned to the sweep by now, which finds everything.
                    (true, true) => search.paid,
                    // Such a walk costs half a sweep, and a graph that has grown would stop just short of it.
                    (true, false) => HIGHEST_TOLL,
                };
                if !gave_up {
                    guessed.extend(all.len() + search.tolls.len()..all.len() + search.wanted);
                }
                search.tolls.resize(search.wanted, unfound);
                all.extend(search.tolls);
            }
        }
    }
    for (all, guessed) in tolls.iter_mut().zip(guessed) {
        if guessed.len() as f32 > MOST_GUESSED * all.len() as f32 {
            guessed.into_iter().for_each(|at| all[at] = HIGHEST_TOLL);
        }
    }
    let calibrated = if tolls[0].is_empty() { 0 } else { nodes as u32 };
    let tolls = Tolls::of(tolls);
    graph.edit_root(|now| {
        (now.tolls, now.calibrated, now.changed) =
            (tolls, calibrated, now.changed.saturating_sub(root.changed))
    })
}
