//! Clusters rows and writes their lists, for CREATE INDEX and for VACUUM.
//!
//! Half of the job's memory is the spool's. The other half holds the training sample, and later the lists
//! that are being encoded.

use super::calibration::{Calibration, Records, is_held_out};
use super::contest::Contest;
use super::directory::{Directory, Lists};
use super::list::Image;
use super::quantizer::Encoder;
use super::stubs::Coarse;
use super::{MAX_LISTS, Model};
use crate::codec::{Codec, Metric};
use crate::index::{Options, RotationChoice};
use crate::job::{Job, Phase};
use crate::kmeans;
use crate::rows::{Row, Rows};
use crate::spool::{Grouped, Spool};
use crate::store::{Extent, Store, fixed};
use crate::{Result, Tid, TidSet};

/// An index with fewer rows has one list and is searched exactly, which is as quick.
pub const MIN_ROWS_TO_TRAIN: usize = 2000;
const MIN_LIST_ROWS: usize = 64;
/// A list with more is stored as several, so that none needs much memory.
pub const MAX_LIST_BYTES: usize = 4 << 20;

/// How many lists suit an index of `rows` rows.
pub fn list_count(rows: usize, options: &Options) -> usize {
    let count = match options.lists {
        _ if rows < MIN_ROWS_TO_TRAIN => 1,
        Some(lists) => (rows / 4).min(lists as usize),
        None => (rows / MIN_LIST_ROWS).min(2 * rows.isqrt()),
    };
    count.clamp(1, MAX_LISTS as usize)
}

pub fn build(store: &dyn Store, codec: &Codec, rows: Spool, options: &Options, job: &Job) -> Result<()> {
    let trained_rows = rows.len();
    let clusters = Clusters::find(codec, &rows, list_count(trained_rows, options), job)?;
    let count = clusters.centroids.len();
    let encoder = clusters.train_encoder(store, codec, trained_rows, options, job)?;
    let favoured = options.is_compact.then(|| TidSet::new(Vec::new())).transpose()?;
    let (lists, rows) =
        clusters.write(ListWriter::new(store, codec, &encoder, favoured.as_ref(), job), rows)?;
    let rows = Some(rows).filter(|_| options.is_compact);
    let model = Model {
        quantizer: encoder.quantizer,
        directory: Extent::default(),
        lists: 0,
        reach: 0.0,
        trained_rows: trained_rows as u64,
        added_rows: 0,
        moved_rows: 0,
        calibration: None,
    };
    let mut directory = Directory::write(store, codec, model, &lists)?;
    let records: Records = &|keep, visit| {
        let mut some = |records: &[u8]| {
            records
                .chunks_exact(codec.stride())
                .filter(|record| keep(Tid::read(record)))
                .try_for_each(&mut *visit)
        };
        rows.iter().try_for_each(|rows| (0..count).try_for_each(|group| rows.read(group, &mut some)))
    };
    calibrate(store, codec, &mut directory, options.is_compact.then_some(records), job)?;
    store.put_value(fixed::ROOT, &directory.model);
    Ok(())
}

pub fn calibrate(
    store: &dyn Store,
    codec: &Codec,
    directory: &mut Directory,
    records: Option<Records>,
    job: &Job,
) -> Result<()> {
    let trained = directory.model.trained_rows >= MIN_ROWS_TO_TRAIN as u64;
    directory.model.calibration =
        if trained { Calibration::measure(store, codec, directory, records, job)? } else { None };
    directory.model.moved_rows = 0;
    Ok(())
}

pub struct Clusters {
    centroids: Rows,
    /// The rows that they were trained on.
    sample: Rows,
}

impl Clusters {
    /// Finds `count` centroids, or as many as the rows and the memory allow.
    pub fn find(codec: &Codec, rows: &Spool, count: usize, job: &Job) -> Result<Clusters> {
        let room = (job.memory * 3 / 8 / (codec.stride() + 12)).max(64);
        let sample = kmeans::sample_of(
            rows,
            room.min(count * kmeans::SAMPLE_PER_CENTROID),
            |tid| !is_held_out(tid),
            job,
        )?;
        let mut centroids = Rows::new(codec.width());
        if sample.is_empty() {
            centroids.push(Tid::DEAD, &vec![0.0; codec.width()])?;
        } else {
            let count = count.min(room / 8).min(sample.len());
            centroids = kmeans::train(&sample, count, codec.origin().as_deref(), job)?;
        }
        Ok(Clusters { centroids, sample })
    }

    /// For an index of `rows` rows.
    pub fn train_encoder(
        &self,
        store: &dyn Store,
        codec: &Codec,
        rows: usize,
        options: &Options,
        job: &Job,
    ) -> Result<Encoder> {
        let rotation = if rows < MIN_ROWS_TO_TRAIN { RotationChoice::Fixed } else { options.rotation };
        let (Clusters { centroids, sample }, options) = (self, &Options { rotation, ..*options });
        Contest { codec, centroids, sample, rows, options, job }.run(store)
    }

