//! `ORDER BY distance LIMIT k` on a postgres_fdw table.
//!
//! Each foreign table gets a node that fetches its first k rows. PostgreSQL merges those of a partitioned
//! table, with any local partitions' own searches. Whichever node is run first asks for all its siblings too.

mod node;
mod path;

pub use node::METHODS;
pub use path::{keep_limit_here, offer};

use serde::{Deserialize, Serialize};

/// A node's row starts with these three expressions. Then come the key's distances and the table's columns.
/// A shard returns only the entries that the plan above reads, so a vector stays there unless it is selected.
const KEY: usize = 0;
const ROWS_NEEDED: usize = 1;
const CONDITION: usize = 2;

/// What the planner tells the node.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Spec {
    /// Whose user mapping applies, if not the current user's.
    user: u32,
    /// From the table's number to that of its topmost parent, which is the same for its siblings.
    to_parent: i32,
    /// The plan may yet leave this table out, so it is asked only when it is read.
    may_be_skipped: bool,
    ties: bool,
    descends: bool,
    nulls_first: bool,
}
