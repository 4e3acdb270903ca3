//! Recognizes the joins that can run in batches.

use super::spec::Expressions;
use crate::index::Distance;
use crate::nodes::{binary_call, call_of, contains, copy, downcast, items, list_of, rewritten, uncast};
use crate::planner::order::{Measure, Monotone, Threshold, first_sort_key};
use crate::planner::shape::{self, Shape};
use pgrx::pg_sys::{self, JoinType, Node, NodeTag, PlannerInfo, RelOptInfo, RestrictInfo};
use std::cell::Cell;
use std::ptr::null_mut;

/// If fewer of a query's nearest rows pass its own conditions, too many queries would be asked again alone.
const LEAST_MATCHING_SHARE: f64 = 0.3;

/// A join that the planner is considering.
pub struct Sides {
    pub root: *mut PlannerInfo,
    pub joined: *mut RelOptInfo,
    pub outer: *mut RelOptInfo,
    pub inner: *mut RelOptInfo,
    pub kind: JoinType::Type,
    pub extra: *mut pg_sys::JoinPathExtraData,
}

pub struct Form {
    /// The table of targets, and the query that it belongs to.
    pub root: *mut PlannerInfo,
    pub table: *mut RelOptInfo,
    pub distance: Distance,
    pub expressions: Expressions,
    /// Expressions on the outer row: its vector, and then a hash for each of `expressions.hashes`.
    pub outer: Vec<*mut Node>,
    /// Those through which a subquery sees the outer row.
    pub parameters: Vec<i32>,
    pub ties: bool,
    pub nan_first: bool,
    pub nulls_first: bool,
    pub threshold: (f64, f64),
    pub group_share: f64,
    pub matching_share: f64,
}

/// # Safety
/// `expression` is a planned expression.
pub unsafe fn uses_any(expression: *mut Node, parameters: &[i32]) -> bool {
    // SAFETY: the caller's promise.
    unsafe { contains(expression, &|node| parameter_of(node).is_some_and(|id| parameters.contains(&id))) }
}

unsafe fn parameter_of(node: *mut Node) -> Option<i32> {
    // SAFETY: it is a node.
    let parameter = unsafe { downcast::<pg_sys::Param>(node) }?;
    (parameter.paramkind == pg_sys::ParamKind::PARAM_EXEC).then_some(parameter.paramid)
}

/// Tells an expression on the table from one on the outer row.
struct Scope<'a> {
    sides: &'a Sides,
    root: *mut PlannerInfo,
    table: *mut RelOptInfo,
    parameters: Vec<i32>,
}

