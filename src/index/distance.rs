//! Recognizes the extension's distance functions, and the operator classes that order by them.

use crate::fmgr::exported_name;
use crate::types::Kind;
use pgrx::pg_sys::{self, Oid};
use vector_ann_search::codec::Metric;

#[derive(Clone, Copy)]
pub struct Distance {
    pub function: Oid,
    pub kind: Kind,
    pub metric: Metric,
}

impl Distance {
    pub fn of_function(function: Oid) -> Option<Distance> {
        let name = exported_name(function)?;
        let (kind, name) = name.split_once('_')?;
        let kind = [Kind::Vector, Kind::Halfvec, Kind::Sparsevec, Kind::Bit]
            .into_iter()
            .find(|each| each.name() == kind)?;
        let metric = match name {
            "l2_distance" => Metric::L2,
            "cosine_distance" => Metric::Cosine,
            "negative_inner_product" => Metric::Ip,
            "l1_distance" => Metric::L1,
            "hamming_distance" => Metric::Hamming,
            "jaccard_distance" => Metric::Jaccard,
            _ => return None,
        };
        Some(Distance { function, kind, metric })
    }

    pub(super) fn of_family(family: Oid, input: Oid) -> Option<Distance> {
        Distance::of_function(Distance::function_of_family(family, input)?)
    }

    /// The function behind an operator family's ordering operator.
    fn function_of_family(family: Oid, input: Oid) -> Option<Oid> {
        // SAFETY: catalog look-ups.
        unsafe {
            let operator = pg_sys::get_opfamily_member(family, input, input, 1);
            (operator != Oid::INVALID).then(|| pg_sys::get_opcode(operator))
        }
    }
}
