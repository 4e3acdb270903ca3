//! The order in which a query takes the lists, and what each one costs it.

use crate::query::Query;
use crate::rows::{Row, Rows, score_each};
use std::borrow::Cow;
use vector_ann_kernels::panel::Panel;
use vector_ann_kernels::select::Smallest;

#[derive(Clone, Copy)]
pub struct Stop {
    pub list: usize,
    /// The centroid's score.
    pub score: f32,
    /// The effort that a search must be allowed in order to read this list.
    pub toll: f32,
}

/// The lists in the order of their centroids' scores.
///
/// A list's toll is the rows before it, times the cube of how much farther it is than the nearest list
/// (in squared distance). So a query deep inside a cluster stops early and one between many goes on. At
/// equal recall that reads about a quarter fewer rows than a fixed number of lists does.
pub struct Route<'a> {
    order: Smallest,
    scores: Cow<'a, [f32]>,
    /// What `scores` leave out.
    own_term: f32,
    /// Makes inner-product scores positive, as squared distances are.
    shift: f32,
    nearest: Option<f32>,
    rows: f32,
    /// The score and the toll of the last stop.
    last: (f32, f32),
}

impl<'a> Route<'a> {
    /// `scores` are padded with NaN to whole groups. `reach` is the longest centroid's length.
    pub(super) fn new(scores: Cow<'a, [f32]>, query: &Query, reach: f32) -> Route<'a> {
        let shift = if query.gauge.is_product() { 2.0 * reach - query.gauge.score_of_origin() } else { 0.0 };
        Route::with_terms(scores, query.gauge.own_term(), shift)
    }

    fn with_terms(scores: Cow<'a, [f32]>, own_term: f32, shift: f32) -> Route<'a> {
        let order = Smallest::of(scores.as_chunks().0);
        Route { order, scores, own_term, shift, nearest: None, rows: 0.0, last: (f32::NAN, 0.0) }
    }

    /// The nearest list's squared distance, once that list has been taken.
    pub fn nearest(&self) -> Option<f32> {
        self.nearest
    }

    /// `sizes` gives the rows that count in a list.
    #[inline]
    pub fn next(&mut self, sizes: impl Fn(usize) -> u32) -> Option<Stop> {
        let list = self.order.pop()?;
        let (score, size) = (self.scores[list] + self.own_term, sizes(list));
        let distance = score + self.shift;
        // An overlong list is stored as several with one centroid, and they go together.
        if score != self.last.0 {
            self.last = (
                score,
                self.nearest.map_or(0.0, |nearest| self.rows * (distance / nearest).max(1.0).powi(3)),
            );
        }
        if size > 0 && self.nearest.is_none() {
            // A query that sits on a centroid still has neighbours in the next lists.
            let second = self.order.peek().map_or(0.0, |second| second + self.own_term + self.shift);
            self.nearest = Some(distance.max(second / 2.0).max(f32::MIN_POSITIVE));
        }
        self.rows += size as f32;
        Some(Stop { list, score, toll: self.last.1 })
    }
}

/// Routes many queries, with a matrix product.
pub struct Router {
    centroids: Panel,
    reach: f32,
}

impl Router {
    pub(crate) fn new(rows: &Rows, is_product: bool, reach: f32) -> Router {
        Router { centroids: rows.panel_for(is_product), reach }
    }

    /// Calls `follow` with the number and the route of each of the `chosen` queries.
    pub fn for_each(&self, queries: &[Query], chosen: &[u32], mut follow: impl FnMut(usize, Route)) {
        let probes = chosen.iter().map(|at| queries[*at as usize].probe(f32::NAN));
        score_each(&self.centroids, probes, &mut Vec::new(), |at, scores| {
            let at = chosen[at] as usize;
            follow(at, Route::new(scores.into(), &queries[at], self.reach))
        });
    }

    /// The same for stored rows, by Euclidean distance.
    pub fn for_rows(&self, rows: &[Row], mut follow: impl FnMut(usize, Route)) {
        score_each(
            &self.centroids,
            rows.iter().map(|row| row.probe(f32::NAN)),
            &mut Vec::new(),
            |at, scores| follow(at, Route::with_terms(scores.into(), rows[at].norm_squared, 0.0)),
        );
    }
}
