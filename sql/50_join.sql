
-- The kNN join

CREATE FUNCTION knn_join(
    queries text, targets text, k integer, metric text DEFAULT 'l2', recall float8 DEFAULT NULL,
    method text DEFAULT 'auto', alpha float8 DEFAULT NULL, pvf float8 DEFAULT NULL,
    confidence float8 DEFAULT NULL, codes text DEFAULT 'auto',
    max_distance float8 DEFAULT NULL, exclude_self boolean DEFAULT false, time_budget interval DEFAULT NULL
) RETURNS TABLE (query_id bigint, target_id bigint, distance float8, rank integer)
    AS 'MODULE_PATHNAME', 'vector_ann_knn_join' LANGUAGE c STABLE ROWS 10000;

-- For keys of other types: knn_join(NULL::text, queries, NULL::uuid, targets, k => 5).
CREATE FUNCTION knn_join(
    query_key anyelement, queries text, target_key anycompatible, targets text,
    k integer, metric text DEFAULT 'l2', recall float8 DEFAULT NULL,
    method text DEFAULT 'auto', alpha float8 DEFAULT NULL, pvf float8 DEFAULT NULL,
    confidence float8 DEFAULT NULL, codes text DEFAULT 'auto',
    max_distance float8 DEFAULT NULL, exclude_self boolean DEFAULT false, time_budget interval DEFAULT NULL
) RETURNS TABLE (query_id anyelement, target_id anycompatible, distance float8, rank integer)
    AS 'MODULE_PATHNAME', 'vector_ann_knn_join_typed' LANGUAGE c STABLE ROWS 10000;

CREATE FUNCTION knn_join_explain(
    queries text, targets text, k integer, metric text DEFAULT 'l2', recall float8 DEFAULT NULL,
    method text DEFAULT 'auto', alpha float8 DEFAULT NULL, pvf float8 DEFAULT NULL,
    confidence float8 DEFAULT NULL, codes text DEFAULT 'auto',
    max_distance float8 DEFAULT NULL, exclude_self boolean DEFAULT false, time_budget interval DEFAULT NULL
) RETURNS TABLE (
    plan text, indexes text, query_rows bigint, target_rows bigint, result_rows bigint,
    alpha_used float8, pvf_used float8, codes_used text, estimated_recall float8,
    pairs_compared bigint, pairs_verified bigint, queries_short bigint, total_ms float8, phase_ms json
) AS 'MODULE_PATHNAME', 'vector_ann_knn_join_explain' LANGUAGE c STABLE ROWS 1;

CREATE FUNCTION knn_graph(rows text, k integer, metric text DEFAULT 'l2', recall float8 DEFAULT NULL)
    RETURNS TABLE (query_id bigint, target_id bigint, distance float8, rank integer)
    AS 'MODULE_PATHNAME', 'vector_ann_knn_graph' LANGUAGE c STABLE ROWS 10000;

CREATE FUNCTION knn_graph(key anyelement, rows text, k integer, metric text DEFAULT 'l2', recall float8 DEFAULT NULL)
    RETURNS TABLE (query_id anyelement, target_id anyelement, distance float8, rank integer)
    AS 'MODULE_PATHNAME', 'vector_ann_knn_graph_typed' LANGUAGE c STABLE ROWS 10000;
