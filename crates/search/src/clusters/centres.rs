//! The lists' centres: training them, and finding the nearest to a row.
//!
//! There is one for every so many rows, so no row may be compared with them all. Centres are trained within
//! *regions*. A row looks only among those that are near its *guide*: the middle of its region or of its list.

use super::batch::Batch;
use crate::codec::Codec;
use crate::error::filled;
use crate::job::Job;
use crate::kmeans::{self, group_range, sort_by_group};
use crate::query::Scored;
use crate::rows::{Row, Rows};
use crate::space::Space;
use crate::spool::Spool;
use crate::{Result, Tid};

/// How many centres are near a guide.
const NEAR_GUIDE: usize = 512;
const SAMPLE_PER_CENTRE: usize = 32;
/// A region has at most this many times the mean number of centres, so that training each stays short.
const IMBALANCE: usize = 4;
/// The rounds of k-means over all regions, which smooth their borders.
const LAST_ROUNDS: usize = 2;

/// Finds the centres that are nearest to rows.
pub struct Router<'a> {
    space: Space,
    pub centres: &'a Rows,
    all: Batch,
}

impl<'a> Router<'a> {
    pub fn new(space: Space, centres: &'a Rows) -> Router<'a> {
        Router { space, centres, all: Batch::of(space, centres) }
    }

    /// For each guide, the centres that its rows may take, if not all.
    pub fn near<'b>(&self, guides: impl ExactSizeIterator<Item = Row<'b>>) -> Vec<Option<Vec<u32>>> {
        let count = guides.len();
        if self.centres.len() <= 2 * NEAR_GUIDE {
            return vec![None; count];
        }
        let mut near = self.all.nearest(guides, NEAR_GUIDE);
        (0..count).map(|at| Some(near.roughly(at).map(|each| each.0).collect())).collect()
    }

    /// Calls `found` with the position of each row and each of its `count` nearest centres, or a few more.
    pub fn route<'b>(
        &self,
        among: Option<&[u32]>,
        rows: impl ExactSizeIterator<Item = Row<'b>>,
        count: usize,
        mut found: impl FnMut(usize, u32),
    ) {
        let record = |centre: &u32| self.centres.records(*centre as usize..*centre as usize + 1);
        let batch =
            |among: &[u32]| Batch::new(self.space, self.centres.stride(), among.iter().map(record), |_| 0.0);
        let (len, some) = (rows.len(), among.map(batch));
        let mut nearest = some.as_ref().unwrap_or(&self.all).nearest(rows, count);
        for at in 0..len {
            nearest
                .roughly(at)
                .for_each(|(centre, _)| found(at, among.map_or(centre, |among| among[centre as usize])));
        }
    }

    /// The nearest centre to each record. `regions` has the guides, unless there are few centres.
    fn assign(&self, regions: Option<&Router>, records: &[u8], job: &Job) -> Result<Vec<u32>> {
        let stride = self.centres.stride();
        let (mut nearest, row) = (filled(0, records.len() / stride)?, |at: &u32| {
            Row::parse(&records[*at as usize * stride..][..stride])
        });
        let near = regions.map_or(vec![None], |regions| self.near(regions.centres.iter()));
        let guided = regions
            .filter(|_| near[0].is_some())
            .map(|regions| regions.assign(None, records, job))
            .transpose()?;
        let (members, ends) = sort_by_group(guided.as_ref().unwrap_or(&nearest), near.len())?;
        // Few enough that a piece of work stays short.
        let step = ((1 << if self.space == Space::Rotated { 20 } else { 17 }) / stride).clamp(24, 2048);
        let party =
            |(at, near)| members[group_range(&ends, at)].chunks(step).map(move |members| (members, near));
        let parties: Vec<(&[u32], &Option<Vec<u32>>)> = near.iter().enumerate().flat_map(party).collect();
        let found = job.map(parties, |(members, near)| {
            let mut nearest = vec![0; members.len()];
            self.route(near.as_deref(), members.iter().map(row), 1, |at, centre| nearest[at] = centre);
            Ok(nearest)
        })?;
        members.iter().zip(found.iter().flatten()).for_each(|(at, centre)| nearest[*at as usize] = *centre);
        Ok(nearest)
    }
}

/// Similar centres are side by side. Their lists need the same others, which saves reading from a file.
pub struct Centres {
    space: Space,
    pub rows: Rows,
    regions: Rows,
}

