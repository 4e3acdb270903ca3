
-- Casts to a number of dimensions

CREATE FUNCTION vector(vector, integer, boolean) RETURNS vector
    AS 'MODULE_PATHNAME', 'vector_ann_vector_fit_typmod' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE CAST (vector AS vector) WITH FUNCTION vector(vector, integer, boolean) AS IMPLICIT;

CREATE FUNCTION halfvec(halfvec, integer, boolean) RETURNS halfvec
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_fit_typmod' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE CAST (halfvec AS halfvec) WITH FUNCTION halfvec(halfvec, integer, boolean) AS IMPLICIT;

CREATE FUNCTION sparsevec(sparsevec, integer, boolean) RETURNS sparsevec
    AS 'MODULE_PATHNAME', 'vector_ann_sparsevec_fit_typmod' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE CAST (sparsevec AS sparsevec) WITH FUNCTION sparsevec(sparsevec, integer, boolean) AS IMPLICIT;

-- Casts among the types

CREATE FUNCTION vector_to_halfvec(vector, integer, boolean) RETURNS halfvec
    AS 'MODULE_PATHNAME', 'vector_ann_vector_to_halfvec' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (vector AS halfvec) WITH FUNCTION vector_to_halfvec(vector, integer, boolean) AS IMPLICIT;

CREATE FUNCTION halfvec_to_vector(halfvec, integer, boolean) RETURNS vector
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_to_vector' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (halfvec AS vector) WITH FUNCTION halfvec_to_vector(halfvec, integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION vector_to_sparsevec(vector, integer, boolean) RETURNS sparsevec
    AS 'MODULE_PATHNAME', 'vector_ann_vector_to_sparsevec' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (vector AS sparsevec) WITH FUNCTION vector_to_sparsevec(vector, integer, boolean) AS IMPLICIT;

CREATE FUNCTION sparsevec_to_vector(sparsevec, integer, boolean) RETURNS vector
    AS 'MODULE_PATHNAME', 'vector_ann_vector_from_sparsevec' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (sparsevec AS vector) WITH FUNCTION sparsevec_to_vector(sparsevec, integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION halfvec_to_sparsevec(halfvec, integer, boolean) RETURNS sparsevec
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_to_sparsevec' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (halfvec AS sparsevec) WITH FUNCTION halfvec_to_sparsevec(halfvec, integer, boolean) AS IMPLICIT;

CREATE FUNCTION sparsevec_to_halfvec(sparsevec, integer, boolean) RETURNS halfvec
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_from_sparsevec' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (sparsevec AS halfvec) WITH FUNCTION sparsevec_to_halfvec(sparsevec, integer, boolean) AS ASSIGNMENT;

-- Casts to and from arrays

CREATE FUNCTION vector_to_float4(vector, integer, boolean) RETURNS real[]
    AS 'MODULE_PATHNAME', 'vector_ann_vector_to_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (vector AS real[]) WITH FUNCTION vector_to_float4(vector, integer, boolean) AS IMPLICIT;

CREATE FUNCTION halfvec_to_float4(halfvec, integer, boolean) RETURNS real[]
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_to_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (halfvec AS real[]) WITH FUNCTION halfvec_to_float4(halfvec, integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_vector(integer[], integer, boolean) RETURNS vector
    AS 'MODULE_PATHNAME', 'vector_ann_vector_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (integer[] AS vector) WITH FUNCTION array_to_vector(integer[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_vector(real[], integer, boolean) RETURNS vector
    AS 'MODULE_PATHNAME', 'vector_ann_vector_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (real[] AS vector) WITH FUNCTION array_to_vector(real[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_vector(float8[], integer, boolean) RETURNS vector
    AS 'MODULE_PATHNAME', 'vector_ann_vector_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (float8[] AS vector) WITH FUNCTION array_to_vector(float8[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_vector(numeric[], integer, boolean) RETURNS vector
    AS 'MODULE_PATHNAME', 'vector_ann_vector_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 100;
CREATE CAST (numeric[] AS vector) WITH FUNCTION array_to_vector(numeric[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_halfvec(integer[], integer, boolean) RETURNS halfvec
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (integer[] AS halfvec) WITH FUNCTION array_to_halfvec(integer[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_halfvec(real[], integer, boolean) RETURNS halfvec
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (real[] AS halfvec) WITH FUNCTION array_to_halfvec(real[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_halfvec(float8[], integer, boolean) RETURNS halfvec
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (float8[] AS halfvec) WITH FUNCTION array_to_halfvec(float8[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_halfvec(numeric[], integer, boolean) RETURNS halfvec
    AS 'MODULE_PATHNAME', 'vector_ann_halfvec_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 100;
CREATE CAST (numeric[] AS halfvec) WITH FUNCTION array_to_halfvec(numeric[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_sparsevec(integer[], integer, boolean) RETURNS sparsevec
    AS 'MODULE_PATHNAME', 'vector_ann_sparsevec_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (integer[] AS sparsevec) WITH FUNCTION array_to_sparsevec(integer[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_sparsevec(real[], integer, boolean) RETURNS sparsevec
    AS 'MODULE_PATHNAME', 'vector_ann_sparsevec_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (real[] AS sparsevec) WITH FUNCTION array_to_sparsevec(real[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_sparsevec(float8[], integer, boolean) RETURNS sparsevec
    AS 'MODULE_PATHNAME', 'vector_ann_sparsevec_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
CREATE CAST (float8[] AS sparsevec) WITH FUNCTION array_to_sparsevec(float8[], integer, boolean) AS ASSIGNMENT;

CREATE FUNCTION array_to_sparsevec(numeric[], integer, boolean) RETURNS sparsevec
    AS 'MODULE_PATHNAME', 'vector_ann_sparsevec_from_array' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 100;
CREATE CAST (numeric[] AS sparsevec) WITH FUNCTION array_to_sparsevec(numeric[], integer, boolean) AS ASSIGNMENT;
