
-- What a shard is asked. Only the extension calls these.

CREATE FUNCTION vector_ann_shard_settings_support(internal) RETURNS internal
    AS 'MODULE_PATHNAME', 'vector_ann_shard_settings_support' LANGUAGE c IMMUTABLE STRICT PARALLEL SAFE;

CREATE FUNCTION vector_ann_shard_settings(
    target_recall float8, filter_strategy integer, ivfpq_probes integer, ivfflat_probes integer, ef_search integer,
    tie boolean
) RETURNS boolean
    AS 'MODULE_PATHNAME', 'vector_ann_shard_settings' LANGUAGE c STABLE STRICT PARALLEL RESTRICTED
    SUPPORT vector_ann_shard_settings_support;

CREATE FUNCTION vector_ann_shard_join(targets text, request text) RETURNS SETOF bytea
    AS 'MODULE_PATHNAME', 'vector_ann_shard_join' LANGUAGE c STABLE STRICT ROWS 1;

CREATE FUNCTION vector_ann_shard_targets(key "any", vector "any", request text, loader vector) RETURNS SETOF bytea
    AS 'MODULE_PATHNAME', 'vector_ann_shard_targets' LANGUAGE c STABLE ROWS 1;
