"""Each Triton kernel against its torch twin and the card's roofline. Run it with `python -m bench.kernels`."""
