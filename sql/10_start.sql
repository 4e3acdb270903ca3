\echo Use "CREATE EXTENSION vector_ann" to load this file. \quit
