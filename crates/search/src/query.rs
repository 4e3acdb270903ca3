//! A query in the rotated space, and what a row's code tells about its distance.
//!
//! Searches compare *scores*, which sort as distances do. For l2 and cosine a score is the squared
//! distance in the rotated space. For inner product it is -2 times the product with the query's direction.
//! For the other metrics it is the distance, scaled.

use crate::codec::{Codec, Metric, Uncoded, normalize};
use crate::rows::{HEAD_BYTES, Row};
use crate::space::Space;
use crate::{Tid, Value, sparse};
use vector_ann_kernels::panel::Probe;
use vector_ann_kernels::{exact, int8};
use zerocopy::transmute_ref;

/// The share of the worst case that bounds allow for: 1 makes them true bounds.
#[derive(Clone, Copy)]
pub struct Caution(f32);

impl Caution {
    pub const CERTAIN: Caution = Caution(1.0);
    pub const NONE: Caution = Caution(0.0);

    /// Quantization errors point in random directions, so one in `width` of their energy meets the query.
    pub fn deviations(count: f32, width: usize) -> Caution {
        Caution((count / (width as f32).sqrt()).min(1.0))
    }
}

/// The error and the squared length of a coded row, or the largest of several.
#[derive(Clone, Copy, Default)]
pub struct Blur {
    pub error: f32,
    pub norm_squared: f32,
}

impl Blur {
    #[inline]
    pub fn of(row: Row) -> Blur {
        Blur { error: row.error, norm_squared: row.norm_squared }
    }

    #[inline]
    pub fn max(self, other: Blur) -> Blur {
        // One instruction, where `f32::max` takes five.
        let max = |own: f32, other: f32| if other > own { other } else { own };
        Blur { error: max(self.error, other.error), norm_squared: max(self.norm_squared, other.norm_squared) }
    }
}

/// Converts one query's scores to and from the distances of SQL's operator.
#[derive(Clone, Copy)]
pub struct Gauge {
    metric: Metric,
    /// Distance, or for l2 its square, is `slope * score + shift`.
    slope: f64,
    shift: f64,
    /// The relative error of an `f32` sum of this many dimensions.
    rounding: f32,
    /// What rounding in the operator may be worth as a score, whatever the row.
    slack: f32,
    /// The most that a unit of a row's error can add to an l1 distance.
    stretch: f32,
    /// The query's own code.
    blur: Blur,
}

impl Gauge {
    pub fn is_product(&self) -> bool {
        self.metric == Metric::Ip
    }

    pub fn distance(&self, score: f32) -> f64 {
        let distance = self.slope * score as f64 + self.shift;
        if self.metric == Metric::L2 { distance.max(0.0).sqrt() } else { distance }
    }

    /// Never less than the score of a row at `distance`.
    pub fn score(&self, distance: f64) -> f32 {
        let distance = if self.metric == Metric::L2 { distance * distance.abs() } else { distance };
        let score = (distance - self.shift) / self.slope;
        if score.is_nan() { f32::INFINITY } else { (score as f32).next_up() }
    }

    /// The score that the zero vector has under inner product.
    pub fn score_of_origin(&self) -> f32 {
        (-self.shift / self.slope) as f32
    }

    /// What a matrix product leaves out of every score of this query.
    #[inline]
    pub fn own_term(&self) -> f32 {
        if self.is_product() { 0.0 } else { self.blur.norm_squared }
    }

    /// The least and the most that a row can score, given its score from the two codes.
    #[inline]
    pub fn bounds(&self, score: f32, row: Blur, caution: Caution) -> (f32, f32) {
        self.bounds_with(self.blur.error, score, row, caution)
    }

    #[inline]
    fn bounds_with(&self, own_error: f32, score: f32, row: Blur, Caution(caution): Caution) -> (f32, f32) {
        if self.is_product() {
            let length = row.norm_squared.sqrt() + row.error;
            let margin =
                2.0 * (caution * (own_error * length + row.error) + self.rounding * length) + self.slack;
            return (score - margin, score + margin);
        }
        if !matches!(self.metric, Metric::L2 | Metric::Cosine) {
            let margin =
                self.stretch * (own_error + caution * row.error) + self.rounding * score + self.slack;
            return (score - margin, score + margin);
        }
        // Subtracting two nearly equal sums loses their last digits.
        let cancelled = 1e-6 * (self.blur.norm_squared + row.norm_squared);
        let slack = self.slack + cancelled + 2.0 * self.rounding * score.abs();
        let error = caution * (own_error + row.error);
        let least = ((score - slack).max(0.0).sqrt() - error).max(0.0);
        let most = (score + slack).max(0.0).sqrt() + error;
        (least * least - slack, most * most + slack)
    }
}

