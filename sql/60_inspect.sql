
-- Looking at an index

CREATE FUNCTION vector_ann_info(index regclass) RETURNS TABLE (name text, value text)
    AS 'MODULE_PATHNAME', 'vector_ann_info' LANGUAGE c STRICT ROWS 20;

CREATE FUNCTION vector_ann_recall(index regclass, k integer DEFAULT 10, queries integer DEFAULT 100)
    RETURNS TABLE (searches integer, recall float8, mean_ms float8, p95_ms float8, exact_ms float8)
    AS 'MODULE_PATHNAME', 'vector_ann_recall_of_rows' LANGUAGE c STRICT ROWS 1;
CREATE FUNCTION vector_ann_recall(index regclass, k integer, queries text)
    RETURNS TABLE (searches integer, recall float8, mean_ms float8, p95_ms float8, exact_ms float8)
    AS 'MODULE_PATHNAME', 'vector_ann_recall_of_queries' LANGUAGE c STRICT ROWS 1;
-- An argument with a default cannot come before one without, so leaving out k takes one more form.
CREATE FUNCTION vector_ann_recall(index regclass, queries text)
    RETURNS TABLE (searches integer, recall float8, mean_ms float8, p95_ms float8, exact_ms float8)
    LANGUAGE sql STRICT ROWS 1
BEGIN ATOMIC
    SELECT * FROM vector_ann_recall(index, 10, queries);
END;