    /// Also returns the rows, in a group for each centroid.
    pub fn write<'a>(self, mut writer: ListWriter, rows: Spool<'a>) -> Result<(Lists, Grouped<'a>)> {
        drop(self.sample);
        let (count, panel, job) = (self.centroids.len(), self.centroids.panel(), writer.job);
        let assign = |records: &[u8]| kmeans::assign(records, writer.codec.stride(), &panel, job);
        let rows = Grouped::new(rows, count, job.memory / 4, job, assign)?;
        for list in 0..count {
            job.host.progress(Phase::Writing, list, count);
            writer.start(self.centroids.records(list..list + 1), Coarse::new(&writer.encoder.quantizer))?;
            rows.read(list, |records| writer.extend(records))?;
        }
        Ok((writer.finish()?, rows))
    }
}

/// A list that has yet to be encoded.
struct Pending {
    centroid: Vec<u8>,
    rows: Rows,
    coarse: Coarse,
}

impl Pending {
    /// What its rows would take as records.
    fn bytes(&self) -> usize {
        self.rows.bytes().len() + self.coarse.stubs.len() * self.rows.stride()
    }
}

/// Takes lists' rows in turn, encodes several lists at a time on all the threads, and writes them.
pub struct ListWriter<'a> {
    store: &'a dyn Store,
    codec: &'a Codec,
    encoder: &'a Encoder,
    /// In a compact index, the rows that keep their records.
    favoured: Option<&'a TidSet>,
    job: &'a Job<'a>,
    /// The last is still being filled.
    pending: Vec<Pending>,
    pending_bytes: usize,
    written: Lists,
}

impl<'a> ListWriter<'a> {
    pub fn new(
        store: &'a dyn Store,
        codec: &'a Codec,
        encoder: &'a Encoder,
        favoured: Option<&'a TidSet>,
        job: &'a Job,
    ) -> ListWriter<'a> {
        let written = Lists::new(codec.width());
        ListWriter { store, codec, encoder, favoured, job, pending: Vec::new(), pending_bytes: 0, written }
    }

    /// Starts a list with rows that have their codes for this centroid already.
    pub fn start(&mut self, centroid: &[u8], coarse: Coarse) -> Result<()> {
        if self.pending_bytes > (self.job.memory / 8).min(self.job.threads() * MAX_LIST_BYTES) {
            self.flush()?;
        }
        let list = Pending { centroid: centroid.to_vec(), rows: Rows::new(self.codec.width()), coarse };
        self.pending_bytes += list.bytes();
        self.pending.push(list);
        Ok(())
    }

    pub fn extend(&mut self, records: &[u8]) -> Result<()> {
        let list = self.pending.last().expect("a list was started");
        if list.bytes() > 0 && list.bytes() + records.len() > MAX_LIST_BYTES {
            self.start(&list.centroid.clone(), Coarse::new(&self.encoder.quantizer))?;
        }
        self.pending_bytes += records.len();
        self.pending.last_mut().map_or(Ok(()), |list| list.rows.extend(records))
    }

    fn flush(&mut self) -> Result<()> {
        // A centroid that drew no row is dropped.
        self.pending.retain(|list| list.bytes() > 0);
        self.write_pending()
    }

    fn write_pending(&mut self) -> Result<()> {
        let (encoder, favoured, is_product) = (self.encoder, self.favoured, self.codec.metric == Metric::Ip);
        let encode = |Pending { centroid, mut rows, mut coarse }| {
            if let Some(favoured) = favoured {
                let mut parts = [Rows::new(rows.width()), Rows::new(rows.width())];
                for record in rows.bytes().chunks_exact(rows.stride()) {
                    parts[favoured.position(Tid::read(record)).is_some() as usize].extend(record)?;
                }
                let others;
                [others, rows] = parts;
                coarse.add(&others, encoder.encode(others.iter(), Row::parse(&centroid), is_product))?;
            }
            Ok((Image::new(encoder, Row::parse(&centroid), rows, coarse, is_product), centroid))
        };
        for (image, centroid) in self.job.map(std::mem::take(&mut self.pending), encode)? {
            self.written.push(&centroid, image.write(self.store)?)?;
        }
        self.pending_bytes = 0;
        Ok(())
    }

    /// Returns one list at least, so that inserts have somewhere to go.
    pub fn finish(mut self) -> Result<Lists> {
        let centroid = self.pending.last().expect("a list was started").centroid.clone();
        self.flush()?;
        if self.written.entries.is_empty() {
            self.start(&centroid, Coarse::new(&self.encoder.quantizer))?;
            self.write_pending()?;
        }
        Ok(self.written)
    }
}
