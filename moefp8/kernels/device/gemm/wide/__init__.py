"""Hopper's tiles of 128 tokens in FP8, whose operands are not swapped."""
