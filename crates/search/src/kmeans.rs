//! k-means on int8 codes.

use crate::error::filled;
use crate::job::{Job, Phase};
use crate::rows::{Row, Rows, permute};
use crate::spool::Spool;
use crate::{Result, Tid};
use vector_ann_kernels::panel::Panel;
use vector_ann_kernels::{exact, int8};

/// Rounds, and the rows for each centroid that they look at: the early rounds need few.
const SCHEDULE: [(usize, usize); 2] = [(8, 40), (4, SAMPLE_PER_CENTROID)];
pub const SAMPLE_PER_CENTROID: usize = 200;

/// Up to `count` of the rows that `admits` takes, which is most, in random order.
pub fn sample_of(rows: &Spool, count: usize, admits: fn(Tid) -> bool, job: &Job) -> Result<Rows> {
    let (mut rng, stride) = (fastrand::Rng::with_seed(0), rows.stride());
    let (mut sample, mut left) = (Rows::from_records(stride, Vec::new()), rows.len());
    let mut wanted = left.min(count + count / 16);
    sample.reserve(wanted)?;
    for range in rows.ranges(1 << 20) {
        job.host.poll();
        for record in rows.read(range)?.chunks_exact(stride) {
            if rng.usize(..left) < wanted {
                wanted -= 1;
                if admits(Tid::read(record)) {
                    sample.extend(record)?;
                }
            }
            left -= 1;
        }
    }
    let mut order: Vec<u32> = (0..sample.len() as u32).collect();
    rng.shuffle(&mut order);
    let mut records = sample.into_records();
    permute(&mut records, stride, order);
    Ok(Rows::from_records(stride, records))
}

/// The nearest of `centroids`, a [`Rows::panel`], to each record.
pub fn assign(records: &[u8], stride: usize, centroids: &Panel, job: &Job) -> Result<Vec<u32>> {
    let mut nearest = filled(0, records.len() / stride)?;
    // Few enough that a piece of work stays short, however many centroids there are.
    let step = ((1 << 29) / (centroids.len() * stride)).clamp(1, 32) * 12;
    job.for_each(records.chunks(step * stride).zip(nearest.chunks_mut(step)), |(records, nearest)| {
        let mut probes: Vec<_> =
            records.chunks(stride).map(|row| Row::parse(row).probe(f32::INFINITY)).collect();
        centroids.scan(&mut probes, &mut |row, centroid, score| {
            nearest[row] = centroid as u32;
            score.next_down()
        });
        Ok(())
    })?;
    Ok(nearest)
}

/// Sorts the numbers `0..groups.len()` by their group. Returns them, and where each of `count` groups ends.
pub fn sort_by_group(groups: &[u32], count: usize) -> Result<(Vec<u32>, Vec<u32>)> {
    let mut ends = filled(0u32, count)?;
    groups.iter().for_each(|group| ends[*group as usize] += 1);
    let mut start = 0;
    for end in &mut ends {
        start += std::mem::replace(end, start);
    }
    let mut members = filled(0, groups.len())?;
    for (member, group) in groups.iter().enumerate() {
        members[ends[*group as usize] as usize] = member as u32;
        ends[*group as usize] += 1;
    }
    Ok((members, ends))
}

/// The positions of group `at`, given the ends from [`sort_by_group`].
pub fn group_range(ends: &[u32], at: usize) -> std::ops::Range<usize> {
    at.checked_sub(1).map_or(0, |before| ends[before] as usize)..ends[at] as usize
}

/// Finds `count` centroids for `sample`, which is in random order and has at least that many rows.
///
/// With an `origin`, each centroid is pushed out to its members' distance from it. For unit vectors that is
/// spherical k-means, which stops loose clusters from sinking to the middle and drawing every query.
pub fn train(sample: &Rows, count: usize, origin: Option<&[f32]>, job: &Job) -> Result<Rows> {
    let mut centroids = Rows::new(sample.width());
    centroids.extend(sample.records(0..count))?;
    let rounds: Vec<usize> = SCHEDULE.iter().flat_map(|(rounds, share)| vec![*share; *rounds]).collect();
    for (round, share) in rounds.iter().enumerate().take(if count > 1 { rounds.len() } else { 1 }) {
        job.host.progress(Phase::Training, round, rounds.len());
        let records = sample.records(0..sample.len().min(share * count));
        let (members, ends) =
            sort_by_group(&assign(records, sample.stride(), &centroids.panel(), job)?, count)?;
        let members_of = |cluster: usize| &members[group_range(&ends, cluster)];
        let mut by_size: Vec<usize> = (0..count).collect();
        by_size.sort_by_key(|cluster| members_of(*cluster).len());
        let starved = if round + 3 < rounds.len() { members.len() / count / 5 } else { 0 };
        let moving = by_size[..count / 2].partition_point(|cluster| members_of(*cluster).len() <= starved);

        let mut next = Rows::new(sample.width());
        next.reserve(count)?;
        for (place, cluster) in by_size.iter().enumerate().skip(moving).rev() {
            job.host.poll();
            // Where most rows are equal, even a "crowded" cluster may be empty.
            let members = Some(members_of(*cluster)).filter(|members| !members.is_empty()).unwrap_or(&[0]);
            let mut centre = centre_of(members.iter().map(|at| sample.get(*at as usize)), origin);
            next.push(Tid::DEAD, &centre)?;
            if count - place <= moving {
                // A starved centroid moves beside a crowded one, a step towards one of its members.
                let member = sample.get(members[0] as usize).decode();
                centre
                    .iter_mut()
                    .zip(member)
                    .for_each(|(centre, member)| *centre += 0.05 * (member - *centre));
                next.push(Tid::DEAD, &centre)?;
            }
        }
        centroids = next;
    }
    Ok(centroids)
}

pub fn centre_of<'a>(members: impl ExactSizeIterator<Item = Row<'a>>, origin: Option<&[f32]>) -> Vec<f32> {
    let (share, mut mean, mut mean_square) = ((members.len() as f32).recip(), Vec::new(), 0.0);
    for row in members {
        mean.resize(row.code.len(), 0.0);
        int8::add_scaled(&mut mean, row.code, row.scale * share);
        mean_square += (row.norm_squared * share) as f64;
    }
    if let Some(origin) = origin {
        let variance = (mean_square - exact::dot(&mean, &mean)).max(0.0);
        let stretch = ((1.0 + variance / exact::l2_squared(&mean, origin)).sqrt() - 1.0).min(10.0) as f32;
        mean.iter_mut().zip(origin).for_each(|(mean, origin)| *mean += stretch * (*mean - origin));
    }
    mean
}
