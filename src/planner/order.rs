//! Recognizes a sort key or a condition as a distance from an indexed column, however it is written.

use crate::index::Distance;
use crate::nodes::{binary_call, downcast, items, uncast};
use pgrx::pg_sys::{self, IndexOptInfo, Node, Oid, PlannerInfo, RelOptInfo};

/// A call of an index's distance function on its column and on something that is the same for every row.
#[derive(Clone, Copy)]
pub struct Measure {
    pub call: *mut Node,
    pub column: *mut Node,
    pub query: *mut Node,
}

/// An expression that rises or falls with a distance.
pub struct Monotone {
    pub measure: Measure,
    pub falls: bool,
    /// The expression is `scale * distance + shift`.
    scale: f64,
    shift: f64,
}

/// # Safety
/// `expression` is a planned expression.
pub unsafe fn is_same_for_every_row(expression: *mut Node) -> bool {
    // SAFETY: the caller's promise.
    unsafe { !pg_sys::contain_var_clause(expression) && !pg_sys::contain_volatile_functions(expression) }
}

/// # Safety
/// `expression` is a node.
unsafe fn finite_constant(expression: *mut Node) -> Option<f64> {
    // SAFETY: the caller's promise.
    let constant = unsafe { downcast::<pg_sys::Const>(expression) }?;
    let is_float = constant.consttype == pg_sys::FLOAT8OID && !constant.constisnull;
    Some(f64::from_bits(constant.constvalue.value() as u64)).filter(|value| is_float && value.is_finite())
}

/// Whether `function` is `index`'s, or another name for it or for its negation.
fn sign_of(function: Oid, own: Oid) -> Option<f64> {
    if function == own {
        return Some(1.0);
    }
    let (name, own) = (crate::fmgr::exported_name(function)?, Distance::of_function(own)?);
    let is_product = own.metric == vector_ann_search::codec::Metric::Ip;
    (is_product && name == format!("{}_inner_product", own.kind.name())).then_some(-1.0)
}

/// Given a function and its arguments, the column and the query among them, and the distance that is sought.
pub type Recognize<'a> = &'a dyn Fn(Oid, [*mut Node; 2]) -> Option<([*mut Node; 2], Oid)>;

impl Monotone {
    /// `function` is the index's distance.
    ///
    /// # Safety
    /// `expression` is a planned expression on the index's table.
    pub unsafe fn of(expression: *mut Node, index: *mut IndexOptInfo, function: Oid) -> Option<Monotone> {
        // SAFETY: the caller's promise holds for the expression's parts too.
        unsafe {
            let is_pair = |[column, query]: &[*mut Node; 2]| {
                pg_sys::match_index_to_operand(uncast(*column), 0, index) && is_same_for_every_row(*query)
            };
            Monotone::over(expression, &|_, [left, right]| {
                Some(([[left, right], [right, left]].into_iter().find(is_pair)?, function))
            })
        }
    }

    /// # Safety
    /// `expression` is a planned expression.
    pub unsafe fn over(expression: *mut Node, recognize: Recognize) -> Option<Monotone> {
        use pg_sys::{F_FLOAT8DIV, F_FLOAT8MI, F_FLOAT8MUL, F_FLOAT8PL, F_FLOAT8UM};
        // SAFETY: the caller's promise holds for the expression's parts too.
        unsafe {
            let then = |inner, scale: f64, shift: f64| {
                let inner = Monotone::over(inner, recognize).filter(|_| scale != 0.0 && scale.is_finite())?;
                let (scale, shift) = (scale * inner.scale, scale * inner.shift + shift);
                Some(Monotone { measure: inner.measure, falls: scale < 0.0, scale, shift })
            };
            if let Some(negation) =
                downcast::<pg_sys::OpExpr>(expression).filter(|op| op.opfuncid.to_u32() == F_FLOAT8UM)
            {
                return then(items(negation.args).next()?, -1.0, 0.0);
            }
            let (called, [left, right]) = binary_call(expression)?;
            match (called.to_u32(), finite_constant(left), finite_constant(right)) {
                (F_FLOAT8PL, Some(constant), _) => then(right, 1.0, constant),
                (F_FLOAT8PL, _, Some(constant)) => then(left, 1.0, constant),
                (F_FLOAT8MI, Some(constant), _) => then(right, -1.0, constant),
                (F_FLOAT8MI, _, Some(constant)) => then(left, 1.0, -constant),
                (F_FLOAT8MUL, Some(constant), _) => then(right, constant, 0.0),
                (F_FLOAT8MUL, _, Some(constant)) => then(left, constant, 0.0),
                (F_FLOAT8DIV, _, Some(constant)) => then(left, constant.recip(), 0.0),
                _ => {
                    let ([column, query], function) = recognize(called, [left, right])?;
                    let scale = sign_of(called, function)?;
                    // Another function's call cannot be replaced by the distance.
                    let call = if called == function { expression } else { std::ptr::null_mut() };
                    Some(Monotone {
                        measure: Measure { call, column, query },
                        falls: scale < 0.0,
                        scale,
                        shift: 0.0,
                    })
                }
            }
        }
    }
}

