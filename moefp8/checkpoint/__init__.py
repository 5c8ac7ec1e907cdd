"""Safetensors in, safetensors out, one tensor at a time."""
