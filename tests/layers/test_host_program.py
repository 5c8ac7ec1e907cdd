"""Running inside someone else's program: its graphs, streams, threads, devices and forks."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import formulas
import pytest
import torch
from helpers import (
    ends_of,
    no_synchronisation,
    random_activations,
    random_batch,
    random_experts,
    random_tokens,
    random_weights,
    same_bits,
    unfused_options,
)

from moefp8 import FP8Linear, FP8MoE, Router, gemm, grouped_gemm, masked_gemm
from moefp8.core import graphs

IN_FP8 = {"precision": "fp8"}  # which alone has kernels around any function


def overwrite(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@pytest.mark.parametrize("tokens", [4, 300])
def test_the_same_call_gives_the_same_bits_beside_other_work(device, tokens):
    layer = random_experts(4, 256, 256, device)
    batch = random_batch(layer, tokens, 3)
    first = formulas.assert_right(layer, *batch)
    if device == "cuda":
        busy = torch.randn(4096, 4096, device=device, dtype=torch.bfloat16)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(200):
                busy @ busy
    results = [layer(*batch) for _ in range(200)]
    assert all(same_bits(y, first) for y in results)
    if device == "cuda":
        torch.cuda.synchronize()


def test_one_module_from_two_threads(device):
    layer = random_experts(4, 256, 256, device)
    batches = [random_batch(layer, tokens) for tokens in (3, 4, 150, 151)]
    expected = [layer(*batch) for batch in batches]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda batch: layer(*batch), batches * 25))
    assert all(map(same_bits, results, expected * 25))


@pytest.mark.gpu
def test_a_threads_first_cuda_work_may_be_a_kernel_with_tensor_maps():
    layer = random_experts(4, 256, 256, "cuda")
    token, a = random_batch(layer, 1), random_activations(40, 256, device="cuda")
    b = random_weights(128, 256, device="cuda")
    for call in (lambda: layer(*token), lambda: gemm(a, b)):
        expected = call().clone()  # and the allocator now has the memory, so it will not call CUDA
        with ThreadPoolExecutor(1) as pool:
            assert same_bits(pool.submit(call).result(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 600])
def test_one_module_on_two_streams(tokens):
    layer = random_experts(8, 1024, 512, "cuda")
    batches = [random_batch(layer, tokens) for _ in range(2)]
    expected = [layer(*batch) for batch in batches]
    streams, results = [torch.cuda.Stream() for _ in batches], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(30_000_000)  # lets both queues fill, so that they run side by side
    for _ in range(30):
        for stream, (x, ids, gates) in zip(streams, batches, strict=True):
            with torch.cuda.stream(stream):
                # A launch on any other stream would read the clone before it is made.
                results.append(layer(x.clone(), ids, gates))
    torch.cuda.synchronize()
    assert all(map(same_bits, results, expected * 30))


@pytest.mark.gpu
@pytest.mark.parametrize("unfused", [False, True])
@pytest.mark.parametrize("tokens, hidden, inter", [(2, 256, 256), (300, 200, 136)])
def test_a_graph_replays_with_new_inputs_and_weights(tokens, hidden, inter, unfused):
    def make():
        options = unfused_options(6, hidden, inter, "cuda") | IN_FP8 if unfused else {}
        return random_experts(6, hidden, inter, "cuda", **options)

    layer = make()
    batch = random_batch(layer, tokens)
    graph, y = graphs.capture(lambda: layer(*batch))
    for skew in (0, 3, 100):
        layer(*random_batch(layer, 5000))  # scratch that grew would leave the graph's dangling
        overwrite(batch, random_batch(layer, tokens, skew=skew))
        overwrite(layer.parameters(), make().parameters())
        graph.replay()
        assert same_bits(y, formulas.assert_right(layer, *batch))


@pytest.mark.gpu
def test_a_graph_replays_with_new_ends_and_counts():
    a = random_activations(3, 140, 256, device="cuda", integers=True)
    b = random_weights(3, 384, 256, device="cuda", integers=True)
    flat = [t.flatten(0, 1) for t in a]
    ends, counts = ends_of([0, 0, 0], "cuda"), ends_of([0, 0, 0], "cuda")
    graph, (grouped, masked) = graphs.capture(
        lambda: (grouped_gemm(flat, b, ends), masked_gemm(a, b, counts, expected_rows=4))
    )
    for sizes in ([140, 0, 1], [0, 129, 140], [3, 3, 0]):
        overwrite((ends, counts), (ends_of(sizes), torch.tensor(sizes)))
        graph.replay()
        expected = formulas.grouped_product(flat, b, sizes).bfloat16()
        assert torch.equal(grouped[: sum(sizes)], expected)
        for got, expected, size in zip(masked, formulas.product(a, b), sizes, strict=True):
            assert torch.equal(got[:size], expected[:size].bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("unfused", [False, True])
@pytest.mark.parametrize("tokens", [1, 700])
def test_the_host_never_waits_for_the_gpu(tokens, unfused):
    options = unfused_options(8, 200, 136, "cuda") | IN_FP8 if unfused else {}
    weight = torch.randn(200, 200, device="cuda").bfloat16()
    moe = FP8MoE(
        Router(weight[:8], 2, scoring="sigmoid", bias=weight[0, :8], groups=4, top_groups=2),
        random_experts(8, 200, 136, "cuda", **options),
        FP8Linear.from_float(weight, weight[0]),
    )
    x = random_tokens(tokens, 200, "cuda")
    expected = moe(x)
    with no_synchronisation():
        y = moe(x)
    assert same_bits(y, expected)


@pytest.mark.gpu
def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer = random_experts(4, 256, 256, "cuda:1")
    x, ids, gates = random_batch(layer, 40)
    formulas.assert_right(layer, x, ids, gates)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="x must be on cuda:1"):
        layer(x.to("cuda:0"), ids, gates)


FORK = """
import os, sys, torch, moefp8

assert not torch.cuda.is_initialized()
assert not {"cutlass", "transformers"} & set(sys.modules)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
print(moefp8.quantize(torch.full((2, 128), 448.0, device=sys.argv[1])).scale.sum().item())
"""


@pytest.mark.slow
def test_import_then_fork(device):
    command = [sys.executable, "-c", FORK, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(2)
