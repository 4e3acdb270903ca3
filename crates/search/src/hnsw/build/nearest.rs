//! Finds each row's nearest among the rows of its nearest lists.

use super::Layer;
use super::gather::Task;
use crate::Result;
use crate::hnsw::node::Link;
use crate::hnsw::sketch;
use crate::job::Job;
use crate::rows::{HEAD_BYTES, Row, Rows};
use crate::space::Space;
use crate::spool::ranges;
use std::ops::Range;
use vector_ann_kernels::panel::Panel;
use vector_ann_kernels::select::sortable;

/// Rows made ready to be compared with many others.
pub enum Batch {
    /// Their sketches.
    Panel(Panel),
    Plain(Space, Rows),
}

impl Batch {
    pub fn new(space: Space, rows: Rows) -> Batch {
        if space != Space::Rotated {
            return Batch::Plain(space, rows);
        }
        Batch::of_sketches(&rows, sketch::width(rows.width()))
    }

    /// The rows may be sketches already.
    pub fn of_sketches(rows: &Rows, width: usize) -> Batch {
        Batch::favouring(rows, width, |_| 0.0)
    }

    fn favouring(rows: &Rows, width: usize, favour: impl Fn(Row) -> f32) -> Batch {
        let mut panel = Panel::new(width, rows.len());
        panel.extend(rows.iter().map(|row| {
            let sketch = sketch::of(row, width);
            (sketch.code, sketch.scale, sketch.norm_squared - favour(row))
        }));
        Batch::Panel(panel)
    }

    /// Offers the batch's rows, numbered from `first`, to the `chosen` of `records`.
    fn offer(&self, first: usize, records: &[u8], chosen: &[u32], best: &mut Best) {
        let stride = records.len() / best.limits.len();
        let row = |at: &u32| Row::parse(&records[*at as usize * stride..][..stride]);
        match self {
            Batch::Panel(panel) => {
                let width = sketch::width(stride - HEAD_BYTES);
                let probe = |at: &u32| sketch::cut(row(at), width).probe(best.limits[*at as usize]);
                let mut probes: Vec<_> = chosen.iter().map(probe).collect();
                panel.scan(&mut probes, &mut |probe, other, score| {
                    best.add(chosen[probe] as usize, first + other, score)
                });
            }
            Batch::Plain(space, others) => {
                let mut scores = vec![0.0; others.len()];
                for at in chosen {
                    space.separations(row(at), others, &mut scores);
                    let (at, mut limit) = (*at as usize, best.limits[*at as usize]);
                    for (number, score) in (first..).zip(&scores) {
                        if *score <= limit {
                            limit = best.add(at, number, *score);
                        }
                    }
                }
            }
        }
    }

    fn nearest(&self, records: &[u8], stride: usize, count: usize) -> Best {
        let everyone: Vec<u32> = (0..(records.len() / stride) as u32).collect();
        let mut best = Best::new(everyone.len(), count);
        self.offer(0, records, &everyone, &mut best);
        best
    }

    /// The nearest of the batch's rows to each record.
    pub fn assign(&self, records: &[u8], stride: usize, job: &Job) -> Result<Vec<u32>> {
        let nearest = |records: &[u8]| {
            let mut best = self.nearest(records, stride, 1);
            Ok((0..best.limits.len())
                .map(|at| best.of(at).next().map_or(0, |nearest| nearest.0))
                .collect::<Vec<_>>())
        };
        Ok(job.map(records.chunks(96 * stride), nearest)?.concat())
    }
}

/// For each of some rows, the `count` best of the others offered. It gathers twice as many before it selects.
struct Best {
    count: usize,
    /// A score that sorts as an integer, above the other row's number.
    keys: Vec<i64>,
    lens: Vec<u32>,
    limits: Vec<f32>,
}

impl Best {
    fn new(rows: usize, count: usize) -> Best {
        Best {
            count,
            keys: vec![0; rows * 2 * count],
            lens: vec![0; rows],
            limits: vec![f32::INFINITY; rows],
        }
    }

    fn score(key: i64) -> f32 {
        f32::from_bits(sortable((key >> 32) as i32) as u32)
    }

    /// Returns the row's new limit.
    #[inline]
    fn add(&mut self, row: usize, other: usize, score: f32) -> f32 {
        let (keys, len) = (&mut self.keys[row * 2 * self.count..][..2 * self.count], &mut self.lens[row]);
        keys[*len as usize] = (sortable(score.to_bits() as i32) as i64) << 32 | other as i64;
        *len += 1;
        if *len as usize == keys.len() {
            self.limits[row] = Best::score(*keys.select_nth_unstable(self.count - 1).1).next_down();
            *len = self.count as u32;
        }
        self.limits[row]
    }

    /// A row's best, nearest first.
    fn of(&mut self, row: usize) -> impl Iterator<Item = (u32, f32)> {
        let keys = &mut self.keys[row * 2 * self.count..][..self.lens[row] as usize];
        keys.sort_unstable();
        keys.iter().take(self.count).map(|key| (*key as u32, Best::score(*key)))
    }
}

/// Some adjacent rows, which one thread looks after.
pub struct Seekers<'a> {
    first: usize,
    records: &'a [u8],
    /// Lists, each with the rows that want it.
    wishes: Vec<(usize, Vec<u32>)>,
    best: Best,
}

