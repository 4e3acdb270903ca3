//! The indexes and the kNN join, over a small page store and without PostgreSQL.

#![forbid(unsafe_code)]

pub mod calibration;
mod clusters;
pub mod codec;
mod error;
pub mod hnsw;
pub mod index;
pub mod ivfpq;
pub mod job;
pub mod join;
pub mod kmeans;
mod postings;
pub mod query;
pub mod rows;
pub mod shortlist;
pub mod space;
mod sparse;
pub mod spool;
pub mod store;
mod targets;
mod tid;
mod value;

pub use error::{Error, Result};
pub use tid::{Tid, TidSet};
pub use value::Value;
