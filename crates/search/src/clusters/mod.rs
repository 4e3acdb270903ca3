//! Small lists of similar rows, and the nearest among them: what the hnsw build and the kNN graph start from.

pub mod batch;
pub mod centres;
pub mod lists;
pub mod sketch;
