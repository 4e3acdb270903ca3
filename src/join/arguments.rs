//! The arguments of `knn_join` and its relatives, checked.

use crate::error::shown;
use crate::fmgr::Call;
use crate::settings::TARGET_RECALL;
use pgrx::pg_sys::{self, Datum, Oid};
use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};
use vector_ann_search::codec::Metric;
use vector_ann_search::join::{Codes, JoinMethod, Settings};

const MAX_K: i32 = 100_000;
/// The most that `alpha * k` and `pvf * k` may be.
const MAX_CANDIDATES: f64 = 1e7;
/// A longer budget is as good as endless.
const LONGEST_SECONDS: f64 = 1e8;

const METRICS: &[(&str, Metric)] = &[
    ("l2", Metric::L2),
    ("cosine", Metric::Cosine),
    ("ip", Metric::Ip),
    ("l1", Metric::L1),
    ("hamming", Metric::Hamming),
    ("jaccard", Metric::Jaccard),
    // Other names that people know them by.
    ("euclidean", Metric::L2),
    ("<->", Metric::L2),
    ("<=>", Metric::Cosine),
    ("inner_product", Metric::Ip),
    ("dot", Metric::Ip),
    ("<#>", Metric::Ip),
    ("<+>", Metric::L1),
    ("<~>", Metric::Hamming),
    ("<%>", Metric::Jaccard),
];
const METHODS: &[(&str, JoinMethod)] = &[
    ("auto", JoinMethod::Auto),
    ("exact", JoinMethod::Exact),
    ("pq", JoinMethod::Pq),
    ("pq_verify", JoinMethod::PqVerify),
];
const CODES: &[(&str, Codes)] = &[("auto", Codes::Auto), ("long", Codes::Long), ("short", Codes::Short)];

/// How a function's arguments give the types of its keys.
#[derive(Clone, Copy, PartialEq)]
pub enum KeyTypes {
    Bigint,
    /// By an argument of that type before each SELECT.
    Named,
    Any,
}

pub struct Side {
    pub name: &'static str,
    pub text: CString,
    /// `None` accepts any.
    pub key_type: Option<Oid>,
}

pub struct Arguments {
    pub queries: Side,
    /// `None` joins the queries with themselves.
    pub targets: Option<Side>,
    pub settings: Settings,
    pub exclude_self: bool,
}

/// Hands out a call's arguments in order.
struct Reader(Call, usize);

impl Reader {
    fn next(&mut self) -> Option<Datum> {
        self.1 += 1;
        // SAFETY: `Arguments` asks for no more arguments than there are.
        let argument = unsafe { self.0.argument(self.1 - 1) };
        (!argument.isnull).then_some(argument.value)
    }

    fn text(&mut self) -> Option<CString> {
        // SAFETY: `Arguments` asks for each argument by its type.
        self.next()
            .map(|text| unsafe { CStr::from_ptr(pg_sys::text_to_cstring(text.cast_mut_ptr())) }.to_owned())
    }

    fn side(&mut self, name: &'static str, keys: KeyTypes) -> Side {
        let key_type = match keys {
            KeyTypes::Bigint => Some(pg_sys::INT8OID),
            KeyTypes::Named => {
                self.1 += 1;
                // SAFETY: the call is in progress.
                Some(unsafe { pg_sys::get_fn_expr_argtype((*self.0.0).flinfo, self.1 as i32 - 1) })
            }
            KeyTypes::Any => None,
        };
        Side { name, text: required(name, self.text()), key_type }
    }