impl Layer<'_> {
    fn probes(&self) -> usize {
        self.candidates * 3 / 8
    }

    /// How many rows [`Layer::nearest`] may take at a time.
    pub fn chunk_rows(&self) -> usize {
        let row_bytes = self.lists.rows.stride() + 16 * self.candidates + 6 * self.probes() + 32;
        (self.memory / 6 / row_bytes).min(1 << 17)
    }

    /// The candidates of the rows in `chunk`, whose records are given, nearest first.
    pub fn nearest<'a>(
        &self,
        chunk: Range<usize>,
        records: &'a [u8],
        centres: &Batch,
    ) -> Result<Vec<Seekers<'a>>> {
        let (job, stride, space) = (self.job, self.lists.rows.stride(), self.graph.layout.space);
        // The more rows in a group, the more of them want each list while it is in the cache.
        let step = match self.graph.layout.is_coded() {
            true => (chunk.len() / (4 * job.threads())).clamp(256, 4096).min((1 << 22) / stride),
            false => ((1 << 19) / stride).clamp(24, 256),
        };
        let (probes, candidates, ruler) = (self.probes(), self.candidates, &self.ruler);
        let part = |rows: Range<usize>| {
            let homes: Vec<usize> = rows.clone().map(|row| self.lists.list_of(chunk.start + row)).collect();
            (chunk.start + rows.start, &records[rows.start * stride..rows.end * stride], homes)
        };
        let mut groups = job.map(ranges(chunk.len(), step).map(part), |(first, records, homes)| {
            Ok(Seekers::new(first, records, centres, &homes, probes, candidates))
        })?;

        let mut wanted: Vec<usize> =
            groups.iter().flat_map(|group| group.wishes.iter().map(|wish| wish.0)).collect();
        // The chunk's own lists first: the limits that they set keep most later rows out.
        let own = self.lists.list_of(chunk.start)..=self.lists.list_of(chunk.end - 1);
        wanted.sort_unstable_by_key(|list| (!own.contains(list), *list));
        wanted.dedup();
        let mut wanted = wanted.into_iter().peekable();
        while wanted.peek().is_some() {
            let (mut loaded, mut bytes) = (Vec::new(), 0);
            while let Some(list) = wanted.next_if(|_| bytes <= self.memory / 8) {
                let rows = self.lists.range(list);
                bytes += rows.len().next_multiple_of(16) * stride;
                loaded.push((list, rows.start, self.lists.rows.read(rows)?));
            }
            let mut batches = job.map(loaded, |(list, first, records)| {
                let rows = Rows::from_records(stride, records.into_owned());
                let batch = match ruler.is_by_product() {
                    true => Batch::favouring(&rows, sketch::width(rows.width()), |row| ruler.favour(row)),
                    false => Batch::new(space, rows),
                };
                Ok((list, first, batch))
            })?;
            batches.sort_unstable_by_key(|batch| batch.0);
            job.for_each(&mut groups, |group| {
                for (list, chosen) in &group.wishes {
                    if let Ok(at) = batches.binary_search_by_key(list, |batch| batch.0) {
                        batches[at].2.offer(batches[at].1, group.records, chosen, &mut group.best);
                    }
                }
                Ok(())
            })?;
        }
        Ok(groups)
    }
}

impl<'a> Seekers<'a> {
    fn new(
        first: usize,
        records: &'a [u8],
        centres: &Batch,
        homes: &[usize],
        probes: usize,
        count: usize,
    ) -> Seekers<'a> {
        let mut near = centres.nearest(records, records.len() / homes.len(), probes);
        let mut pairs: Vec<u64> = Vec::with_capacity(homes.len() * (probes + 1));
        for (at, home) in homes.iter().enumerate() {
            // Each row's own list comes before any that it only visits.
            let others = near.of(at).map(|(list, _)| list as u64).filter(|list| *list != *home as u64);
            pairs.extend(
                others
                    .map(|list| 1 << 62 | list << 32)
                    .chain([(*home as u64) << 32])
                    .map(|list| list | at as u64),
            );
        }
        pairs.sort_unstable();
        let wish =
            |same: &[u64]| ((same[0] << 2 >> 34) as usize, same.iter().map(|pair| *pair as u32).collect());
        let mut wishes: Vec<(usize, Vec<u32>)> =
            pairs.chunk_by(|a, b| a >> 32 == b >> 32).map(wish).collect();
        let own = homes[homes.len() - 1] - homes[0] + 1;
        wishes[own..].sort_by_key(|wish| std::cmp::Reverse(wish.1.len()));
        // One more, since a row finds itself.
        Seekers { first, records, wishes, best: Best::new(homes.len(), count + 1) }
    }

    /// The rows' candidates, in tasks of `step` rows.
    pub fn into_tasks(mut self, space: Space, step: usize) -> Vec<Task> {
        let stride = self.records.len() / self.best.limits.len();
        let tasks = ranges(self.best.limits.len(), step).map(|rows| {
            let first = self.first + rows.start;
            let links = |at: usize| {
                // The matrix product leaves out a row's own norm.
                let own = if space == Space::Rotated {
                    let row = Row::parse(&self.records[at * stride..][..stride]);
                    sketch::of(row, sketch::width(row.code.len())).norm_squared
                } else {
                    0.0
                };
                let others = self.best.of(at).filter(|(other, _)| *other as usize != self.first + at);
                others.map(|(target, score)| Link::of_length(target, (score + own).max(0.0))).collect()
            };
            Task { first, links: rows.map(links).collect() }
        });
        tasks.collect()
    }
}
