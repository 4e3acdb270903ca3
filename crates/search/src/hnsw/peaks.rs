//! Under inner product, adds edges to the *peaks*: the long vectors that are the best answer to some query.
//!
//! Ordinary edges lead to the long vectors of a row's own cluster. Without edges between those of different
//! clusters, a walk that climbs the wrong cluster has no way on, and misses every true neighbour.

use super::graph::{Graph, Root};
use super::insert::offer_edge;
use super::node::{Link, Node, NodeId};
use super::prune::Pruner;
use super::ruler::Ruler;
use super::search::Horizon;
use super::walk::{Guide, Walk};
use crate::Result;
use crate::calibration::Trial;
use crate::job::Job;
use crate::query::Scored;
use crate::rows::{Row, Rows};

/// A peak chooses its edges among this many of the others,
const CANDIDATES: usize = 256;
/// and gives them one in this many of its places.
const PLACES_PER_EDGE: usize = 4;
/// A climb looks for this many nodes, and has failed if its best is not among as many true ones.
const CLIMB_RANK: usize = 4;
const LONGEST_CLIMB: usize = 500;

/// Links the peaks of the trial's queries to each other, and then the end of each failed climb to its peak.
pub fn link_peaks(graph: &Graph, ruler: &Ruler, root: &Root, trial: &Trial, job: &Job) -> Result<()> {
    let best =
        |query| trial.nearest(query).iter().take(CLIMB_RANK).map(|each| each.tid.0 as NodeId).collect();
    let truths: Vec<Vec<NodeId>> = (0..trial.queries.len()).map(best).collect();
    let mut peaks: Vec<NodeId> = truths.iter().filter_map(|truth| truth.first().copied()).collect();
    peaks.sort_unstable();
    peaks.dedup();
    let (rows, mut pruner) = (rows_of(graph, &peaks)?, Pruner::default());
    for (&peak, own) in peaks.iter().zip(rows.iter()) {
        job.host.poll();
        let link_to = ruler.links_from(own);
        let others = peaks.iter().zip(rows.iter()).filter(|(other, _)| **other != peak);
        let mut others: Vec<_> = others.map(|(id, row)| (link_to(*id, row), row)).collect();
        others.sort_unstable_by(|a, b| a.0.rank.total_cmp(&b.0.rank));
        let (links, others): (Vec<Link>, Vec<Row>) = others.into_iter().take(CANDIDATES).unzip();
        let chosen = pruner.choose(&graph.layout, &links, &others);
        for at in chosen.into_iter().take(graph.layout.degree / PLACES_PER_EDGE) {
            pin(graph, ruler, (peak, own), (links[at].target, others[at]))?;
        }
    }
    for (query, truth) in trial.queries.iter().zip(truths) {
        let mut climb = Climb { horizon: Horizon::new(CLIMB_RANK), best: None };
        let mut walk = Walk::from_top(graph, root, 0)?;
        walk.avoid(query.row().tid.0 as NodeId)?;
        walk.run(graph, query, &mut climb)?;
        if let Some((end, &peak)) = climb.best.map(|best| best.1).zip(truth.first())
            && !truth.contains(&end)
        {
            let rows = rows_of(graph, &[end, peak])?;
            pin(graph, ruler, (end, rows.get(0)), (peak, rows.get(1)))?;
        }
    }
    Ok(())
}

fn rows_of(graph: &Graph, nodes: &[NodeId]) -> Result<Rows> {
    let mut rows = Rows::from_records(graph.layout.stride, Vec::new());
    nodes.iter().try_for_each(|id| graph.read(*id, |node| rows.extend(node.record())))?;
    Ok(rows)
}

/// Pinned, since an insert would prune the edge for its rank.
fn pin(
    graph: &Graph,
    ruler: &Ruler,
    (source, from): (NodeId, Row),
    (target, to): (NodeId, Row),
) -> Result<()> {
    let edge = graph.layout.edge(from, to, Link { pinned: true, ..ruler.links_from(from)(target, to) });
    offer_edge(graph, source, &edge, to).map(drop)
}

struct Climb {
    horizon: Horizon,
    best: Option<Scored<NodeId>>,
}

impl Guide for Climb {
    fn wants(&mut self, estimate: f32, steps: usize) -> bool {
        estimate <= self.horizon.score() && steps < LONGEST_CLIMB
    }

    fn found(&mut self, id: NodeId, _: Node, score: f32) -> Result<()> {
        self.best = self.best.into_iter().chain([Scored::new(score, id)]).min();
        self.horizon.add(score)
    }
}
