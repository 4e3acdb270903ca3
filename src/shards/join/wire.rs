//! What travels for a join: a batch of queries out, and their answers back. Either is checked when it is read.

use crate::types::MAX_EXPANDED;
use crate::types::output::Output;
use base64::Engine;
use base64::engine::{Simd, general_purpose::PAD};
use base64::write::EncoderWriter;
use pgrx::pg_sys::Datum;
use std::io::Write;
use std::ops::Range;
use std::time::{Duration, Instant};
use vector_ann_search::codec::Metric;
use vector_ann_search::join::{Codes, JoinMethod, Layout, Queries, Settings};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const VERSION: u32 = 1;
/// More than `knn_join` ever asks for: of `k`, and of the candidates for one query.
const MOST_ROWS: f32 = 1e9;

const LAYOUTS: [Layout; 3] = [Layout::Dense, Layout::Bits, Layout::Sparse];
const METRICS: [Metric; 6] =
    [Metric::L2, Metric::Cosine, Metric::Ip, Metric::L1, Metric::Hamming, Metric::Jaccard];
const METHODS: [JoinMethod; 4] = [JoinMethod::Auto, JoinMethod::Exact, JoinMethod::Pq, JoinMethod::PqVerify];
const CODES: [Codes; 3] = [Codes::Auto, Codes::Long, Codes::Short];

pub fn refuse() -> ! {
    raise!(ERRCODE_PROTOCOL_VIOLATION, "a message between a join and its shard is not valid";
        hint: "Every server must run the same version of vector_ann.")
}

/// A request is this, and then each query as its length and its words, all in base64.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    version: u32,
    /// Places in `LAYOUTS`, `METRICS`, `METHODS` and `CODES`.
    choices: [u8; 4],
    k: u32,
    recall: f32,
    confidence: f32,
    /// Each of these three is NaN if it was not given.
    alpha: f32,
    pvf: f32,
    seconds: f32,
    max_distance: f64,
}

/// A `text` in the current memory context.
pub fn write_request(settings: &Settings, queries: &Queries, part: Range<usize>) -> Datum {
    fn place<T: PartialEq>(all: &[T], one: T) -> u8 {
        all.iter().position(|each| *each == one).expect("every choice is listed") as u8
    }
    let Settings { metric, k, max_distance, recall, method, alpha, confidence, pvf, codes, deadline } =
        *settings;
    let seconds = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).as_secs_f32());
    let [alpha, pvf, seconds] = [alpha, pvf, seconds].map(|value| value.unwrap_or(f32::NAN));
    let choices = [
        place(&LAYOUTS, queries.layout()),
        place(&METRICS, metric),
        place(&METHODS, method),
        place(&CODES, codes),
    ];
    let head = Head {
        version: VERSION,
        choices,
        k: k as u32,
        recall,
        confidence,
        alpha,
        pvf,
        seconds,
        max_distance,
    };
    let queries = part.map(|at| queries.get(at as u32));
    let len = size_of::<Head>() + queries.clone().map(|query| 4 + size_of_val(query)).sum::<usize>();
    // It is encoded in place: fresh memory for a copy would cost more than the encoding.
    let (mut text, engine) = (Output::varlena([0u8; 0], len.div_ceil(3) * 4), Simd::standard(PAD));
    let mut encoder = EncoderWriter::new(text.body::<u8>(), &engine);
    let mut write = |bytes: &[u8]| encoder.write_all(bytes).expect("the text has room");
    write(head.as_bytes());
    for query in queries {
        write((query.len() as u32).as_bytes());
        write(query.as_bytes());
    }
    // That writes the last bytes.
    drop(encoder);
    text.finish()
}

pub struct Request {
    pub settings: Settings,
    pub layout: Layout,
    words: Vec<f32>,
}

