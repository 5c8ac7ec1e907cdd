"""moefp8's expert layer inside vLLM: `vllm serve MODEL --moe-backend moefp8`."""

NAME = "moefp8"
