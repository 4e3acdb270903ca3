//! A row as every index stores it: its pointer and its int8 code.

use crate::{Result, Tid};
use std::ops::Range;
use vector_ann_kernels::int8;
use vector_ann_kernels::panel::{Panel, Probe};
use vector_ann_kernels::select::GROUP;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    tid: [u8; Tid::BYTES],
    /// In 256ths of `scale`, rounded up.
    error: u16,
    scale: f32,
    norm_squared: f32,
}

pub const HEAD_BYTES: usize = size_of::<Head>();

/// The vector `scale * code`, which lies within `error` of the one that was encoded.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub tid: Tid,
    pub error: f32,
    pub scale: f32,
    pub norm_squared: f32,
    pub code: &'a [i8],
}

impl<'a> Row<'a> {
    #[inline]
    pub fn parse(record: &'a [u8]) -> Row<'a> {
        let (head, code) = Head::read_from_prefix(record).expect("a record starts with its head");
        let Head { tid, error, scale, norm_squared } = head;
        let code = zerocopy::transmute_ref!(code);
        Row { tid: Tid::read(&tid), error: error as f32 / 256.0 * scale, scale, norm_squared, code }
    }

    /// The rows in `records` that VACUUM has not removed.
    pub fn live(records: &'a [u8], stride: usize) -> impl Iterator<Item = Row<'a>> {
        records.chunks_exact(stride).map(Row::parse).filter(|row| row.tid != Tid::DEAD)
    }

    /// Fills `record`, which is [`HEAD_BYTES`] longer than `point`.
    pub fn encode(tid: Tid, point: &[f32], record: &mut [u8]) {
        let (head, code) = record.split_at_mut(HEAD_BYTES);
        let code: &mut [i8] = zerocopy::transmute_mut!(code);
        let scale = int8::quantize(point, code);
        let length = (int8::dot_codes(code, code) as f32).sqrt();
        // The second term covers rounding in the rotation.
        let error = int8::l2_squared(point, code, scale).sqrt() / scale + 1e-5 * length;
        let (error, norm_squared) = (((256.0 * error) as u16).saturating_add(1), (scale * length).powi(2));
        head.copy_from_slice(Head { tid: tid.to_bytes(), error, scale, norm_squared }.as_bytes());
    }

    /// Fills `record` with a code that is not int8 coordinates, padded with zeros.
    pub fn encode_plain(tid: Tid, code: &[u8], error: f32, norm_squared: f32, record: &mut [u8]) {
        let (head, rest) = record.split_at_mut(HEAD_BYTES);
        head.copy_from_slice(Head { tid: tid.to_bytes(), error: 256, scale: error, norm_squared }.as_bytes());
        rest.fill(0);
        rest[..code.len()].copy_from_slice(code);
    }

    /// The row as a record again.
    pub fn to_plain_record(self) -> Vec<u8> {
        let mut record = vec![0; HEAD_BYTES + self.code.len()];
        Row::encode_plain(self.tid, self.code.as_bytes(), self.error, self.norm_squared, &mut record);
        record
    }

    #[inline]
    pub fn prefetch(self) {
        vector_ann_kernels::prefetch(self.code.as_bytes());
    }

    pub fn decode(self) -> Vec<f32> {
        let mut point = vec![0.0; self.code.len()];
        int8::add_scaled(&mut point, self.code, self.scale);
        point
    }

    /// Against a panel whose biases are squared norms, it scores the squared distance less its own.
    pub fn probe(self, limit: f32) -> Probe<'a> {
        Probe::new(self.code, 2.0 * self.scale, limit)
    }
}

/// Records of one width, side by side.
#[derive(Clone)]
pub struct Rows {
    stride: usize,
    bytes: Vec<u8>,
}

impl Rows {
    pub fn new(width: usize) -> Rows {
        Rows { stride: HEAD_BYTES + width, bytes: Vec::new() }
    }

    pub fn from_records(stride: usize, bytes: Vec<u8>) -> Rows {
        Rows { stride, bytes }
    }

    pub fn into_records(self) -> Vec<u8> {
        self.bytes
    }

    pub fn width(&self) -> usize {
        self.stride - HEAD_BYTES
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.stride
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn records(&self, rows: Range<usize>) -> &[u8] {
        &self.bytes[rows.start * self.stride..rows.end * self.stride]
    }

    #[inline]
    pub fn get(&self, at: usize) -> Row<'_> {
        Row::parse(self.records(at..at + 1))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        self.bytes.chunks_exact(self.stride).map(Row::parse)
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    pub fn reserve(&mut self, rows: usize) -> Result<()> {
        Ok(self.bytes.try_reserve_exact(rows * self.stride)?)
    }

    pub fn extend(&mut self, records: &[u8]) -> Result<()> {
        self.bytes.try_reserve(records.len())?;
        self.bytes.extend_from_slice(records);
        Ok(())
    }

    pub fn push(&mut self, tid: Tid, point: &[f32]) -> Result<()> {
        let start = self.bytes.len();
        self.bytes.try_reserve(self.stride)?;
        self.bytes.resize(start + self.stride, 0);
        Row::encode(tid, point, &mut self.bytes[start..]);
        Ok(())
    }

    /// The rows with their squared norms as biases.
    pub fn panel(&self) -> Panel {
        self.panel_for(false)
    }

    /// The same, or for inner products without biases.
    pub fn panel_for(&self, is_product: bool) -> Panel {
        let mut panel = Panel::new(self.width(), self.len());
        panel.extend(
            self.iter().map(|row| (row.code, row.scale, if is_product { 0.0 } else { row.norm_squared })),
        );
        panel
    }
}

/// Moves the record at `sources[at]` to `at`, for every `at`.
pub fn permute(records: &mut [u8], stride: usize, mut sources: Vec<u32>) {
    if stride < HEAD_BYTES {
        // Following the cycles would wait for memory at every step, which only a long record makes up for.
        let old = records.to_vec();
        for (record, source) in records.chunks_exact_mut(stride).zip(sources) {
            record.copy_from_slice(&old[source as usize * stride..][..stride]);
        }
        return;
    }
    let mut held = vec![0; stride];
    for start in 0..sources.len() {
        held.copy_from_slice(&records[start * stride..][..stride]);
        let mut at = start;
        loop {
            let source = std::mem::replace(&mut sources[at], at as u32) as usize;
            if source == start || source == at {
                break;
            }
            records.copy_within(source * stride..(source + 1) * stride, at * stride);
            at = source;
        }
        records[at * stride..][..stride].copy_from_slice(&held);
    }
}

/// As many probes as keep their scores in the cache.
pub const SCORED_TOGETHER: usize = 12;

/// Shows `visit` each probe's number and its scores with all of `panel`, padded with NaN to whole groups.
#[inline]
pub fn score_each<'a>(
    panel: &Panel,
    mut probes: impl ExactSizeIterator<Item = Probe<'a>>,
    room: &mut Vec<f32>,
    mut visit: impl FnMut(usize, &[f32]),
) {
    let (stride, mut some) = (panel.len().next_multiple_of(GROUP), Vec::with_capacity(SCORED_TOGETHER));
    room.clear();
    room.resize(stride * probes.len().min(SCORED_TOGETHER), f32::NAN);
    for first in (0..probes.len()).step_by(SCORED_TOGETHER) {
        some.clear();
        some.extend(probes.by_ref().take(SCORED_TOGETHER));
        let scores = &mut room[..stride * some.len()];
        panel.score_all(&mut some, scores.as_chunks_mut().0);
        (first..).zip(scores.chunks(stride)).for_each(|(at, scores)| visit(at, scores));
    }
}
