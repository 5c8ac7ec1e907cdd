"""moefp8's expert layer inside vLLM: `vllm serve MODEL --moe-backend moefp8`."""

NAME = "moefp8"
KNOWN_VLLM = ("0.35", "0.36")
