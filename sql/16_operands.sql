
-- Vectors as applications hold them

CREATE CAST (json AS vector) WITH INOUT AS ASSIGNMENT;
CREATE CAST (jsonb AS vector) WITH INOUT AS ASSIGNMENT;
CREATE CAST (json AS halfvec) WITH INOUT AS ASSIGNMENT;
CREATE CAST (jsonb AS halfvec) WITH INOUT AS ASSIGNMENT;

-- Drivers send a list of numbers as an array. An implicit cast would make `||` on any two arrays ambiguous.
-- The planner inlines these functions, so it sees the ordinary operator and can use an index.

CREATE FUNCTION vector_l2_to_array(vector, float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE RETURN $1 <-> $2::vector;
CREATE FUNCTION vector_negative_inner_product_to_array(vector, float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE RETURN $1 <#> $2::vector;
CREATE FUNCTION vector_cosine_to_array(vector, float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE RETURN $1 <=> $2::vector;
CREATE FUNCTION vector_l1_to_array(vector, float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE RETURN $1 <+> $2::vector;
CREATE OPERATOR <-> (LEFTARG = vector, RIGHTARG = float8[], FUNCTION = vector_l2_to_array);
CREATE OPERATOR <#> (LEFTARG = vector, RIGHTARG = float8[], FUNCTION = vector_negative_inner_product_to_array);
CREATE OPERATOR <=> (LEFTARG = vector, RIGHTARG = float8[], FUNCTION = vector_cosine_to_array);
CREATE OPERATOR <+> (LEFTARG = vector, RIGHTARG = float8[], FUNCTION = vector_l1_to_array);

CREATE FUNCTION halfvec_l2_to_array(halfvec, float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE RETURN $1 <-> $2::halfvec;
CREATE FUNCTION halfvec_negative_inner_product_to_array(halfvec, float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE RETURN $1 <#> $2::halfvec;
CREATE FUNCTION halfvec_cosine_to_array(halfvec, float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE RETURN $1 <=> $2::halfvec;
CREATE FUNCTION halfvec_l1_to_array(halfvec, float8[]) RETURNS float8
    IMMUTABLE STRICT PARALLEL SAFE RETURN $1 <+> $2::halfvec;
CREATE OPERATOR <-> (LEFTARG = halfvec, RIGHTARG = float8[], FUNCTION = halfvec_l2_to_array);
CREATE OPERATOR <#> (LEFTARG = halfvec, RIGHTARG = float8[], FUNCTION = halfvec_negative_inner_product_to_array);
CREATE OPERATOR <=> (LEFTARG = halfvec, RIGHTARG = float8[], FUNCTION = halfvec_cosine_to_array);
CREATE OPERATOR <+> (LEFTARG = halfvec, RIGHTARG = float8[], FUNCTION = halfvec_l1_to_array);
