-- Goes from one of pgvector's version numbers to another. In vector_ann they all name the same SQL.
DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_proc WHERE probin = 'MODULE_PATHNAME') THEN
        RAISE feature_not_supported USING
            MESSAGE = 'this database has pgvector, which vector_ann cannot update',
            DETAIL = 'On this server, the name "vector" now stands for vector_ann.',
            HINT = 'Put pgvector''s files back, dump this database with pg_dump, and restore it '
                'once vector_ann is installed again.';
    END IF;
END
$$;
