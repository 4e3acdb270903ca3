"""Measures vector_ann beside its peers: `python -m bench --help`."""