impl Centres {
    /// Finds about `count`, from no more than `room` rows, which is not fewer.
    pub fn train(codec: &Codec, rows: &Spool, count: usize, room: usize, job: &Job) -> Result<Centres> {
        let (space, stride, origin) = (codec.space(), codec.stride(), codec.origin());
        let sample = kmeans::sample_of(rows, room.min(count * SAMPLE_PER_CENTRE), |_| true, job)?;
        let train = |sample: &Rows, count: usize, job: &Job| match space {
            Space::Rotated if count > 1 => kmeans::train(sample, count, origin.as_deref(), job),
            _ => Ok(Rows::from_records(stride, sample.records(0..count).to_vec())),
        };
        let regions = tour(space, &train(&sample, count.isqrt(), job)?, job)?;
        let homes = Router::new(space, &regions).assign(None, sample.bytes(), job)?;
        let (members, ends) = sort_by_group(&homes, regions.len())?;
        let parts = job.map(0..regions.len(), |region| {
            let (members, mut part) = (&members[group_range(&ends, region)], Rows::new(codec.width()));
            let share = (members.len() * count).div_ceil(sample.len()).min(IMBALANCE * regions.len());
            for at in members.iter().take(2 * share * SAMPLE_PER_CENTRE).map(|at| *at as usize) {
                part.extend(sample.records(at..at + 1))?;
            }
            train(&part, share, &Job::small()).map(Rows::into_records)
        })?;
        let mut centres = Centres { space, rows: Rows::from_records(stride, parts.concat()), regions };
        for _ in (0..LAST_ROUNDS).filter(|_| space == Space::Rotated && count > 1) {
            let (members, ends) = sort_by_group(&centres.assign(sample.bytes(), job)?, centres.rows.len())?;
            centres.rows.clear();
            for members in (0..ends.len())
                .map(|at| &members[group_range(&ends, at)])
                .filter(|members| !members.is_empty())
            {
                job.host.poll();
                let members = members.iter().map(|at| sample.get(*at as usize));
                centres.rows.push(Tid::DEAD, &kmeans::centre_of(members, origin.as_deref()))?;
            }
        }
        Ok(centres)
    }

    /// The nearest centre to each record, or one almost as near.
    pub fn assign(&self, records: &[u8], job: &Job) -> Result<Vec<u32>> {
        Router::new(self.space, &self.rows).assign(
            Some(&Router::new(self.space, &self.regions)),
            records,
            job,
        )
    }
}

/// The same rows, each followed by the nearest of those left.
fn tour(space: Space, rows: &Rows, job: &Job) -> Result<Rows> {
    let (mut left, mut ordered) = ((0..rows.len()).collect::<Vec<_>>(), Rows::new(rows.width()));
    let mut next = Some(0);
    while let Some(at) = next.map(|place| left.swap_remove(place)) {
        job.host.poll();
        ordered.extend(rows.records(at..at + 1))?;
        next = (0..left.len())
            .min_by_key(|place| Scored::new(space.separation(rows.get(at), rows.get(left[*place])), ()));
    }
    Ok(ordered)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::Metric;

    #[test]
    fn guides_lead_rows_to_their_nearest_centres() {
        let (job, mut rng) = (Job::small(), fastrand::Rng::with_seed(1));
        let vectors: Vec<f32> = (0..8 * 20_000).map(|_| rng.f32()).collect();
        let codec = Codec::fit(Metric::L2, 8, &vectors[..800]);
        let (mut rows, mut record) = (Spool::new(&(), codec.stride(), job.memory), vec![0; codec.stride()]);
        for vector in vectors.chunks(8) {
            codec.encode(Tid(1), &vector.into(), &mut record).unwrap();
            rows.extend(&record).unwrap();
        }
        let centres = Centres::train(&codec, &rows, 4 * NEAR_GUIDE, rows.len(), &job).unwrap();
        assert!(centres.rows.len() > 3 * NEAR_GUIDE);
        let records = rows.read(0..2000).unwrap();
        let exact = kmeans::assign(&records, codec.stride(), &centres.rows.panel(), &job).unwrap();
        let guided = centres.assign(&records, &job).unwrap();
        assert!(exact.iter().zip(&guided).filter(|(exact, guided)| exact == guided).count() > 1980);
    }
}
