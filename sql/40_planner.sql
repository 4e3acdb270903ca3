
-- The planner

CREATE FUNCTION vector_ann_distance_support(internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'vector_ann_distance_support' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

ALTER FUNCTION l2_distance(vector, vector) SUPPORT vector_ann_distance_support;
ALTER FUNCTION cosine_distance(vector, vector) SUPPORT vector_ann_distance_support;
ALTER FUNCTION vector_negative_inner_product(vector, vector) SUPPORT vector_ann_distance_support;
ALTER FUNCTION l1_distance(vector, vector) SUPPORT vector_ann_distance_support;
ALTER FUNCTION l2_distance(halfvec, halfvec) SUPPORT vector_ann_distance_support;
ALTER FUNCTION cosine_distance(halfvec, halfvec) SUPPORT vector_ann_distance_support;
ALTER FUNCTION halfvec_negative_inner_product(halfvec, halfvec) SUPPORT vector_ann_distance_support;
ALTER FUNCTION l1_distance(halfvec, halfvec) SUPPORT vector_ann_distance_support;
ALTER FUNCTION l2_distance(sparsevec, sparsevec) SUPPORT vector_ann_distance_support;
ALTER FUNCTION cosine_distance(sparsevec, sparsevec) SUPPORT vector_ann_distance_support;
ALTER FUNCTION sparsevec_negative_inner_product(sparsevec, sparsevec) SUPPORT vector_ann_distance_support;
ALTER FUNCTION l1_distance(sparsevec, sparsevec) SUPPORT vector_ann_distance_support;
ALTER FUNCTION hamming_distance(bit, bit) SUPPORT vector_ann_distance_support;
ALTER FUNCTION jaccard_distance(bit, bit) SUPPORT vector_ann_distance_support;

CREATE FUNCTION vector_ann_simd() RETURNS text
    AS 'MODULE_PATHNAME', 'vector_ann_simd' LANGUAGE c STABLE PARALLEL SAFE;