impl Scope<'_> {
    unsafe fn is_own_column(&self, node: *mut Node) -> bool {
        // SAFETY: it is a node.
        unsafe { downcast::<pg_sys::Var>(node).is_some_and(|var| var.varno as u32 == (*self.table).relid) }
    }

    unsafe fn is_outer_column(&self, node: *mut Node) -> bool {
        // SAFETY: it is a node.
        unsafe {
            match parameter_of(node) {
                Some(id) => self.parameters.contains(&id),
                None => {
                    matches!((*node).type_, NodeTag::T_Var | NodeTag::T_PlaceHolderVar)
                        && !self.is_own_column(node)
                }
            }
        }
    }

    unsafe fn uses_outer(&self, expression: *mut Node) -> bool {
        // SAFETY: it is an expression.
        unsafe { contains(expression, &|node| self.is_outer_column(node)) }
    }

    unsafe fn is_on_table(&self, expression: *mut Node) -> bool {
        // SAFETY: it is an expression.
        unsafe {
            pg_sys::contain_var_clause(expression)
                && !self.uses_outer(expression)
                && !pg_sys::contain_volatile_functions(expression)
                && !pg_sys::contain_subplans(expression)
        }
    }

    /// The same expression in terms of the outer side's output, if it needs that and nothing else.
    unsafe fn on_outer(&self, expression: *mut Node) -> Option<*mut Node> {
        // SAFETY: it is an expression, and a subquery's parameters stand for columns and placeholders.
        unsafe {
            let output_for = |mut node: *mut Node| {
                if let Some(id) = parameter_of(node) {
                    let mut all = items::<pg_sys::PlannerParamItem>((*self.sides.inner).subplan_params);
                    node = (*all.find(|item| (**item).paramId == id)?).item;
                }
                // Which outer joins may have made it NULL is no part of a column's identity.
                let identity = |node: *mut Node| {
                    let column = downcast::<pg_sys::Var>(node).map(|var| (var.varno, var.varattno as u32));
                    column.or(downcast::<pg_sys::PlaceHolderVar>(node).map(|holder| (0, holder.phid)))
                };
                let wanted = identity(node)?;
                items::<Node>((*(*self.sides.outer).reltarget).exprs)
                    .find(|output| identity(*output) == Some(wanted))
            };
            let is_whole = Cell::new(true);
            let translated = rewritten(expression, &|node| {
                let is_input = matches!((*node).type_, NodeTag::T_Var | NodeTag::T_PlaceHolderVar);
                let output = (is_input || parameter_of(node).is_some()).then(|| output_for(node))?;
                is_whole.set(is_whole.get() && output.is_some() && self.is_outer_column(node));
                Some(copy(output.unwrap_or(node)))
            });
            let is_plain =
                !pg_sys::contain_volatile_functions(expression) && !pg_sys::contain_subplans(expression);
            (is_whole.get() && is_plain && self.uses_outer(expression)).then_some(translated)
        }
    }

    /// The two in this order: the one on the table, and the one on the outer row.
    unsafe fn pair(&self, [left, right]: [*mut Node; 2]) -> Option<[*mut Node; 2]> {
        // SAFETY: they are expressions.
        let fits = |[own, other]: &[*mut Node; 2]| unsafe {
            self.is_on_table(*own) && self.on_outer(*other).is_some()
        };
        [[left, right], [right, left]].into_iter().find(fits)
    }

    unsafe fn monotone(&self, expression: *mut Node) -> Option<Monotone> {
        // SAFETY: it is an expression.
        unsafe {
            Monotone::over(expression, &|function, arguments| {
                let pair = self.pair(arguments)?;
                Distance::of_function(function).map(|_| (pair, function))
            })
        }
    }

    unsafe fn threshold(&self, condition: *mut RestrictInfo) -> Option<(Threshold, Measure)> {
        // SAFETY: it is a condition.
        unsafe {
            Threshold::over((*condition).clause.cast(), &|side| self.monotone(side))
                .filter(|(threshold, _)| !self.uses_outer(threshold.bound))
        }
    }

    /// For an equality between the sides, the hash of each. Rows are grouped by it, and the equality
    /// itself is still tested, so a collision costs only time.
    unsafe fn hashes(&self, condition: *mut RestrictInfo) -> Option<[*mut Node; 2]> {
        // SAFETY: it is a condition, and a hash function takes its side of the operator and returns an integer.
        unsafe {
            let operator = downcast::<pg_sys::OpExpr>((*condition).clause)?;
            let (_, arguments) = binary_call((&raw mut *operator).cast())?;
            let ([own, other], mut functions) = (self.pair(arguments)?, [pg_sys::InvalidOid; 2]);
            let [left, right] = &mut functions;
            if !pg_sys::op_hashjoinable(operator.opno, pg_sys::exprType(arguments[0]))
                || !pg_sys::op_strict(operator.opno)
                || !pg_sys::get_op_hash_functions(operator.opno, left, right)
            {
                return None;
            }
            if own != arguments[0] {
                functions.reverse();
            }
            let hash = |function, value: *mut Node| {
                let call = call_of(function, [value]);
                pg_sys::exprSetInputCollation(call, operator.inputcollid);
                call
            };
            Some([hash(functions[0], own), hash(functions[1], self.on_outer(other)?)])
        }
    }

    /// `conditions` are those that involve both sides.
    unsafe fn form(self, measure: Measure, conditions: &[*mut RestrictInfo]) -> Option<Form> {
        // SAFETY: they are planned expressions of `self.root`.
        unsafe {
            let function = binary_call(measure.call)?.0;
            let (mut outer, mut hashes, mut threshold) =
                (vec![self.on_outer(measure.query)?], Vec::new(), None);
            let (mut group_share, mut matching_share) = (1.0, 1.0);
            for condition in conditions.iter().copied() {
                let is_same_distance = |(_, other): &(Threshold, Measure)| {
                    binary_call(other.call).is_some_and(|call| call.0 == function)
                        && pg_sys::equal(other.column.cast(), measure.column.cast())
                        && pg_sys::equal(other.query.cast(), measure.query.cast())
                };
                let (clause, number) = ((*condition).clause.cast(), (*self.table).relid as i32);
                let share = || {
                    pg_sys::clause_selectivity(self.root, clause, number, JoinType::JOIN_INNER, null_mut())
                };
                if let Some([own, other]) = self.hashes(condition) {
                    hashes.push(own);
                    outer.push(other);
                    group_share *= share();
                } else if threshold.is_none()
                    && let Some((found, _)) = self.threshold(condition).filter(is_same_distance)
                {
                    threshold = Some(found);
                } else {
                    matching_share *= share();
                }
            }
            let is_volatile =
                |condition: *mut RestrictInfo| pg_sys::contain_volatile_functions((*condition).clause.cast());
            if items((*self.table).baserestrictinfo).chain(conditions.iter().copied()).any(is_volatile) {
                return None;
            }
            let expressions = Expressions {
                call: null_mut(),
                column: uncast(measure.column),
                rows: null_mut(),
                bound: threshold.as_ref().map_or(null_mut(), |threshold| threshold.bound),
                hashes: list_of(hashes),
                conditions: null_mut(),
            };
            Some(Form {
                root: self.root,
                table: self.table,
                distance: Distance::of_function(function)?,
                expressions,
                outer,
                parameters: self.parameters,
                ties: false,
                nan_first: false,
                nulls_first: false,
                threshold: threshold.map_or((1.0, 0.0), |threshold| (threshold.scale, threshold.shift)),
                group_share,
                matching_share,
            })
        }
    }
}

