"""vLLM reads these when it is imported: no reports, sockets on loopback, one process."""

import os

import torch

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
if not torch.cuda.is_available():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
