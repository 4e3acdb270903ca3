//! Shingles, signatures and keys for sets under Jaccard similarity.

use super::text::{Encoding, Text, text_array};
use super::{bigints, list, reserved, within};
use crate::types::array::Array;
use crate::types::output::Output;
use pgrx::pg_sys;
use vector_ann_hashing::minhash::{self, MAX_HASHES};
use vector_ann_hashing::shingles;

const MAX_SHINGLE: usize = 256;
const MAX_TEXT_BYTES: usize = 16 << 20;
/// A set starts with room for at most this many, since a long text may have few distinct shingles.
const FIRST_ROOM: usize = 4096;

type Set<'a> = foldhash::HashSet<&'a [u8]>;

fn set_for<'a>(most: usize) -> Set<'a> {
    Set::with_capacity_and_hasher(most.min(FIRST_ROOM), Default::default())
}

/// Whether `element` is new.
#[inline]
fn insert<'a>(set: &mut Set<'a>, element: &'a [u8]) -> bool {
    pgrx::check_for_interrupts!();
    reserved(set.try_reserve(1));
    set.insert(element)
}

fn distinct<'a>(shingles: impl Iterator<Item = &'a str>, most: usize, encoding: Encoding) -> Output {
    let mut seen = set_for(most);
    let new = shingles.map(str::as_bytes).filter(move |shingle| insert(&mut seen, shingle));
    text_array(new.map(|shingle| encoding.of_utf8(shingle)), most.min(FIRST_ROOM))
}

fn set_of<'a>(array: &Array<'a>) -> Set<'a> {
    let mut set = set_for(array.positions());
    array.texts().for_each(|element| _ = insert(&mut set, element));
    set
}

fn signature<'a>(array: &Array<'a>) -> &'a [u32] {
    array.as_list().filter(|hashes| (1..=MAX_HASHES).contains(&hashes.len())).unwrap_or_else(|| {
        raise!(
            ERRCODE_INVALID_PARAMETER_VALUE, "array is not a MinHash signature";
            detail: "A signature is a list of 1 to {MAX_HASHES} integers, none of them null.";
            hint: "Make one with minhash(elements, hashes)."
        )
    })
}

sql_functions! {
    fn shingles(text: Text, n: i32, unit: Text) -> Output {
        let n = within("n", n, 1..=MAX_SHINGLE, "Try 5 characters, or 3 words.");
        if text.0.len() > MAX_TEXT_BYTES {
            raise!(
                ERRCODE_PROGRAM_LIMIT_EXCEEDED, "text of {} bytes is too long for shingles", text.0.len();
                hint: "Split it into parts of at most {MAX_TEXT_BYTES} bytes."
            );
        }
        let encoding = Encoding::of_database();
        let text = str::from_utf8(encoding.to_utf8(text.0))
            .unwrap_or_else(|_| raise!(ERRCODE_CHARACTER_NOT_IN_REPERTOIRE, "text is not valid UTF-8"));
        let is = |names: [&str; 2]| names.iter().any(|name| name.as_bytes().eq_ignore_ascii_case(unit.0));
        if is(["characters", "character"]) {
            distinct(shingles::of_characters(text, n), text.len(), encoding)
        } else if is(["words", "word"]) {
            let mut spaced = String::new();
            reserved(spaced.try_reserve(text.len()));
            shingles::single_spaced(text, &mut spaced);
            distinct(shingles::of_words(&spaced, n), text.len() / 4, encoding)
        } else {
            raise!(
                ERRCODE_INVALID_PARAMETER_VALUE, "unit must be 'characters' or 'words'";
                hint: "Characters suit short texts, and words long ones."
            )
        }
    }

    fn jaccard_similarity(a: Array, b: Array) -> Option<f64> {
        let (a, b) = (set_of(&a), set_of(&b));
        let shared = a.intersection(&b).inspect(|_| { pgrx::check_for_interrupts!(); }).count();
        let either = a.len() + b.len() - shared;
        (either > 0).then(|| shared as f64 / either as f64)
    }

    fn minhash(elements: Array, hashes: i32) -> Option<Output> {
        let hint = "128 hashes estimate a similarity to about 0.04.";
        let hashes = within("hashes", hashes, 1..=MAX_HASHES, hint);
        let encoding = Encoding::of_database();
        let elements = elements.texts().map(|element| {
            pgrx::check_for_interrupts!();
            encoding.to_utf8(element)
        });
        minhash::signature(elements, hashes).map(|signature| list(pg_sys::INT4OID, &signature))
    }

    fn minhash_similarity(a: Array, b: Array) -> f64 {
        let (a, b) = (signature(&a), signature(&b));
        if a.len() != b.len() {
            raise!(
                ERRCODE_DATA_EXCEPTION, "different signature lengths {} and {}", a.len(), b.len();
                hint: "Make both with the same number of hashes."
            );
        }
        minhash::similarity(a, b)
    }

    fn minhash_keys(array: Array, bands: i32) -> Output {
        let signature = signature(&array);
        let hint = "A band needs at least one of the signature's hashes.";
        bigints(&minhash::keys(signature, within("bands", bands, 1..=signature.len(), hint)))
    }
}