impl Form {
    /// `LATERAL (SELECT ... FROM table WHERE ... ORDER BY distance LIMIT k)`.
    ///
    /// # Safety
    /// The inner side is a subquery, which has been planned.
    pub unsafe fn nearest(sides: &Sides) -> Option<Form> {
        // SAFETY: the caller's promise.
        unsafe {
            let (inner, root) = (&*sides.inner, (*sides.inner).subroot.as_mut()?);
            let shape =
                Shape::of(root).filter(|shape| shape.is_bounded && !inner.lateral_relids.is_null())?;
            let table = pg_sys::find_base_rel(root, pg_sys::bms_singleton_member(root.all_baserels));
            let parameters =
                items::<pg_sys::PlannerParamItem>(inner.subplan_params).map(|item| (*item).paramId);
            let scope = Scope { sides, root, table, parameters: parameters.collect() };
            let (key, descends, nulls_first) = first_sort_key(root, &mut *table)?;
            let measure = scope.monotone(key).filter(|key| key.falls == descends)?.measure;

            // What a nested SELECT takes from the outer row does not show in the planned conditions.
            let written = (**(*sides.root).simple_rte_array.add(inner.relid as usize)).subquery.cast();
            let nests = |node: *mut Node| {
                node != written && (*node).type_ == NodeTag::T_Query && pg_sys::contain_vars_of_level(node, 2)
            };
            let rows = shape::rows_needed(root);
            let (gates, conditions): (Vec<_>, Vec<_>) = items::<RestrictInfo>((*table).baserestrictinfo)
                .filter(|condition| scope.uses_outer((**condition).clause.cast()))
                .partition(|condition| (**condition).pseudoconstant);
            if contains(written, &nests) || scope.uses_outer(rows) {
                return None;
            }
            let mut form = scope.form(measure, &conditions)?;
            (form.expressions.call, form.expressions.rows, form.ties) = (measure.call, rows, shape.ties);
            (form.nan_first, form.nulls_first) = (descends, nulls_first);
            (form.matching_share >= LEAST_MATCHING_SHARE && (gates.is_empty() || form.cannot_fail()))
                .then_some(form)
        }
    }

    /// `JOIN table ON distance < radius`. The nested loop tests every condition again.
    ///
    /// # Safety
    /// The inner side is a table.
    pub unsafe fn within(sides: &Sides) -> Option<Form> {
        // SAFETY: the caller's promise.
        unsafe {
            // A row that is checked again after a concurrent update would not come from a batch.
            if !(*sides.root).rowMarks.is_null() || !(*sides.inner).lateral_relids.is_null() {
                return None;
            }
            let scope = Scope { sides, root: sides.root, table: sides.inner, parameters: Vec::new() };
            // Above an outer join, a condition does not decide which rows match.
            let decides = |condition: &*mut RestrictInfo| {
                matches!(sides.kind, JoinType::JOIN_INNER | JoinType::JOIN_SEMI)
                    || !(**condition).is_pushed_down
                        && pg_sys::bms_is_subset((**condition).required_relids, (*sides.joined).relids)
            };
            let conditions = || items::<RestrictInfo>((*sides.extra).restrictlist).filter(decides);
            let (_, measure) = conditions().find_map(|condition| scope.threshold(condition))?;
            let has_gate = conditions()
                .any(|condition| !contains((*condition).clause.cast(), &|node| scope.is_own_column(node)));
            scope
                .form(measure, &conditions().collect::<Vec<_>>())
                .filter(|form| !has_gate || form.cannot_fail())
        }
    }

    /// Whether any outer row can be joined without an error. A batch computes and compares its vectors
    /// before a gate, which is a condition on the outer row alone, can keep a bad one out.
    unsafe fn cannot_fail(&self) -> bool {
        // SAFETY: they are expressions, and a hash is a function's call.
        unsafe {
            let is_column = |value: *mut Node| (*uncast(value)).type_ == NodeTag::T_Var;
            let hashed = |hash: &*mut Node| items((*hash.cast::<pg_sys::FuncExpr>()).args);
            let [own, other] = [self.expressions.column, uncast(self.outer[0])].map(|vector| {
                let mut dimensions = pg_sys::exprTypmod(vector);
                pg_sys::getBaseTypeAndTypmod(pg_sys::exprType(vector), &mut dimensions);
                dimensions
            });
            own > 0
                && own == other
                && self.outer[1..].iter().flat_map(hashed).chain([self.outer[0]]).all(is_column)
        }
    }
}
