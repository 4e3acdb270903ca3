//! Clusters rows and writes their lists, for CREATE INDEX and for VACUUM.
//!
//! Half of the job's memory is the spool's. The other half holds the training sample, and later the lists
//! that are being encoded.

use super::calibration::{Calibration, is_held_out};
use super::directory::{Directory, Lists};
use super::list::Image;
use super::quantizer::{self, Quantizer};
use super::{MAX_LISTS, Model};
use crate::codec::{Codec, Metric};
use crate::index::Options;
use crate::job::{Job, Phase};
use crate::kmeans;
use crate::rows::{Row, Rows};
use crate::spool::{Grouped, Spool};
use crate::store::{Extent, Store, fixed};
use crate::{Result, Tid};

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
    let quantizer = clusters.train_quantizer(options, job)?;
    let lists = clusters.write(store, codec, &quantizer, rows, job)?;
    let model = Model {
        quantizer,
        directory: Extent::default(),
        lists: 0,
        reach: 0.0,
        trained_rows: trained_rows as u64,
        added_rows: 0,
        moved_rows: 0,
        calibration: None,
    };
    let mut directory = Directory::write(store, codec, model, &lists)?;
    calibrate(store, codec, &mut directory, job)?;
    store.put_value(fixed::ROOT, &directory.model);
    Ok(())
}

pub fn calibrate(store: &dyn Store, codec: &Codec, directory: &mut Directory, job: &Job) -> Result<()> {
    let trained = directory.model.trained_rows >= MIN_ROWS_TO_TRAIN as u64;
    directory.model.calibration =
        if trained { Calibration::measure(store, codec, directory, job)? } else { None };
    directory.model.moved_rows = 0;
    Ok(())
}

pub struct Clusters {
    centroids: Rows,
    /// A few of the rows.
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
        let few = sample.len().min(quantizer::TRAINING_VALUES / codec.width());
        Ok(Clusters {
            centroids,
            sample: Rows::from_records(codec.stride(), sample.records(0..few).to_vec()),
        })
    }

    pub fn train_quantizer(&self, options: &Options, job: &Job) -> Result<Quantizer> {
        let width = self.sample.width();
        let nearest =
            kmeans::assign(self.sample.bytes(), self.sample.stride(), &self.centroids.panel(), job)?;
        let mut residuals = vec![0.0; self.sample.len() * width];
        for ((row, list), residual) in self.sample.iter().zip(nearest).zip(residuals.chunks_exact_mut(width))
        {
            quantizer::residual_of(row, &self.centroids.get(list as usize).decode(), residual);
        }
        Ok(Quantizer::train(width, options.code_bytes, &residuals))
    }

    pub fn write(
        &self,
        store: &dyn Store,
        codec: &Codec,
        quantizer: &Quantizer,
        rows: Spool,
        job: &Job,
    ) -> Result<Lists> {
        let (count, panel) = (self.centroids.len(), self.centroids.panel());
        let assign = |records: &[u8]| kmeans::assign(records, codec.stride(), &panel, job);
        let rows = Grouped::new(rows, count, job.memory / 4, job, assign)?;
        let mut writer = ListWriter::new(store, codec, quantizer, job);
        for list in 0..count {
            job.host.progress(Phase::Writing, list, count);
            writer.start(self.centroids.records(list..list + 1))?;
            rows.read(list, |records| writer.extend(records))?;
        }
        writer.finish()
    }
}

/// Takes lists' rows in turn, encodes several lists at a time on all the threads, and writes them.
pub struct ListWriter<'a> {
    store: &'a dyn Store,
    codec: &'a Codec,
    quantizer: &'a Quantizer,
    job: &'a Job<'a>,
    /// Centroids and their rows; the last is still being filled.
    pending: Vec<(Vec<u8>, Rows)>,
    pending_bytes: usize,
    written: Lists,
}

impl<'a> ListWriter<'a> {
    pub fn new(
        store: &'a dyn Store,
        codec: &'a Codec,
        quantizer: &'a Quantizer,
        job: &'a Job,
    ) -> ListWriter<'a> {
        let written = Lists::new(codec.width());
        ListWriter { store, codec, quantizer, job, pending: Vec::new(), pending_bytes: 0, written }
    }

    pub fn start(&mut self, centroid: &[u8]) -> Result<()> {
        if self.pending_bytes > (self.job.memory / 8).min(self.job.threads() * MAX_LIST_BYTES) {
            self.flush()?;
        }
        self.pending.push((centroid.to_vec(), Rows::new(self.codec.width())));
        Ok(())
    }

    pub fn extend(&mut self, records: &[u8]) -> Result<()> {
        let (centroid, rows) = self.pending.last().expect("a list was started");
        if !rows.is_empty() && rows.bytes().len() + records.len() > MAX_LIST_BYTES {
            self.start(&centroid.clone())?;
        }
        self.pending_bytes += records.len();
        self.pending.last_mut().map_or(Ok(()), |(_, rows)| rows.extend(records))
    }

    fn flush(&mut self) -> Result<()> {
        let (quantizer, is_product) = (self.quantizer, self.codec.metric == Metric::Ip);
        let encode = |(centroid, rows): (Vec<u8>, Rows)| {
            Ok((Image::new(quantizer, Row::parse(&centroid), rows, is_product), centroid))
        };
        // A centroid that drew no row is dropped.
        self.pending.retain(|(_, rows)| !rows.is_empty());
        for (image, centroid) in self.job.map(std::mem::take(&mut self.pending), encode)? {
            self.written.push(&centroid, image.write(self.store)?)?;
        }
        self.pending_bytes = 0;
        Ok(())
    }

    /// Returns one list at least, so that inserts have somewhere to go.
    pub fn finish(mut self) -> Result<Lists> {
        let (centroid, _) = self.pending.last().expect("a list was started");
        let centroid = centroid.clone();
        self.flush()?;
        if self.written.entries.is_empty() {
            let empty =
                Image::new(self.quantizer, Row::parse(&centroid), Rows::new(self.codec.width()), false);
            self.written.push(&centroid, empty.write(self.store)?)?;
        }
        Ok(self.written)
    }
}
