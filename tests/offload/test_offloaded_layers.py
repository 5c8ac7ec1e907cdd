"""Offloaded layers give the resident ones' bits, and are still modules like any other."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    EXTRAS,
    FLOATS,
    clamped_swiglu,
    form_options,
    no_synchronisation,
    random_batch,
    random_layer,
    same_bits,
)
from torch import nn

from moefp8 import FP8MoE, Router, format_named, offload_experts
from moefp8.core import graphs
from moefp8.core.constants import round_up
from moefp8.core.formats import FORMATS, PRECISIONS
from moefp8.layers.offloading import hit_counts
from moefp8.offload import Cache
from moefp8.offload.budget import size_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(holds its weights in FP8|slow PyTorch path)")
EXPERTS = 8


def layers(count, device, name="fp8", sizes=(EXPERTS, 136, 72), **options):
    own = format_named(name)
    sizes = sizes[0], *(round_up(size, own.multiple) for size in sizes[1:])
    return nn.ModuleList(
        random_layer(own, *sizes, device, batch_invariant=True, **options) for _ in range(count)
    )


def bytes_of(model):
    return sum(p.nbytes for p in model.parameters())


def offloaded(model, share=0.7, host=None):
    total = bytes_of(model)
    host = host and int(host * total)
    ours = offload_experts(copy.deepcopy(model), int(share * total), host_memory=host)
    assert bytes_of(ours) < total
    return ours


def wild_batch(layer, tokens, top_k=2, dtype=torch.bfloat16):
    """With ids that repeat, and some that are no expert's."""
    x, ids, gates = random_batch(layer, tokens, top_k, dtype)
    return x, torch.randint_like(ids, -1, layer.num_experts + 1), gates


def assert_same(got, expected, counts=(1, 1, 5, 1), dtype=torch.bfloat16):
    for tokens in counts:
        for ours, own in zip(got, expected, strict=True):
            batch = wild_batch(own, tokens, 2, dtype)
            assert same_bits(ours(*batch), own(*batch))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_keeps_its_bits(device, name, precision):
    model = layers(1, device, name, precision=precision)
    assert_same(offloaded(model), model, (1, 4) if device == "cpu" else (1, 1, 4, 30, 300, 1))


@pytest.mark.parametrize(
    ("name", "activation", "extras", "dtype"),
    [
        ("mxfp4", ACTIVATIONS["gpt-oss"], EXTRAS[:2], FLOATS[0]),
        ("fp8", ACTIVATIONS["gpt-oss"], EXTRAS[:2], FLOATS[1]),
        ("fp8", ACTIVATIONS["ungated gelu"], EXTRAS[1:3], FLOATS[2]),
        ("fp8", None, EXTRAS[3:], FLOATS[0]),
        ("fp8", clamped_swiglu, EXTRAS[:3], FLOATS[1]),
        ("mxfp4", clamped_swiglu, (), FLOATS[0]),
    ],
)
def test_activations_biases_and_norms_follow_their_experts(device, name, activation, extras, dtype):
    sizes = (EXPERTS, 160, 96) if name == "mxfp4" else (EXPERTS, 131, 72)
    model = layers(1, device, name, sizes, **form_options(activation, extras, *sizes, device))
    ours = offloaded(model)
    assert_same(ours, model, dtype=dtype)
    for got, expected in zip(ours.state_dict().values(), model.state_dict().values(), strict=True):
        assert same_bits(got.cpu(), expected.cpu())


@pytest.mark.parametrize(("share", "host"), [(0.2, None), (0.6, None), (0.8, 0.8)])
def test_long_prompts_stream_within_both_memories(device, share, host):
    model = layers(3, device, sizes=(EXPERTS, 128, 128))
    ours, total = offloaded(model, share, host), bytes_of(model)
    caches = [layer.cache for layer in ours]
    staged = sum(buffer.rows.nbytes for buffer in caches[0].stage.buffers)
    assert sum(cache.slots.nbytes for cache in caches) + staged <= share * total
    assert sum(cache.host.rows.nbytes for cache in caches) <= (host or 1.01) * total
    assert_same(ours, model, (64, 1))
    # What was fetched ahead for the second layer is out of date by the time that it runs.
    assert_same(ours[:1], model[:1], (64,))
    assert_same(ours[1:2], model[1:2], (1, 1, 64))


def test_a_block_compiles_once_for_all_layers(device):
    def block(experts):
        router = Router(torch.randn(EXPERTS, 128, device=device).bfloat16(), 2)
        return FP8MoE(router, experts, residual=True)

    model = nn.ModuleList(map(block, layers(2, device, sizes=(EXPERTS, 128, 128))))
    ours, traced = offloaded(model), []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    run = torch.compile(lambda layer, x: layer(x), backend=backend, fullgraph=True)
    for own, other in zip(model, ours, strict=True):
        x = torch.randn(1, 128, device=device).bfloat16()
        assert same_bits(other(x), own(x)) and same_bits(run(other, x), own(x))
    assert len(traced) == 1
    assert hit_counts(ours)[0] == 8 and 4 <= hit_counts(ours)[1] <= 8


