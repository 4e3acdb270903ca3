//! Takes vectors into the space where all the quantizing happens.
//!
//! A vector is normalized (for cosine), centred, scaled to a length near one and rotated. None of that
//! depends on a list or a neighbour, so a row's int8 code is made once and never again.
//! For l1 it is not rotated. Bits and sparse vectors are not quantized at all: see [`Space`].

use crate::index::MAX_DIMENSIONS;
use crate::rows::{HEAD_BYTES, Row};
use crate::space::Space;
use crate::{Error, Result, Tid, Value, sparse};
use serde::{Deserialize, Serialize};
use vector_ann_kernels::rotation::Rotation;
use vector_ann_kernels::sparse::Entries;
use vector_ann_kernels::{LANES, bits, exact};

const SEED: u64 = 2019;
/// Past this squared length, products of codes could overflow.
pub(crate) const MAX_NORM_SQUARED: f64 = 1e24;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Metric {
    L2,
    Cosine,
    /// The negated inner product.
    Ip,
    L1,
    /// These two are for bits.
    Hamming,
    Jaccard,
}

impl Metric {
    /// What the metric's SQL operator returns. Bits are coordinates of 0 and 1.
    #[inline]
    pub fn distance(self, a: &[f32], b: &[f32]) -> f64 {
        match self {
            Metric::L2 => exact::l2_squared(a, b).sqrt(),
            Metric::Cosine => exact::cosine_distance(a, b),
            Metric::Ip => -exact::dot(a, b),
            Metric::L1 | Metric::Hamming => exact::l1(a, b),
            Metric::Jaccard => {
                let both = exact::dot(a, b);
                1.0 - both / (both + exact::l1(a, b)).max(1.0)
            }
        }
    }

    /// The same for packed bits, whose metrics are Hamming and Jaccard.
    #[inline]
    pub fn bit_distance(self, a: &[u8], b: &[u8]) -> f64 {
        if self == Metric::Jaccard { bits::jaccard(a, b) } else { bits::hamming(a, b) }
    }

    /// The same for sparse vectors, which have the other metrics.
    #[inline]
    pub fn sparse_distance(self, a: Entries, b: Entries) -> f64 {
        use vector_ann_kernels::sparse;
        match self {
            Metric::L2 => sparse::l2_squared(a, b).sqrt(),
            Metric::Cosine => sparse::cosine_distance(a, b),
            Metric::Ip => -sparse::dot(a, b),
            Metric::L1 | Metric::Hamming | Metric::Jaccard => sparse::l1(a, b),
        }
    }

    pub fn is_for_bits(self) -> bool {
        matches!(self, Metric::Hamming | Metric::Jaccard)
    }
}

/// Why a vector has no code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Uncoded {
    /// A zero vector under cosine: its every distance is NaN.
    Zero,
    /// It is too far from the others for `f32`.
    Remote,
}

/// The part of a [`Codec`] that is stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct Frame {
    pub seed: u64,
    pub gain: f32,
    /// Empty unless the vectors are dense.
    pub centre: Vec<f32>,
    pub dimensions: usize,
    /// The length of a code, or zero if each is as long as its sparse vector needs.
    pub width: usize,
}

impl Frame {
    pub fn is_sound(&self) -> bool {
        let dense_width = self.centre.len().next_multiple_of(LANES);
        self.width <= MAX_DIMENSIONS
            && self.width.is_multiple_of(LANES)
            && (self.centre.is_empty() || (self.dimensions, self.width) == (self.centre.len(), dense_width))
    }
}

#[derive(Clone)]
pub struct Codec {
    pub metric: Metric,
    pub frame: Frame,
    rotation: Rotation,
}

impl Codec {
    /// How many vectors [`Codec::fit`] can make use of.
    pub const SAMPLE: usize = 100;

    pub fn new(metric: Metric, frame: Frame) -> Codec {
        Codec {
            metric,
            rotation: Rotation::new(frame.centre.len().max(1).next_multiple_of(LANES), frame.seed),
            frame,
        }
    }

    /// Centres on `sample`, which holds one vector or more, in a way that a few outliers do not disturb.
    pub fn fit(metric: Metric, dimensions: usize, sample: &[f32]) -> Codec {
        let mut sample = sample.to_vec();
        if metric == Metric::Cosine {
            sample.chunks_exact_mut(dimensions).for_each(|vector| _ = normalize(vector));
        }
        let trimmed_mean = |mut values: Vec<f64>, trim: usize| {
            values.sort_unstable_by(f64::total_cmp);
            let cut = values.len() * trim / 100;
            values[cut..values.len() - cut].iter().sum::<f64>() / (values.len() - 2 * cut) as f64
        };
        let column = |at: usize| sample[at..].iter().step_by(dimensions).map(|value| *value as f64).collect();
        let centre: Vec<f32> = (0..dimensions).map(|at| trimmed_mean(column(at), 10) as f32).collect();
        let radii = sample.chunks_exact(dimensions).map(|vector| exact::l2_squared(vector, &centre).sqrt());
        let lengths = [trimmed_mean(radii.collect(), 40), exact::dot(&centre, &centre).sqrt()];
        let length = lengths.into_iter().find(|length| *length > 0.0).unwrap_or(1.0);
        // Unit vectors need no scaling, and a tight sample must not push the others out of range.
        let gain = if metric == Metric::Cosine { 1.0 } else { length.recip().clamp(1e-37, 1e37) as f32 };
        Codec::new(
            metric,
            Frame { seed: SEED, gain, centre, dimensions, width: dimensions.next_multiple_of(LANES) },
        )
    }

