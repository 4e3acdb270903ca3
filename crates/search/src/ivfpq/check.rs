//! Checks each list's pages, and its product codes against its rows.

use super::blocks::{CodeBlock, blocks_in};
use super::directory::Directory;
use super::list::List;
use super::quantizer::Encoder;
use crate::Result;
use crate::codec::{Codec, Metric};
use crate::index::Audit;
use crate::query::Blur;
use crate::rows::{Row, Rows};
use crate::store::Store;
use vector_ann_kernels::fastscan::{BLOCK_ROWS, fused_codes};

pub fn check(store: &dyn Store, codec: &Codec, audit: &mut Audit) -> Result<()> {
    let directory = Directory::read(store, codec)?;
    audit.claim(directory.model.directory.blocks())?;
    directory.model.quantizer.axes.iter().try_for_each(|axes| audit.claim(axes.blocks()))?;
    let encoder = Encoder::load(store, &directory.model.quantizer, codec.width())?;
    let centroids = directory.contents(store)?.centroids;
    for (list, centroid) in directory.lists().zip(centroids.iter()) {
        audit.attempt(|audit| list.tail().check(store, audit))?;
        audit.attempt(|audit| check_packed(store, codec, &encoder, list, centroid, audit))?;
    }
    Ok(())
}

fn check_packed(
    store: &dyn Store,
    codec: &Codec,
    encoder: &Encoder,
    list: List,
    centroid: Row,
    audit: &mut Audit,
) -> Result<()> {
    let (first, mut rows, quantizer) =
        (list.code_blocks().start, Rows::new(codec.width()), &encoder.quantizer);
    list.read_packed(store, &mut |records| rows.extend(records))?;
    let stubs = list.read_stubs(store)?;
    audit.claim(list.packed_blocks())?;

    let worst = rows.iter().map(Blur::of).fold(Blur::default(), Blur::max);
    let stored = list.summary(store)?.blur();
    let covers = stored.error >= worst.error && stored.norm_squared >= worst.norm_squared;
    audit.require(covers, first, "its summary does not fit its list");

    let fresh = encoder.encode(rows.iter(), centroid, codec.metric == Metric::Ip).0;
    // Below this, a residual is mostly rounding.
    let noise = 1e-3 * (centroid.norm_squared / codec.width() as f32).sqrt() + 1e-15;
    let (mut fresh, mut stubs) = (fresh.each_row(), stubs.iter());
    let mut blocks_left = (list.entry.packed as usize).div_ceil(BLOCK_ROWS);
    for block in list.code_blocks() {
        let wanted = blocks_left.min(quantizer.blocks_per_page());
        blocks_left -= wanted;
        let agree = store.read(block, list.tag(), |page| {
            let mut stored = blocks_in(page.bytes(), quantizer.block_bytes());
            let mut agree = true;
            for block in (0..wanted).map(|_| stored.next()) {
                for row in 0..BLOCK_ROWS {
                    agree &= match fresh.next() {
                        Some((fresh, _)) => block.is_some_and(|block| codes_agree(block, fresh, row, noise)),
                        None => match stubs.next() {
                            Some(stub) => block.is_some_and(|block| stub.seals(block, row)),
                            None => block.is_some_and(|block| block.0.bias[row].is_nan()),
                        },
                    };
                }
            }
            Ok(agree && stored.next().is_none())
        })?;
        audit.require(agree, block, "its product codes do not match their rows");
    }
    Ok(())
}

/// Another CPU may have rounded a few codes the other way, which also moves their row's terms.
fn codes_agree(stored: CodeBlock, wanted: CodeBlock, row: usize, noise: f32) -> bool {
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
}