def test_an_interrupted_call_leaves_no_wrong_weights(device, monkeypatch):
    model = layers(1, device)
    ours = offloaded(model)
    x, ids, gates = random_batch(model[0], 1)
    ids = torch.full_like(ids, EXPERTS - 1)

    def interrupt(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Cache, "copy", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ours[0](x, ids, gates)
    assert same_bits(ours[0](x, ids, gates), model[0](x, ids, gates))


@pytest.mark.parametrize(("name", "host"), [("fp8", 0.9), ("nvfp4", None)])
def test_copies_casts_and_state_dicts_hold_all_experts(device, name, host):
    model, other = (layers(2, device, name, (EXPERTS, 128, 128)) for _ in range(2))
    ours = offloaded(model, 0.8, host)
    assert_same(ours, model, (1,))
    for made in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours.half().cpu()):
        assert bytes_of(made) < 0.8 * bytes_of(model)
        assert_same(made.to(device), model, (1, 3))
    file = io.BytesIO()
    torch.save(ours.state_dict(), file)
    ours.load_state_dict(other.state_dict())
    assert_same(ours, other, (3, 1))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same(other, model, (5,))
    with pytest.raises(RuntimeError, match="load_state_dict writes one back"):
        ours.state_dict()["0.down_proj"].zero_()


def test_deleting_the_model_frees_both_memories(device):
    ours = offloaded(layers(2, device))
    gc.disable()
    try:
        ours[0](*random_batch(ours[0], 5))
        cache = ours[0].cache
        left = [weakref.ref(part) for part in (cache.host, cache.slots, cache.stage)]
        del ours, cache
        assert not any(part() is not None for part in left)
    finally:
        gc.enable()


def test_what_cannot_work_is_refused_and_changes_nothing():
    model = layers(2, "cpu", sizes=(EXPERTS, 128, 128))
    model.top_k, total = 2, bytes_of(model)
    with pytest.raises(ValueError, match=rf"one token uses, .* \({total // 4} bytes\)"):
        offload_experts(model, total // 4 - 1)
    with pytest.raises(ValueError, match=r"need 6[\d.]+ kB of host memory, and there is 100 kB"):
        offload_experts(model, total // 2, host_memory="100kB")
    with pytest.raises(ValueError, match="no quantised experts"):
        offload_experts(nn.Linear(2, 2), total)
    with pytest.raises(ValueError, match="are on meta"):
        offload_experts(copy.deepcopy(model).to("meta"), total)
    assert offload_experts(model, total) is model and bytes_of(model) == total
    assert_same(offloaded(model, 0.25), model, (1,))
    offload_experts(model, total // 2)
    with pytest.raises(ValueError, match="offloaded already"):
        offload_experts(model, total // 2)
    model[0].down_proj.data = model[0].down_proj.clone()
    with pytest.raises(RuntimeError, match="have been replaced"):
        model[0](*random_batch(model[0], 1))


def test_sizes():
    given = 7, "7", "40GB", "40 gb", "1.5GiB", "512MiB", "4.1MB"
    sizes = [7, 7, 40 * 10**9, 40 * 10**9, 3 * 2**29, 2**29, 4_100_000]
    assert [size_of("it", size) for size in given] == sizes
    for wrong in (-1, "", "0.5", "40G", "50%", "1,5GB"):
        with pytest.raises(ValueError, match="it must be a size"):
            size_of("it", wrong)
    for wrong in (0.5, True, None):
        with pytest.raises(TypeError, match="it must be a whole number"):
            size_of("it", wrong)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "slots", "replays"), [(1, 5.1, 10_000), (3, 9.1, 1000)])
def test_replays_near_the_least_budget(tokens, slots, replays):
    model = layers(2, "cuda", sizes=(32, 1024, 512))
    model.top_k = 4
    ours = offloaded(model, slots / 32)
    x, ids, gates = wild_batch(model[0], tokens, 4)

    def work():
        ids.random_(-2, 34)
        x.normal_()
        for got, expected in zip(ours, model, strict=True):
            wrong.add_((got(x, ids, gates) != expected(x, ids, gates)).sum())

    wrong, prompt = torch.zeros((), dtype=torch.int64, device="cuda"), random_batch(model[0], 300)
    graph, _ = graphs.capture(work)
    ours[0](*prompt)
    with no_synchronisation():
        for replay in range(replays):
            if not replay % 100:
                ours[0](*prompt)  # it leaves copies running, for the next layer
            graph.replay()
    needed, hits = hit_counts(ours)
    assert not wrong and 0 < hits < needed / 2 and needed > 6 * replays


@pytest.mark.gpu
def test_threads_on_streams_of_their_own_take_turns():
    model = layers(2, "cuda", sizes=(32, 1024, 512))
    ours = offloaded(model, 0.25)
    torch.cuda.synchronize()

    def work(tokens):
        with torch.cuda.stream(torch.cuda.Stream()):
            calls = [(i % 2, wild_batch(model[0], tokens)) for i in range(60)]
            results = [ours[i](*batch) for i, batch in calls]
            return all(map(same_bits, results, (model[i](*batch) for i, batch in calls)))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, (1, 2, 20, 400)))
