//! Checks that each segment's lists and tables say just what its rows do.

use super::directory::Directory;
use super::records::UNIT;
use super::segment::{self, Part, Segment, Term};
use crate::codec::Metric;
use crate::index::{Audit, Retries};
use crate::rows::Row;
use crate::store::Store;
use crate::{Result, sparse};
use vector_ann_kernels::rotation::mix;
use zerocopy::IntoBytes;

pub fn check(store: &dyn Store, metric: Metric, audit: &mut Audit) -> Result<()> {
    let pages = Retries::default().run(store, || {
        let directory = Directory::read(store)?;
        let pages = directory.pages(store)?;
        directory.tail.for_each_record(store, |_| Ok(()))?;
        directory.newest_first().try_for_each(|segment| check_segment(store, metric, segment, audit))?;
        Ok(pages)
    })?;
    pages.into_iter().try_for_each(|blocks| audit.claim(blocks))
}

fn check_segment(store: &dyn Store, metric: Metric, segment: &Segment, audit: &mut Audit) -> Result<()> {
    let mut require = |holds, problem| audit.require(holds, segment.extent.first, problem);
    // Each posting's hash is added for its row and taken away for its list.
    let hash = |key: u32, posting: u32| mix(4, (key as u64) << 32 | posting as u64);
    let (mut balance, mut end, mut starts, mut lengths) = (0u64, 0, vec![0], Vec::new());
    segment.for_each_record(store, |record| {
        let (row, number) = (Row::parse(record), (starts.len() - 1) as u16);
        let (indices, values) = sparse::entries(row);
        for (index, value) in indices.iter().zip(values).filter(|(_, value)| value.is_finite()) {
            balance = balance.wrapping_add(hash(segment::key(*index), segment::posting(number, *value)));
        }
        end += (record.len() / UNIT) as u32;
        starts.push(end);
        lengths.extend(segment::length(metric, row));
        Ok(())
    })?;
    require(starts.len() == segment.rows as usize + 1, "its segment has more or fewer rows than it should");
    for (part, wanted) in [(Part::Starts, starts.as_bytes()), (Part::Lengths, lengths.as_bytes())] {
        let stored = segment.extent.read(store, segment.part(part))?;
        require(stored.starts_with(wanted), "its segment's table of rows does not match them");
    }

    let (mut terms, mut postings, mut last_key, mut run_start) = (Vec::new(), Vec::new(), None, 0);
    for places in crate::spool::ranges(segment.places(), 4096) {
        terms.clear();
        segment.copy::<Term>(store, Part::Terms, places.clone(), &mut terms)?;
        for (place, term) in places.zip(&terms) {
            if term.len() == 0 {
                run_start = place + 1;
                continue;
            }
            let is_in_order = last_key.replace(term.key).is_none_or(|last| last < term.key);
            let is_in_reach = (run_start..=place).contains(&Term::home(term.key, segment.homes));
            require(is_in_order && is_in_reach, "a dimension of its segment cannot be looked up");
            let start = term.start as usize;
            postings.clear();
            segment.copy(store, Part::Lists, start..start + term.len(), &mut postings)?;
            let is_sorted = postings.is_sorted_by_key(|posting| segment::rank(*posting));
            require(
                is_sorted && *term == Term::of(term.key, start, &postings),
                "a list of its segment is out of order",
            );
            balance =
                postings.iter().fold(balance, |sum, posting| sum.wrapping_sub(hash(term.key, *posting)));
        }
    }
    require(balance == 0, "its segment's lists do not match its rows");
    Ok(())
}
