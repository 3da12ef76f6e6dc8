"""Benchmarks of psg against a plain training step and against its peers: `python -m bench`, or `pytest bench`."""
