//! Seeded property tests against a brute-force oracle, on pages in memory.

mod compact;
mod crashes;
mod damage;
mod graphs;
mod hnsw;
mod ivfpq;
mod joins;
mod postings;
mod searches;
mod survival;
mod table;
