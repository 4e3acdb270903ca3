//! Distances and comparisons.

use super::check::check_same_dimensions;
use super::datum::{Scratch, View};
use super::element::Element;
use super::repeated::Repeated;
use super::{Bits, Kind, Sparse, f16};
use pgrx::pg_sys::Datum;
use std::cmp::Ordering;
use vector_ann_formats::Type;
use vector_ann_kernels::sparse::Entries;
use vector_ann_kernels::{exact, halves, sparse};
use vector_ann_search::codec::Metric;
use zerocopy::IntoBytes;

trait Operand: Copy {
    /// What the type's distance kernels take.
    type Values;

    /// Checks the dimensions first.
    fn measure(self, other: Self, kernel: impl Fn(Self::Values, Self::Values) -> f64) -> f64;

    /// As arrays are ordered: by the first coordinate that differs, then by dimensions.
    fn compare(self, other: Self) -> Ordering;
}

impl<T: Element> Operand for &[T] {
    type Values = Self;

    #[inline(always)]
    fn measure(self, other: Self, kernel: impl Fn(Self, Self) -> f64) -> f64 {
        check_same_dimensions(T::TYPE, self.len(), other.len());
        kernel(self, other)
    }

    #[inline(always)]
    fn compare(self, other: Self) -> Ordering {
        if let (Some(a), Some(b)) = (self.first(), other.first())
            && a.rank() != b.rank()
        {
            return a.rank().cmp(&b.rank());
        }
        let blocks = self.as_chunks::<8>().0.iter().zip(other.as_chunks::<8>().0);
        let same = 8 * blocks.take_while(|(a, b)| a.as_bytes() == b.as_bytes()).count();
        self[same..].iter().map(|a| a.rank()).cmp(other[same..].iter().map(|b| b.rank()))
    }
}

impl<'a> Operand for Sparse<'a> {
    type Values = Entries<'a>;

    #[inline(always)]
    fn measure(self, other: Self, kernel: impl Fn(Entries<'a>, Entries<'a>) -> f64) -> f64 {
        check_same_dimensions(Type::Sparsevec, self.dimensions, other.dimensions);
        kernel((self.indices, self.values), (other.indices, other.values))
    }

    #[inline(always)]
    fn compare(self, other: Self) -> Ordering {
        let (a, b) = (self.indices.iter().zip(self.values), other.indices.iter().zip(other.values));
        let same = a.zip(b).take_while(|(a, b)| a == b).count();
        let next = |vector: Sparse| vector.indices.get(same).map_or(usize::MAX, |index| *index as usize);
        let first = next(self).min(next(other));
        if first >= self.dimensions.min(other.dimensions) {
            return self.dimensions.cmp(&other.dimensions);
        }
        let rank = |vector: Sparse| if next(vector) == first { vector.values[same].rank() } else { 0 };
        rank(self).cmp(&rank(other))
    }
}

/// What an index can order by.
trait Distances {
    fn distance(self, other: Self, metric: Metric) -> f64;
}

macro_rules! operators {
    ($($group:ident: $type:ty => $kernels:ident),*) => {$(
        impl Distances for $type {
            #[inline(always)]
            fn distance(self, other: Self, metric: Metric) -> f64 {
                match metric {
                    Metric::L2 => self.measure(other, $kernels::l2_squared).sqrt(),
                    Metric::Cosine => self.measure(other, $kernels::cosine_distance),
                    Metric::Ip => -self.measure(other, $kernels::dot),
                    Metric::L1 => self.measure(other, $kernels::l1),
                    Metric::Hamming | Metric::Jaccard => unreachable!("only bits have that distance"),
                }
            }
        }

        sql_functions! {
            in $group:

            fn l2_distance(a: Repeated<$type>, b: Repeated<$type>) -> f64 { a.scanned().distance(b.0, Metric::L2) }
            fn l2_squared_distance(a: Repeated<$type>, b: Repeated<$type>) -> f64 {
                a.scanned().measure(b.0, $kernels::l2_squared)
            }
            fn inner_product(a: Repeated<$type>, b: Repeated<$type>) -> f64 {
                a.scanned().measure(b.0, $kernels::dot)
            }
            fn negative_inner_product(a: Repeated<$type>, b: Repeated<$type>) -> f64 { a.scanned().distance(b.0, Metric::Ip) }
            fn cosine_distance(a: Repeated<$type>, b: Repeated<$type>) -> f64 { a.scanned().distance(b.0, Metric::Cosine) }
            fn l1_distance(a: Repeated<$type>, b: Repeated<$type>) -> f64 { a.scanned().distance(b.0, Metric::L1) }

            fn cmp(a: Repeated<$type>, b: Repeated<$type>) -> i32 { a.0.compare(b.0) as i32 }
            fn lt(a: Repeated<$type>, b: Repeated<$type>) -> bool { a.0.compare(b.0).is_lt() }
            fn le(a: Repeated<$type>, b: Repeated<$type>) -> bool { a.0.compare(b.0).is_le() }
            fn eq(a: Repeated<$type>, b: Repeated<$type>) -> bool { a.0.compare(b.0).is_eq() }
            fn ne(a: Repeated<$type>, b: Repeated<$type>) -> bool { a.0.compare(b.0).is_ne() }
            fn ge(a: Repeated<$type>, b: Repeated<$type>) -> bool { a.0.compare(b.0).is_ge() }
            fn gt(a: Repeated<$type>, b: Repeated<$type>) -> bool { a.0.compare(b.0).is_gt() }
        }
    )*};
}

operators!(vector: &[f32] => exact, halfvec: &[f16] => halves, sparsevec: Sparse<'_> => sparse);

/// The angle between unit vectors, in half turns.
fn angle(dot: f64) -> f64 {
    dot.clamp(-1.0, 1.0).acos() / std::f64::consts::PI
}

sql_functions! {
    fn vector_spherical_distance(a: &[f32], b: &[f32]) -> f64 { angle(a.measure(b, exact::dot)) }
    fn halfvec_spherical_distance(a: &[f16], b: &[f16]) -> f64 { angle(a.measure(b, halves::dot)) }
}

impl Distances for Bits<'_> {
    #[inline(always)]
    fn distance(self, other: Self, metric: Metric) -> f64 {
        if self.len != other.len {
            raise!(ERRCODE_DATA_EXCEPTION, "different bit lengths {} and {}", self.len, other.len);
        }
        metric.bit_distance(self.bytes, other.bytes)
    }
}

sql_functions! {
    in bit:

    fn hamming_distance(a: Repeated<Bits>, b: Repeated<Bits>) -> f64 { a.scanned().distance(b.0, Metric::Hamming) }
    fn jaccard_distance(a: Repeated<Bits>, b: Repeated<Bits>) -> f64 { a.scanned().distance(b.0, Metric::Jaccard) }
}

impl Kind {
    /// What the metric's operator returns, without the cost of a call through PostgreSQL.
    ///
    /// # Safety
    /// Both are values of this kind, toasted or not.
    #[inline]
    pub unsafe fn distance(self, metric: Metric, a: Datum, b: Datum) -> f64 {
        let (mut first, mut second) = (Scratch::default(), Scratch::default());
        // SAFETY: the caller's promise.
        let (a, b) = unsafe { (first.payload(a), second.payload(b)) };
        match self {
            Kind::Vector => <&[f32]>::of(a).distance(View::of(b), metric),
            Kind::Halfvec => <&[f16]>::of(a).distance(View::of(b), metric),
            Kind::Sparsevec => Sparse::of(a).distance(View::of(b), metric),
            Kind::Bit => Bits::of(a).distance(View::of(b), metric),
        }
    }
}