pub struct Query {
    space: Space,
    /// Empty unless the vectors are dense.
    pub point: Vec<f32>,
    /// The point's own int8 code, for matrix products.
    record: Vec<u8>,
    scale: f32,
    code_sum: i32,
    lookup: Option<sparse::Lookup>,
    pub gauge: Gauge,
}

impl Query {
    /// Fails where codes say nothing about the order of rows.
    pub fn of_value(codec: &Codec, value: &Value) -> Result<Query, Uncoded> {
        let (metric, mut slope, mut record) = (codec.metric, 1.0, Vec::new());
        match value {
            Value::Dense(vector) => return Query::new(codec, vector),
            Value::Bits { .. } => {
                record.resize(codec.stride(), 0);
                codec.encode(Tid::DEAD, value, &mut record)?;
            }
            Value::Sparse { indices, values, .. } => {
                record.resize(HEAD_BYTES + sparse::width(indices.len()), 0);
                let as_if = if metric == Metric::Ip { Metric::Cosine } else { metric };
                sparse::encode(as_if, Tid::DEAD, (indices, values), &mut record)?;
                slope = match metric {
                    Metric::Ip => exact::dot(values, values).sqrt() / 2.0,
                    Metric::Cosine => 0.5,
                    _ => 1.0,
                };
            }
        }
        let mut query = Query::plain(codec.space(), metric, slope, record);
        if matches!(query.space, Space::SparseL2 | Space::SparseAngle) {
            query.lookup = sparse::Lookup::new(sparse::entries(query.row()));
        }
        Ok(query)
    }

    fn plain(space: Space, metric: Metric, slope: f64, record: Vec<u8>) -> Query {
        let rounding = if metric == Metric::Hamming { 0.0 } else { 1e-6 };
        let blur = Blur::of(Row::parse(&record));
        let gauge = Gauge { metric, slope, shift: 0.0, rounding, slack: 1e-30, stretch: 1.0, blur };
        Query::of_parts(space, Vec::new(), record, gauge)
    }

    /// As [`Query::of_value`], for a dense vector.
    pub fn new(codec: &Codec, vector: &[f32]) -> Result<Query, Uncoded> {
        let (metric, gain, centre) = (codec.metric, codec.frame.gain as f64, &codec.frame.centre);
        let rounding = 1.2e-7 * (vector.len() / 32 + 16) as f32;
        let mut point = Vec::with_capacity(codec.width());
        let (slope, shift, slack) = if metric == Metric::Ip {
            point.extend_from_slice(vector);
            let length = normalize(&mut point);
            if length == 0.0 {
                return Err(Uncoded::Zero);
            }
            codec.rotate(&mut point);
            let offset = (gain * exact::dot(centre, centre).sqrt()) as f32;
            (length / gain / 2.0, -exact::dot(vector, centre), 4.0 * rounding * offset)
        } else {
            codec.place(vector, &mut point)?;
            match metric {
                Metric::Cosine => (0.5, 0.0, 4.0 * rounding),
                Metric::L1 => (gain.recip(), 0.0, 0.0),
                _ => (gain.powi(-2), 0.0, 0.0),
            }
        };
        let mut record = vec![0; codec.stride()];
        Row::encode(Tid::DEAD, &point, &mut record);
        let blur = Blur::of(Row::parse(&record));
        let (rounding, stretch) =
            (if metric == Metric::L1 { 2.0 * rounding } else { rounding }, (point.len() as f32).sqrt());
        let gauge = Gauge { metric, slope, shift, rounding, slack: slack + 1e-30, stretch, blur };
        Ok(Query::of_parts(codec.space(), point, record, gauge))
    }

    /// Makes a query of a stored row. Its scores are not distances. `origin` is [`Codec::origin`].
    pub fn of_row(space: Space, metric: Metric, origin: Option<&[f32]>, row: Row) -> Query {
        if !matches!(space, Space::Rotated | Space::Manhattan) {
            return Query::plain(space, metric, 1.0, row.to_plain_record());
        }
        let mut point = row.decode();
        let mut shift = 0.0;
        if let (Metric::Ip, Some(origin)) = (metric, origin) {
            point.iter_mut().zip(origin).for_each(|(value, origin)| *value -= origin);
            normalize(&mut point);
            shift = 2.0 * exact::dot(&point, origin);
        }
        let mut record = vec![0; HEAD_BYTES + point.len()];
        Row::encode(row.tid, &point, &mut record);
        let blur = Blur::of(Row::parse(&record));
        let stretch = (point.len() as f32).sqrt();
        let gauge = Gauge { metric, slope: 1.0, shift, rounding: f32::EPSILON, slack: 0.0, stretch, blur };
        Query::of_parts(space, point, record, gauge)
    }

