-- pgvector defines the same types, and so does this extension under its other name.
DO $$
BEGIN
    IF (SELECT pg_catalog.count(*) FROM pg_catalog.pg_extension
        WHERE extname IN ('vector', 'vector_ann')) < 2 THEN
        RETURN;
    END IF;
    IF EXISTS (SELECT FROM pg_catalog.pg_proc WHERE probin = 'MODULE_PATHNAME') THEN
        RAISE duplicate_object USING
            MESSAGE = 'vector_ann is already in this database, under its other name',
            DETAIL = 'On this server, "vector" and "vector_ann" name the same extension.',
            HINT = 'Use the one that exists, and create no other.';
    END IF;
    RAISE duplicate_object USING
        MESSAGE = 'vector_ann cannot be created in a database that has pgvector',
        DETAIL = 'Both define the type "vector" and the index method "hnsw".',
        HINT = 'Dump this database with pg_dump, and restore it on a server where vector_ann '
            'was installed with "make install-as-vector". Or use a new database.';
END
$$;

