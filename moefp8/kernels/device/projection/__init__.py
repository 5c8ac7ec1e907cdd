"""A few tokens times 16-bit weights, which start to load while the previous kernel runs."""
