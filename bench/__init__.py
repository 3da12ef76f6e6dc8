"""Benchmarks of psg against a plain training step and against its peers. Run them with `pytest bench`."""
