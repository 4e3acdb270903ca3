"""Tools shared by the Makefile, the tests, the demo and the benchmark."""
