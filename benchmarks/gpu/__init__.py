"""Builds, tests and times ndnn on a GPU machine. Run `python -m benchmarks.gpu --help` from the repository's root."""
