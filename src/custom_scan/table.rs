//! For nodes that return a table's rows, whose distances they have already measured.

use crate::nodes::{new_node, replaced};
use pgrx::pg_sys;
use vector_ann_search::Tid;

/// A row and its distance, which is `None` for NULL.
#[derive(Clone, Copy)]
pub struct Hit {
    pub tid: Tid,
    pub distance: Option<f64>,
}

impl Hit {
    pub fn is_nan(self) -> bool {
        self.distance.is_some_and(f64::is_nan)
    }

    pub fn ties_with(self, other: Hit) -> bool {
        self.distance == other.distance || self.is_nan() && other.is_nan()
    }

    /// Gives the distance to the node's output, in the place that a context has for a domain's value.
    pub fn hand_over(self, context: &mut pg_sys::ExprContext) {
        context.domainValue_datum = self.distance.unwrap_or(0.0).to_bits().into();
        context.domainValue_isNull = self.distance.is_none();
    }
}

/// Gives the scan the kind of slot that its table fills. Unless `call` is null, the output takes its value from
/// [`Hit::hand_over`], which spares a second trip to TOAST.
///
/// # Safety
/// The scan is about to begin.
pub unsafe fn prepare_table_scan(scan: &mut pg_sys::ScanState, call: *mut pg_sys::Node) {
    // SAFETY: the executor has opened the table. The new columns have the types of the old, so suit the same slots.
    unsafe {
        let (slot_kind, shape) =
            (pg_sys::table_slot_callbacks(scan.ss_currentRelation), (*scan.ss_currentRelation).rd_att);
        if (*scan.ss_ScanTupleSlot).tts_ops != slot_kind {
            // Expressions are compiled for one kind of slot.
            pg_sys::ExecInitScanTupleSlot(scan.ps.state, scan, shape, slot_kind);
            pg_sys::ExecAssignScanProjectionInfo(scan);
            scan.ps.qual = pg_sys::ExecInitQual((*scan.ps.plan).qual, &mut scan.ps);
        }
        if scan.ps.ps_ProjInfo.is_null() || call.is_null() {
            return;
        }
        let measured = new_node::<pg_sys::CoerceToDomainValue>();
        (measured.typeId, measured.typeMod, measured.location) = (pg_sys::FLOAT8OID, -1, -1);
        let columns = replaced((*scan.ps.plan).targetlist.cast(), call, (&raw mut *measured).cast()).cast();
        let (context, output) = (scan.ps.ps_ExprContext, scan.ps.ps_ResultTupleSlot);
        scan.ps.ps_ProjInfo = pg_sys::ExecBuildProjectionInfo(columns, context, output, &mut scan.ps, shape);
    }
}
