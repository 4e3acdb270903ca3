//! `knn_join`'s arguments, checked.

use crate::fmgr::Call;
use crate::settings::TARGET_RECALL;
use pgrx::pg_sys::{self, Datum, Oid};
use std::ffi::{CStr, CString};
use vector_ann_search::codec::Metric;
use vector_ann_search::join::{Codes, JoinMethod, Settings};

const MAX_K: i32 = 100_000;
/// The most that `alpha * k` and `pvf * k` may be.
const MAX_CANDIDATES: f64 = 1e7;

const METRICS: &[(&str, Metric)] = &[
    ("l2", Metric::L2),
    ("cosine", Metric::Cosine),
    ("ip", Metric::Ip),
    ("l1", Metric::L1),
    // Other names that people know them by.
    ("euclidean", Metric::L2),
    ("<->", Metric::L2),
    ("<=>", Metric::Cosine),
    ("inner_product", Metric::Ip),
    ("<#>", Metric::Ip),
    ("<+>", Metric::L1),
];
const METHODS: &[(&str, JoinMethod)] = &[
    ("auto", JoinMethod::Auto),
    ("exact", JoinMethod::Exact),
    ("pq", JoinMethod::Pq),
    ("pq_verify", JoinMethod::PqVerify),
];
const CODES: &[(&str, Codes)] = &[("auto", Codes::Auto), ("long", Codes::Long), ("short", Codes::Short)];

pub struct Arguments {
    pub queries: CString,
    pub targets: CString,
    /// Of the result's two keys.
    pub key_types: [Oid; 2],
    pub settings: Settings,
}

/// Hands out a call's arguments in order.
struct Reader(Call, usize);

impl Reader {
    fn next(&mut self) -> Option<Datum> {
        self.1 += 1;
        // SAFETY: `Arguments::read` asks for no more arguments than there are.
        let argument = unsafe { self.0.argument(self.1 - 1) };
        (!argument.isnull).then_some(argument.value)
    }

    fn text(&mut self) -> Option<CString> {
        // SAFETY: `Arguments::read` asks for each argument by its type.
        self.next()
            .map(|text| unsafe { CStr::from_ptr(pg_sys::text_to_cstring(text.cast_mut_ptr())) }.to_owned())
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
        let typed = typed.to_string_lossy();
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
    /// `call` is a call of `knn_join`.
    pub unsafe fn read(call: Call) -> Arguments {
        let mut reader = Reader(call, 0);
        let (queries, targets) = (required("queries", reader.text()), required("targets", reader.text()));
        let k = required("k", reader.next()).value() as i32;
        if !(1..=MAX_K).contains(&k) {
            raise!(ERRCODE_INVALID_PARAMETER_VALUE, "k cannot be {k}"; hint: "It must be from 1 to {MAX_K}.");
        }
        let metric = reader.choice("metric", METRICS, 4);
        let recall = reader.number(
            "recall",
            |recall| recall > 0.0 && recall <= 1.0,
            "more than 0 and at most 1, such as 0.95",
        );
        let mut settings = Settings::new(metric, k as usize, recall.unwrap_or(TARGET_RECALL.get()) as f32);
        settings.method = reader.choice("method", METHODS, METHODS.len());
        let most = (MAX_CANDIDATES / k as f64).floor();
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
        Arguments { queries, targets, key_types: [pg_sys::INT8OID; 2], settings }
    }
}
