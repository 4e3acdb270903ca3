
-- Random-hyperplane LSH. Each function has one signature, so that an untyped literal or parameter fits.

CREATE FUNCTION lsh_keys(v vector, bits integer, tables integer) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'vector_ann_lsh_keys' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 100;

-- Given a constant array, the planner takes each rare key to match 0.5% of the rows, and so prefers a
-- sequential scan to a few hundred probes. It inlines a stable SQL function, and never makes a constant
-- of a call that returns a record.
CREATE FUNCTION lsh_probes_row(vector, integer, integer, integer, OUT keys bigint[], OUT count integer)
    AS 'MODULE_PATHNAME', 'vector_ann_lsh_probes_row' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 100;
COMMENT ON FUNCTION lsh_probes_row IS 'implementation of lsh_probes';
CREATE FUNCTION lsh_probes(q vector, bits integer, tables integer, probes integer) RETURNS bigint[]
    LANGUAGE sql STABLE PARALLEL SAFE RETURN (lsh_probes_row(q, bits, tables, probes)).keys;

CREATE FUNCTION lsh_probability(similarity float8, bits integer, tables integer) RETURNS float8
    AS 'MODULE_PATHNAME', 'vector_ann_lsh_probability' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION lsh_parameters(
    similarity float8, probability float8 DEFAULT 0.95, row_count bigint DEFAULT 1000000,
    OUT bits integer, OUT tables integer
) AS 'MODULE_PATHNAME', 'vector_ann_lsh_parameters' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 100;

-- MinHash

CREATE FUNCTION shingles(document text, n integer, unit text DEFAULT 'characters') RETURNS text[]
    AS 'MODULE_PATHNAME', 'vector_ann_shingles' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 50;
CREATE FUNCTION jaccard_similarity(a text[], b text[]) RETURNS float8
    AS 'MODULE_PATHNAME', 'vector_ann_jaccard_similarity' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 50;
CREATE FUNCTION minhash(elements text[], hashes integer) RETURNS integer[]
    AS 'MODULE_PATHNAME', 'vector_ann_minhash' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 50;
CREATE FUNCTION minhash_similarity(a integer[], b integer[]) RETURNS float8
    AS 'MODULE_PATHNAME', 'vector_ann_minhash_similarity' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2;
CREATE FUNCTION minhash_keys(signature integer[], bands integer) RETURNS bigint[]
    AS 'MODULE_PATHNAME', 'vector_ann_minhash_keys' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 10;
