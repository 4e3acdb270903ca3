//! Reads a panel's bytes where they are stored.

use crate::LANES;
use crate::lanes::Lanes;
use std::array::from_fn;

/// Reads row `at` back out of [`Panel::bytes`](super::Panel::bytes).
pub fn unpack_row(bytes: &[u8], at: usize, code: &mut [i8]) {
    let lines = &bytes.as_chunks::<64>().0[at / LANES * code.len() / 4..];
    for (word, line) in code.as_chunks_mut::<4>().0.iter_mut().zip(lines) {
        *word = line.as_chunks::<4>().0[at % LANES].map(|byte| (byte ^ 0x80) as i8);
    }
}

dispatch! {
    /// Adds to `dots` the products of one code with a piece of [`Panel::bytes`](super::Panel::bytes) that starts `offset`
    /// bytes in, so that a panel can be read where it lies, page by page. Pieces are cut at multiples of 64.
    pub fn add_dots<L>(code: &[i8], piece: &[u8], offset: usize, dots: &mut [[i32; LANES]]) {
        let words: &[[i8; 4]] = code.as_chunks().0;
        let (mut lines, mut step) = (piece.as_chunks::<64>().0, offset / 64 % words.len());
        let whole = L::LINE_OFFSET * code.iter().fold(0i32, |sum, code| sum.wrapping_add(*code as i32));
        for dots in &mut dots[offset / 64 / words.len()..] {
            let Some(group) = lines.split_off(..lines.len().min(words.len() - step)).filter(|group| !group.is_empty())
            else {
                break;
            };
            // Four running sums hide the latency of the product.
            let mut sums = [L::sums(if step == 0 { -whole } else { 0 }), L::sums(0), L::sums(0), L::sums(0)];
            let (quads, rest) = group.as_chunks::<4>();
            let (word_quads, word_rest) = words[step..step + group.len()].as_chunks::<4>();
            for (quad, words) in quads.iter().zip(word_quads) {
                for at in 0..4 {
                    sums[at] = L::add_products(sums[at], L::rows(&quad[at]), words[at]);
                }
            }
            for (line, word) in rest.iter().zip(word_rest) {
                sums[0] = L::add_products(sums[0], L::rows(line), *word);
            }
            for sums in sums {
                let totals = L::totals(sums);
                *dots = from_fn(|lane| dots[lane].wrapping_add(totals[lane]));
            }
            step = 0;
        }
    }
}