/// The query's first sort key, as an expression on `rel`, and whether it descends and has NULLs first.
///
/// # Safety
/// `root` has path keys, and `rel` is one of its tables.
pub unsafe fn first_sort_key(
    root: &mut PlannerInfo,
    rel: &mut RelOptInfo,
) -> Option<(*mut Node, bool, bool)> {
    // SAFETY: the caller's promise.
    unsafe {
        let key = &*items::<pg_sys::PathKey>(root.query_pathkeys).next()?;
        let class = &*key.pk_eclass;
        let member = &*items::<pg_sys::EquivalenceMember>(class.ec_members).next()?;
        // A distance that is also equated with something could be merged on, which needs a strict order.
        let is_plain = class.ec_sources.is_null() && member.em_datatype == pg_sys::FLOAT8OID;
        if !is_plain
            || key.pk_opfamily
                != (*pg_sys::lookup_type_cache(pg_sys::FLOAT8OID, pg_sys::TYPECACHE_BTREE_OPFAMILY as i32))
                    .btree_opf
        {
            return None;
        }
        let mut expression = member.em_expr.cast::<Node>();
        if !rel.top_parent_relids.is_null() {
            #[cfg(feature = "pg15")]
            let (child, parent) = (rel.relids, rel.top_parent_relids);
            #[cfg(not(feature = "pg15"))]
            let (child, parent) = (&raw mut *rel, rel.top_parent);
            expression = pg_sys::adjust_appendrel_attrs_multilevel(root, expression, child, parent);
        }
        #[cfg(feature = "pg18")]
        let descends = key.pk_cmptype == pg_sys::CompareType::COMPARE_GT;
        #[cfg(not(feature = "pg18"))]
        let descends = key.pk_strategy == pg_sys::BTGreaterStrategyNumber as i32;
        Some((expression, descends, key.pk_nulls_first))
    }
}

/// A condition that holds only up to some distance: `scale * distance + shift` against `bound`.
pub struct Threshold {
    pub bound: *mut Node,
    pub scale: f64,
    pub shift: f64,
}

/// The distance at which a threshold's condition turns, or infinity for NaN.
pub fn radius_of(bound: f64, (scale, shift): (f64, f64)) -> f64 {
    let radius = (bound - shift) / scale;
    // The margin is for rounding in the threshold's own arithmetic. The filter has the last word.
    (radius + 1e-9 * (radius.abs() + (shift / scale).abs())).min(f64::INFINITY)
}

impl Threshold {
    /// # Safety
    /// As for [`Monotone::of`].
    pub unsafe fn of(
        condition: *mut Node,
        index: *mut IndexOptInfo,
        function: Oid,
        query: *mut Node,
    ) -> Option<Threshold> {
        // SAFETY: the caller's promise.
        unsafe {
            let is_from_query = |side: &Monotone| pg_sys::equal(side.measure.query.cast(), query.cast());
            Threshold::over(condition, &|side| Monotone::of(side, index, function).filter(is_from_query))
                .map(|(threshold, _)| threshold)
        }
    }

    /// # Safety
    /// `condition` is a planned expression.
    pub unsafe fn over(
        condition: *mut Node,
        monotone: &dyn Fn(*mut Node) -> Option<Monotone>,
    ) -> Option<(Threshold, Measure)> {
        // SAFETY: the caller's promise.
        unsafe {
            let (comparison, [left, right]) = binary_call(condition)?;
            let [lesser, greater] = match comparison.to_u32() {
                pg_sys::F_FLOAT8LT | pg_sys::F_FLOAT8LE => [left, right],
                pg_sys::F_FLOAT8GT | pg_sys::F_FLOAT8GE => [right, left],
                _ => return None,
            };
            [(lesser, greater, false), (greater, lesser, true)].into_iter().find_map(
                |(side, bound, must_fall)| {
                    let Monotone { measure, falls, scale, shift } = monotone(side)?;
                    (falls == must_fall && is_same_for_every_row(bound))
                        .then_some((Threshold { bound, scale, shift }, measure))
                },
            )
        }
    }
}
