//! Keeps `pg_stat_*` true where we read without the functions that count.

use pgrx::pg_sys::{self, Relation};

macro_rules! counter {
    ($(#[$meta:meta])* $name:ident: $($old:ident $new:ident),+) => {
        $(#[$meta])*
        ///
        /// # Safety
        /// `relation` is open.
        #[inline]
        pub unsafe fn $name(relation: Relation) {
            // SAFETY: the caller's promise.
            unsafe {
                if (*relation).pgstat_info.is_null() && (*relation).pgstat_enabled {
                    pg_sys::pgstat_assoc_relation(relation);
                }
                if let Some(status) = (*relation).pgstat_info.as_mut() {
                    #[cfg(feature = "pg15")]
                    { $(status.t_counts.$old += 1;)+ }
                    #[cfg(not(feature = "pg15"))]
                    { $(status.counts.$new += 1;)+ }
                }
            }
        }
    };
}

counter! {
    /// A scan of an index or a table. People drop indexes that seem never to be used.
    count_scan: t_numscans numscans
}

counter! {
    /// A page that was found in shared buffers.
    count_hit: t_blocks_fetched blocks_fetched, t_blocks_hit blocks_hit
}
