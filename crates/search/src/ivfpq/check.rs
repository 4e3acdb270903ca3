//! Checks each list's pages, and its product codes against its rows.

use super::directory::Directory;
use super::list::{List, Summary};
use super::quantizer::{Quantizer, blocks_in};
use crate::Result;
use crate::codec::{Codec, Metric};
use crate::index::Audit;
use crate::query::Blur;
use crate::rows::{Row, Rows};
use crate::store::Store;
use vector_ann_kernels::fastscan::{BLOCK_ROWS, Terms, fused_codes};

pub fn check(store: &dyn Store, codec: &Codec, audit: &mut Audit) -> Result<()> {
    let directory = Directory::read(store, codec)?;
    audit.claim(directory.model.directory.blocks())?;
    let centroids = directory.contents(store)?.centroids;
    for (list, centroid) in directory.lists().zip(centroids.iter()) {
        audit.attempt(|audit| list.tail().check(store, audit))?;
        audit
            .attempt(|audit| check_packed(store, codec, &directory.model.quantizer, list, centroid, audit))?;
    }
    Ok(())
}

fn check_packed(
    store: &dyn Store,
    codec: &Codec,
    quantizer: &Quantizer,
    list: List,
    centroid: Row,
    audit: &mut Audit,
) -> Result<()> {
    let (first, mut rows) = (list.code_blocks().start, Rows::new(codec.width()));
    list.read_packed(store, &mut |records| rows.extend(records))?;
    audit.claim(first..list.records().blocks().end)?;

    let worst = rows.iter().map(Blur::of).fold(Blur::default(), Blur::max);
    let stored = store.read(first, list.tag(), |page| Ok(Summary::of(page).blur()))?;
    let covers = stored.error >= worst.error && stored.norm_squared >= worst.norm_squared;
    audit.require(covers, first, "its summary does not fit its list");

    let fresh = quantizer.encode(rows.iter(), &centroid.decode(), codec.metric == Metric::Ip).0;
    // Below this, a residual is mostly rounding.
    let noise = 1e-3 * (centroid.norm_squared / codec.width() as f32).sqrt() + 1e-15;
    let mut fresh = fresh.iter();
    for block in list.code_blocks() {
        let agree = store.read(block, list.tag(), |page| {
            let mut stored = blocks_in(page.bytes(), quantizer.block_bytes());
            let mut wanted = fresh.by_ref().take(quantizer.blocks_per_page());
            let agree = |wanted| stored.next().is_some_and(|stored| blocks_agree(stored, wanted, noise));
            Ok(wanted.by_ref().map(agree).fold(true, |all, each| all & each) && stored.next().is_none())
        })?;
        audit.require(agree, block, "its product codes do not match their rows");
    }
    Ok(())
}

/// Another CPU may have rounded a few codes the other way, which also moves their row's terms.
fn blocks_agree(stored: (&Terms, &[u8]), wanted: (&Terms, &[u8]), noise: f32) -> bool {
    (0..BLOCK_ROWS).all(|row| {
        let [(bias, factor), (wanted_bias, wanted_factor)] =
            [stored.0, wanted.0].map(|terms| (terms.bias[row], terms.factor[row]));
        if !(bias.is_finite() && factor.is_finite() && wanted_bias.is_finite()) {
            return bias.is_nan() && wanted_bias.is_nan();
        }
        let codes = fused_codes(stored.1, row).zip(fused_codes(wanted.1, row));
        match codes.filter(|(stored, wanted)| stored != wanted).count() {
            _ if wanted_factor <= noise => factor <= 4.0 * noise,
            0 => (factor - wanted_factor).abs() <= 0.01 * wanted_factor,
            differing => differing <= 2 + stored.1.len() / BLOCK_ROWS / 16,
        }
    })
}
