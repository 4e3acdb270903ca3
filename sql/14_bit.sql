
-- Distances between bit strings

CREATE FUNCTION hamming_distance(bit, bit) RETURNS float8
    AS 'MODULE_PATHNAME', 'vector_ann_bit_hamming_distance' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2;
CREATE FUNCTION jaccard_distance(bit, bit) RETURNS float8
    AS 'MODULE_PATHNAME', 'vector_ann_bit_jaccard_distance' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE COST 2;

CREATE OPERATOR <~> (LEFTARG = bit, RIGHTARG = bit, FUNCTION = hamming_distance, COMMUTATOR = <~>);
CREATE OPERATOR <%> (LEFTARG = bit, RIGHTARG = bit, FUNCTION = jaccard_distance, COMMUTATOR = <%>);