impl Request {
    pub fn read(text: &[u8]) -> Option<Request> {
        let mut words = Vec::new();
        words.try_reserve_exact(text.len() / 16 * 3 + 4).ok()?;
        words.resize(words.capacity(), 0.0f32);
        let len =
            Simd::standard(PAD).decode_slice(text, words.as_mut_bytes()).ok().filter(|len| len % 4 == 0)?;
        words.truncate(len / 4);
        let (head, _) = Head::read_from_prefix(words.as_bytes()).ok()?;
        let [layout, metric, method, codes] = head.choices.map(usize::from);
        let [alpha, pvf, seconds] =
            [head.alpha, head.pvf, head.seconds].map(|value| Some(value).filter(|value| !value.is_nan()));
        let is_in_range = head.version == VERSION
            && head.k > 0
            && [Some(1.0), alpha, pvf]
                .iter()
                .flatten()
                .all(|times| *times >= 1.0 && times * head.k as f32 <= MOST_ROWS)
            && [head.recall, head.confidence].iter().all(|share| (0.0..=1.0).contains(share))
            && !head.max_distance.is_nan();
        let deadline = match seconds {
            Some(seconds) => Some(Instant::now().checked_add(Duration::try_from_secs_f32(seconds).ok()?)?),
            None => None,
        };
        let settings = Settings {
            method: *METHODS.get(method)?,
            codes: *CODES.get(codes)?,
            confidence: head.confidence,
            max_distance: head.max_distance,
            alpha,
            pvf,
            deadline,
            ..Settings::new(*METRICS.get(metric)?, head.k as usize, head.recall)
        };
        is_in_range.then_some(Request { settings, layout: *LAYOUTS.get(layout)?, words })
    }

    pub fn queries(&self) -> impl Iterator<Item = &[f32]> {
        let mut rest = &self.words[size_of::<Head>() / 4..];
        std::iter::from_fn(move || {
            let (len, words) = rest.split_first()?;
            let split = words.split_at_checked(len.to_bits() as usize);
            let (query, more) =
                split.filter(|(query, _)| is_valid(self.layout, query)).unwrap_or_else(|| refuse());
            rest = more;
            Some(query)
        })
    }
}

/// Whether a column could have held this value.
fn is_valid(layout: Layout, words: &[f32]) -> bool {
    let are_finite = |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
    let Some((first, rest)) = words.split_first() else { return false };
    let dimensions = first.to_bits();
    match layout {
        Layout::Dense => words.len() <= MAX_EXPANDED && are_finite(words),
        Layout::Bits => dimensions > 0 && rest.len() == dimensions.div_ceil(32) as usize,
        Layout::Sparse => {
            let (indices, values) = rest.split_at(rest.len() / 2);
            let bounds = indices.iter().map(|index| index.to_bits()).chain([dimensions]);
            dimensions > 0
                && indices.len() == values.len()
                && bounds.is_sorted_by(|a, b| a < b)
                && are_finite(values)
        }
    }
}

/// A reply is this, and then pairs. A shard may send several replies to one request.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Summary {
    /// Of the keys' text.
    pub encoding: i64,
    pub compared: u64,
    pub verified: u64,
    pub fell_short: u64,
}

pub enum TargetKey<'a> {
    Null,
    Integer(i64),
    Text(&'a [u8]),
}

pub struct Pair<'a> {
    /// Its place in the request.
    pub query: u32,
    pub distance: f64,
    pub key: TargetKey<'a>,
}

/// In the place of a key's length.
const NULL_KEY: u32 = u32::MAX;
const INTEGER_KEY: u32 = u32::MAX - 1;

impl<'a> Pair<'a> {
    pub fn write(&self, reply: &mut Vec<u8>) {
        let (len, key) = match &self.key {
            TargetKey::Null => (NULL_KEY, &[][..]),
            TargetKey::Integer(key) => (INTEGER_KEY, key.as_bytes()),
            TargetKey::Text(key) => (key.len() as u32, *key),
        };
        for part in [[self.query, len].as_bytes(), self.distance.as_bytes(), key] {
            reply.extend_from_slice(part);
        }
    }

    /// The first pair of `bytes`, and what follows it.
    pub fn read(bytes: &'a [u8]) -> Option<(Pair<'a>, &'a [u8])> {
        let ([query, len], rest) = <[u32; 2]>::read_from_prefix(bytes).ok()?;
        let (distance, rest) = f64::read_from_prefix(rest).ok()?;
        let (key, rest) = match len {
            NULL_KEY => (TargetKey::Null, rest),
            INTEGER_KEY => {
                i64::read_from_prefix(rest).ok().map(|(key, rest)| (TargetKey::Integer(key), rest))?
            }
            len => rest.split_at_checked(len as usize).map(|(key, rest)| (TargetKey::Text(key), rest))?,
        };
        Some((Pair { query, distance, key }, rest))
    }
}
