//! What an index takes: a column's value, or a query.

use crate::codec::Metric;
use std::borrow::Cow;

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Dense(Cow<'a, [f32]>),
    /// The bytes are padded with zeros.
    Bits {
        len: usize,
        bytes: Vec<u8>,
    },
    /// The indices ascend.
    Sparse {
        dimensions: usize,
        indices: Vec<u32>,
        values: Vec<f32>,
    },
}

impl Value<'_> {
    pub fn dimensions(&self) -> usize {
        match self {
            Value::Dense(values) => values.len(),
            Value::Bits { len: dimensions, .. } | Value::Sparse { dimensions, .. } => *dimensions,
        }
    }

    /// The most dimensions that an index takes of this kind of value.
    pub fn max_dimensions(&self) -> usize {
        match self {
            Value::Dense(_) => crate::index::MAX_DIMENSIONS,
            Value::Bits { .. } => 8 * crate::index::MAX_DIMENSIONS,
            Value::Sparse { .. } => u32::MAX as usize,
        }
    }

    /// What the metric's SQL operator returns, if the two values and the metric go together.
    pub fn distance(&self, other: &Value, metric: Metric) -> Option<f64> {
        match (self, other) {
            _ if self.dimensions() != other.dimensions() => None,
            (Value::Dense(a), Value::Dense(b)) => Some(metric.distance(a, b)),
            (Value::Bits { bytes: a, .. }, Value::Bits { bytes: b, .. }) => {
                metric.is_for_bits().then(|| metric.bit_distance(a, b))
            }
            (Value::Sparse { indices, values, .. }, Value::Sparse { indices: others, values: more, .. }) => {
                (!metric.is_for_bits()).then(|| metric.sparse_distance((indices, values), (others, more)))
            }
            _ => None,
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Value::Dense(values) => Value::Dense(values.into_owned().into()),
            Value::Bits { len, bytes } => Value::Bits { len, bytes },
            Value::Sparse { dimensions, indices, values } => Value::Sparse { dimensions, indices, values },
        }
    }
}

impl<'a> From<&'a [f32]> for Value<'a> {
    fn from(values: &'a [f32]) -> Value<'a> {
        Value::Dense(values.into())
    }
}
