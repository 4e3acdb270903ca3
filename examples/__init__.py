"""Small programs that use vector_ann as an application would. See README.md here."""
