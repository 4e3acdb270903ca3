
CREATE FUNCTION vector_ann_refine(index regclass, queries text, share float8 DEFAULT 0.1) RETURNS bigint
    AS 'MODULE_PATHNAME', 'vector_ann_refine' LANGUAGE c STRICT;
