"""vLLM reads these when it is imported: no reports, sockets on loopback, one process."""

import importlib.util
import os

import torch

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
if importlib.util.find_spec("vllm") and not torch.cuda.is_available():
    # With no driver, vLLM keeps Triton only if it takes the GPUs to be hidden.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
