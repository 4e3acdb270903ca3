
CREATE FUNCTION vector_ann_check(index regclass) RETURNS TABLE (page bigint, row_ctid tid, problem text)
    AS 'MODULE_PATHNAME', 'vector_ann_check' LANGUAGE c STRICT ROWS 1;