    /// As [`Codec::fit`], for one value or more of any one kind and number of dimensions.
    pub fn fit_values(metric: Metric, sample: &[Value]) -> Codec {
        let (dimensions, mut dense, mut entries) = (sample[0].dimensions(), Vec::new(), Vec::new());
        for value in sample {
            match value {
                Value::Dense(values) => dense.extend_from_slice(values),
                Value::Sparse { indices, values, .. } => entries.push((&indices[..], &values[..])),
                Value::Bits { .. } => {}
            }
        }
        let width = match &sample[0] {
            Value::Dense(_) => return Codec::fit(metric, dimensions, &dense),
            Value::Bits { bytes, .. } => bytes.len().next_multiple_of(LANES),
            Value::Sparse { .. } => sparse::fitting_width(dimensions, &entries),
        };
        Codec::new(metric, Frame { seed: SEED, gain: 1.0, centre: Vec::new(), dimensions, width })
    }

    pub fn space(&self) -> Space {
        match (self.metric, self.frame.centre.is_empty()) {
            (Metric::Hamming, _) => Space::Hamming,
            (Metric::Jaccard, _) => Space::Jaccard,
            (Metric::L1, false) => Space::Manhattan,
            (_, false) => Space::Rotated,
            (Metric::L1, true) => Space::SparseL1,
            (Metric::Ip, true) => Space::SparseAngle,
            (_, true) => Space::SparseL2,
        }
    }

    pub fn dimensions(&self) -> usize {
        self.frame.dimensions
    }

    /// The length of a point and of its code.
    pub fn width(&self) -> usize {
        self.frame.width
    }

    /// Whether rows differ in length. Each is then a multiple of [`Codec::stride`].
    pub fn is_ragged(&self) -> bool {
        self.width() == 0
    }

    /// The length of a stored row.
    pub fn stride(&self) -> usize {
        HEAD_BYTES + self.width()
    }

    pub fn check(&self, value: &Value) -> Result<()> {
        let (expected, found) = (self.dimensions(), value.dimensions());
        if expected == found { Ok(()) } else { Err(Error::Dimensions { expected, found }) }
    }

    /// Fills `record` with the row of a value that has passed [`Codec::check`].
    pub fn encode(&self, tid: Tid, value: &Value, record: &mut Vec<u8>) -> Result<(), Uncoded> {
        match value {
            Value::Dense(vector) => {
                let mut point = Vec::with_capacity(self.width());
                self.place(vector, &mut point)?;
                Row::encode(tid, &point, record);
            }
            Value::Bits { bytes, .. } => Row::encode_plain(tid, bytes, 0.0, 0.0, record),
            Value::Sparse { indices, values, .. } => {
                if self.is_ragged() {
                    record.resize(HEAD_BYTES + sparse::width(indices.len()), 0);
                }
                sparse::encode(self.metric, tid, (indices, values), record)?
            }
        }
        Ok(())
    }

    /// Fills `point` with where `vector` lies in the rotated space.
    pub fn place(&self, vector: &[f32], point: &mut Vec<f32>) -> Result<(), Uncoded> {
        point.clear();
        point.extend_from_slice(vector);
        if self.metric == Metric::Cosine && normalize(point) == 0.0 {
            return Err(Uncoded::Zero);
        }
        self.centre_and_rotate(point);
        if exact::dot(point, point) <= MAX_NORM_SQUARED { Ok(()) } else { Err(Uncoded::Remote) }
    }

    fn centre_and_rotate(&self, point: &mut Vec<f32>) {
        let Frame { gain, centre, .. } = &self.frame;
        point.iter_mut().zip(centre).for_each(|(value, centre)| *value = (*value - centre) * gain);
        self.rotate(point);
    }

    pub(crate) fn rotate(&self, point: &mut Vec<f32>) {
        point.resize(self.width(), 0.0);
        if self.metric != Metric::L1 {
            self.rotation.apply(point);
        }
    }

    /// Where the zero vector lies, for the metrics that measure angles at it.
    pub fn origin(&self) -> Option<Vec<f32>> {
        if self.space() != Space::Rotated || self.metric == Metric::L2 {
            return None;
        }
        let mut origin = vec![0.0; self.dimensions()];
        self.centre_and_rotate(&mut origin);
        (exact::dot(&origin, &origin) <= MAX_NORM_SQUARED).then_some(origin)
    }
}

/// Scales `vector` to length one, unless it is zero, and returns the length that it had.
pub(crate) fn normalize(vector: &mut [f32]) -> f64 {
    let length = exact::dot(vector, vector).sqrt();
    if length > 0.0 {
        let inverse = length.recip();
        vector.iter_mut().for_each(|value| *value = (*value as f64 * inverse) as f32);
    }
    length
}
