//! `vector_ann_info`.

use super::{return_rows, with_index};
use crate::fmgr::Call;
use crate::index::OrRaise;
use pgrx::IntoDatum;
use pgrx::pg_sys::{self, Datum, Oid};
use vector_ann_kernels::Level;
use vector_ann_search::index::FORMAT_VERSION;

sql_functions! {
    fn info(index: Oid, call: Call) -> Datum {
        let mut lines: Vec<(String, String)> = Vec::new();
        let mut line = |name: &str, value: &dyn ToString| lines.push((name.to_owned(), value.to_string().to_lowercase()));
        with_index(index, |relation, _| {
            let (index, page_bytes) = (relation.open(), pg_sys::BLCKSZ as usize);
            let facts = index.facts().or_raise(relation);
            line("method", &format!("{:?}", index.method_id()));
            line("metric", &format!("{:?}", index.metric()));
            line("dimensions", &index.codec().map_or(0, |codec| codec.dimensions()));
            line("rows", &facts.rows);
            facts.counts.iter().for_each(|(name, count)| line(name, count));
            line("bytes", &(index.store().page_count() as usize * page_bytes));
            facts.pages.iter().for_each(|(part, pages)| line(&format!("bytes: {part}"), &(pages * page_bytes)));
        });
        line("format version", &FORMAT_VERSION);
        line("simd", &Level::current().name());
        // SAFETY: the function returns two columns of text.
        unsafe { return_rows(call, lines.into_iter().map(|(name, value)| [name.into_datum(), value.into_datum()])) }
    }
}
