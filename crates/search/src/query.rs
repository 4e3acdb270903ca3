//! A query in the rotated space, and what a row's code tells about its distance.
//!
//! Searches compare *scores*, which sort as distances do. For l2 and cosine a score is the squared
//! distance in the rotated space. For inner product it is -2 times the product with the query's direction.

use crate::Tid;
use crate::codec::{Codec, Metric, Uncoded, normalize};
use crate::rows::Row;
use crate::space::Space;
use vector_ann_kernels::panel::Probe;
use vector_ann_kernels::{exact, int8};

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
        Blur { error: self.error.max(other.error), norm_squared: self.norm_squared.max(other.norm_squared) }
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
    pub point: Vec<f32>,
    /// The point's own int8 code, for matrix products.
    record: Vec<u8>,
    pub gauge: Gauge,
}

impl Query {
    /// Fails where codes say nothing about the order of rows.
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
            if metric == Metric::L2 { (gain.powi(-2), 0.0, 0.0) } else { (0.5, 0.0, 4.0 * rounding) }
        };
        let mut record = vec![0; codec.stride()];
        Row::encode(Tid::DEAD, &point, &mut record);
        let blur = Blur::of(Row::parse(&record));
        Ok(Query {
            point,
            record,
            gauge: Gauge { metric, slope, shift, rounding, slack: slack + 1e-30, blur },
        })
    }

    /// Makes a query of a stored row. Its scores are not distances. `origin` is [`Codec::origin`].
    pub fn of_row(metric: Metric, origin: Option<&[f32]>, row: Row) -> Query {
        let mut point = row.decode();
        let mut shift = 0.0;
        if let (Metric::Ip, Some(origin)) = (metric, origin) {
            point.iter_mut().zip(origin).for_each(|(value, origin)| *value -= origin);
            normalize(&mut point);
            shift = 2.0 * exact::dot(&point, origin);
        }
        let mut record = vec![0; crate::rows::HEAD_BYTES + point.len()];
        Row::encode(row.tid, &point, &mut record);
        let blur = Blur::of(Row::parse(&record));
        let gauge = Gauge { metric, slope: 1.0, shift, rounding: f32::EPSILON, slack: 0.0, blur };
        Query { point, record, gauge }
    }

    /// Makes a query of a stored row, whose scores are [`Space::separation`].
    pub fn for_linking(_: Space, row: Row) -> Query {
        Query::of_row(Metric::L2, None, row)
    }

    #[inline]
    pub fn row(&self) -> Row<'_> {
        Row::parse(&self.record)
    }

    /// Against [`Targets`](crate::shortlist::Targets), it scores all but [`Gauge::own_term`].
    #[inline]
    pub fn probe(&self, limit: f32) -> Probe<'_> {
        self.row().probe(limit)
    }

    #[inline]
    pub fn score(&self, row: Row) -> f32 {
        if self.gauge.is_product() {
            -2.0 * row.scale * int8::dot(&self.point, row.code)
        } else {
            int8::l2_squared(&self.point, row.code, row.scale)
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
        self.bounds(self.score(row), Blur::of(row), caution).0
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