    /// Reads `k`, `metric` and `recall`.
    fn settings(&mut self) -> Settings {
        let k = required("k", self.next()).value() as i32;
        if !(1..=MAX_K).contains(&k) {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "k cannot be {k}"; hint: "It must be from 1 to {MAX_K}.");
        }
        let metric = self.choice("metric", METRICS, 6);
        let recall = self.number(
            "recall",
            |recall| recall > 0.0 && recall <= 1.0,
            "more than 0 and at most 1, such as 0.95",
        );
        Settings::new(metric, k as usize, recall.unwrap_or(TARGET_RECALL.get()) as f32)
    }

    fn number(&mut self, name: &str, is_allowed: impl Fn(f64) -> bool, allowed: &str) -> Option<f64> {
        let value = f64::from_bits(self.next()?.value() as u64);
        if !is_allowed(value) {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "{name} cannot be {value}"; hint: "It must be {allowed}.");
        }
        Some(value)
    }

    /// NULL stands for the first choice. The hint names the first `listed` of them.
    fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)], listed: usize) -> T {
        let Some(typed) = self.text() else { return choices[0].1 };
        let typed = shown(&typed);
        choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(typed.trim())).map(|choice| choice.1).unwrap_or_else(|| {
            let names: Vec<_> = choices[..listed].iter().map(|choice| format!("'{}'", choice.0)).collect();
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "unknown {name} \"{typed}\""; hint: "Use one of {}.", names.join(", "))
        })
    }
}

fn required<T>(name: &str, value: Option<T>) -> T {
    value.unwrap_or_else(|| raise!(ERRCODE_NULL_VALUE_NOT_ALLOWED, "{name} cannot be NULL"))
}

impl Arguments {
    /// # Safety
    /// `call` is a call of `knn_graph`.
    pub unsafe fn of_graph(call: Call, keys: KeyTypes) -> Arguments {
        let mut reader = Reader(call, 0);
        let queries = reader.side("rows", keys);
        Arguments { queries, targets: None, settings: reader.settings(), exclude_self: true }
    }

    /// # Safety
    /// `call` is a call of `knn_join` or `knn_join_explain`.
    pub unsafe fn of_join(call: Call, keys: KeyTypes) -> Arguments {
        // SAFETY: the caller's promise.
        if keys == KeyTypes::Bigint && [0, 2].iter().all(|at| unsafe { call.argument(*at) }.isnull) {
            // PostgreSQL takes a text key and an integer key for `queries` and `k`.
            raise!(ERRCODE_NULL_VALUE_NOT_ALLOWED, "queries cannot be NULL";
                hint: "With the keys' types, give k by name: knn_join(NULL::text, queries, NULL::int, targets, k => 5).");
        }
        let mut reader = Reader(call, 0);
        let (queries, targets) = (reader.side("queries", keys), reader.side("targets", keys));
        let mut settings = reader.settings();
        settings.method = reader.choice("method", METHODS, METHODS.len());
        let most = (MAX_CANDIDATES / settings.k as f64).floor();
        let mut factor = |name| {
            reader.number(
                name,
                |times| (1.0..=most).contains(&times),
                &format!("from 1 to {most} for this k"),
            )
        };
        (settings.alpha, settings.pvf) =
            (factor("alpha").map(|alpha| alpha as f32), factor("pvf").map(|pvf| pvf as f32));
        let confidence = reader.number(
            "confidence",
            |chance| chance > 0.0 && chance < 1.0,
            "between 0 and 1, such as 0.8",
        );
        settings.confidence = confidence.map_or(settings.confidence, |confidence| confidence as f32);
        settings.codes = reader.choice("codes", CODES, CODES.len());
        if settings.method == JoinMethod::Pq {
            // Nothing is verified, so there is nothing to keep more candidates for.
            settings.pvf = None;
        }
        let max_distance =
            reader.number("max_distance", |distance| !distance.is_nan(), "a number, or NULL for none");
        settings.max_distance = max_distance.unwrap_or(f64::INFINITY);
        let exclude_self = reader.next().is_some_and(|flag| flag.value() != 0);
        // SAFETY: it is an interval, which is never toasted.
        let budget = reader.next().map(|budget| unsafe { *budget.cast_mut_ptr::<pg_sys::Interval>() });
        settings.deadline = budget.and_then(|pg_sys::Interval { time, day, month }| {
            let seconds = time as f64 / 1e6 + (day as f64 + 30.0 * month as f64) * 86400.0;
            if seconds <= 0.0 {
                raise!(ERRCODE_INVALID_PARAMETER_VALUE, "time_budget must be more than zero"; hint: "Give it as in time_budget => '500 ms'.");
            }
            Instant::now().checked_add(Duration::from_secs_f64(seconds.min(LONGEST_SECONDS)))
        });
        Arguments { queries, targets: Some(targets), settings, exclude_self }
    }
}
