//! How the ends of an edge are compared.
//!
//! A node prefers the edges of the lowest *rank*, which is usually their length. Under inner product the nearest
//! rows may be just the shortest, which no search wants. There an edge ranks by the product of its ends.

use super::node::{Link, NodeId};
use crate::codec::{Codec, Metric};
use crate::query::Query;
use crate::rows::Row;
use crate::space::Space;
use vector_ann_kernels::int8;

pub struct Ruler {
    space: Space,
    /// Where the zero vector lies, if edges rank by products.
    origin: Option<Vec<f32>>,
}

impl Ruler {
    pub fn new(codec: &Codec) -> Ruler {
        Ruler { space: codec.space(), origin: (codec.metric == Metric::Ip).then(|| codec.origin()).flatten() }
    }

    pub fn is_by_product(&self) -> bool {
        self.origin.is_some()
    }

    /// What a row's squared length, less a constant, takes off the rank of an edge to it.
    #[inline]
    pub fn favour(&self, row: Row) -> f32 {
        self.origin
            .as_ref()
            .map_or(0.0, |origin| row.norm_squared - 2.0 * row.scale * int8::dot(origin, row.code))
    }

    /// A query whose scores sort as the ranks of the row's edges do.
    pub fn query(&self, row: Row) -> Query {
        match &self.origin {
            Some(origin) => Query::of_row(self.space, Metric::Ip, Some(origin), row),
            None => Query::for_linking(self.space, row),
        }
    }

    #[inline]
    pub fn links_from<'a>(&'a self, from: Row<'a>) -> impl Fn(NodeId, Row) -> Link + 'a {
        let own = self.favour(from);
        move |target, to| {
            let length = self.space.separation(from, to);
            Link { target, length, rank: length + (own - self.favour(to)), pinned: false }
        }
    }
}