    fn of_parts(space: Space, point: Vec<f32>, record: Vec<u8>, gauge: Gauge) -> Query {
        let Row { scale, code, .. } = Row::parse(&record);
        Query { space, code_sum: int8::sum(code), point, record, scale, lookup: None, gauge }
    }

    /// Makes a query of a stored row, whose scores are [`Space::separation`].
    pub fn for_linking(space: Space, row: Row) -> Query {
        Query::of_row(space, Metric::L2, None, row)
    }

    #[inline]
    pub fn row(&self) -> Row<'_> {
        Row::parse(&self.record)
    }

    #[inline]
    pub fn prefetch_code(&self) {
        vector_ann_kernels::prefetch_span(self.record.as_ptr(), self.record.len().min(256));
    }

    /// Against [`Targets`](crate::targets::Targets), it scores all but [`Gauge::own_term`].
    #[inline]
    pub fn probe(&self, limit: f32) -> Probe<'_> {
        Probe::with_sum(transmute_ref!(&self.record[HEAD_BYTES..]), self.code_sum, 2.0 * self.scale, limit)
    }

    #[inline]
    pub fn score(&self, row: Row) -> f32 {
        match (self.space, self.gauge.is_product()) {
            (Space::Rotated, false) => int8::l2_squared(&self.point, row.code, row.scale),
            (Space::Rotated, true) => -2.0 * row.scale * int8::dot(&self.point, row.code),
            (Space::Manhattan, _) => int8::l1(&self.point, row.code, row.scale),
            // A row that was cut short is shorter than its stored length.
            (_, is_product)
                if let Some(lookup) = &self.lookup
                    && (is_product || row.error == 0.0) =>
            {
                let lengths = if is_product {
                    0.0
                } else {
                    self.gauge.blur.norm_squared as f64 + row.norm_squared as f64
                };
                let score = (lengths - 2.0 * lookup.dot(sparse::entries(row))) as f32;
                if is_product { score } else { score.max(0.0) }
            }
            (_, true) => {
                -2.0 * vector_ann_kernels::sparse::dot(sparse::entries(self.row()), sparse::entries(row))
                    as f32
            }
            (space, false) => space.separation(self.row(), row),
        }
    }

    /// The least and the most that `row` can score, given [`Query::score`].
    #[inline]
    pub fn bounds(&self, score: f32, row: Blur, caution: Caution) -> (f32, f32) {
        // The point is not quantized here, only rounded by the rotation.
        self.gauge.bounds_with(1e-5 * self.gauge.blur.norm_squared.sqrt(), score, row, caution)
    }

    #[inline]
    pub fn least_score(&self, row: Row, caution: Caution) -> f32 {
        self.least_given(self.score(row), row, caution)
    }

    /// A damaged code may give NaN, which `max` turns into "anything".
    #[inline]
    fn least_given(&self, score: f32, row: Row, caution: Caution) -> f32 {
        self.bounds(score, Blur::of(row), caution).0.max(f32::MIN)
    }

    /// Appends the live rows of `records` with their [`Query::least_score`]. Scores and bounds are each a long
    /// chain of steps, so they have loops of their own, in which the CPU overlaps many rows.
    pub fn bound_each(
        &self,
        records: &[u8],
        caution: Caution,
        bounds: &mut Vec<Scored<Tid>>,
    ) -> crate::Result<()> {
        const TOGETHER: usize = 64;
        let stride = self.record.len();
        bounds.try_reserve(records.len() / stride)?;
        for records in records.chunks(TOGETHER * stride) {
            let (rows, mut scores) = (records.chunks_exact(stride).map(Row::parse), [0.0; TOGETHER]);
            let scores = &mut scores[..rows.len()];
            if self.space == Space::Rotated && !self.gauge.is_product() {
                scores.iter_mut().zip(rows.clone()).for_each(|(scale, row)| *scale = row.scale);
                int8::l2_squared_each(&self.point, transmute_ref!(&records[HEAD_BYTES..]), stride, scores);
            } else {
                scores.iter_mut().zip(rows.clone()).for_each(|(score, row)| *score = self.score(row));
            }
            let live = rows.zip(scores).filter(|(row, _)| row.tid != Tid::DEAD);
            bounds.extend(
                live.map(|(row, score)| Scored::new(self.least_given(*score, row, caution), row.tid)),
            );
        }
        Ok(())
    }
}

/// A score that can be sorted, with whatever it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scored<T>(i32, pub T);

impl<T> Scored<T> {
    #[inline]
    pub fn new(score: f32, value: T) -> Scored<T> {
        Scored(vector_ann_kernels::select::sortable(score.to_bits() as i32), value)
    }

    #[inline]
    pub fn score(&self) -> f32 {
        f32::from_bits(vector_ann_kernels::select::sortable(self.0) as u32)
    }
}
