"""The GEMM: its scheduler, pipeline, loaders, main loops and epilogues."""
