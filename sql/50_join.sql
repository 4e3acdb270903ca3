
-- The kNN join

CREATE FUNCTION knn_join(
    queries text, targets text, k integer, metric text DEFAULT 'l2', recall float8 DEFAULT NULL,
    method text DEFAULT 'auto', alpha float8 DEFAULT NULL, pvf float8 DEFAULT NULL,
    confidence float8 DEFAULT NULL, codes text DEFAULT 'auto'
) RETURNS TABLE (query_id bigint, target_id bigint, distance float8, rank integer)
    AS 'MODULE_PATHNAME', 'vector_ann_knn_join' LANGUAGE c STABLE ROWS 10000;
