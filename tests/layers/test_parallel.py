import datetime
import math
import os
import time
from unittest import mock

import formulas
import pytest
import torch
import torch.distributed as dist
from helpers import (
    FLOATS,
    no_synchronisation,
    random_batch,
    random_experts,
    row_error,
    same_bits,
    unfused_options,
)
from ranks import LOOPBACK, run_ranks

from moefp8 import Activation, ExpertParallel, FP4Experts, FP8Experts, FP8MoE, Router, ops
from moefp8.core import graphs

CAPACITY = 40
TOKENS = {
    "even": [9, 9, 9, 9],
    "uneven": [1, CAPACITY, 17, 3],
    "some empty": [0, 23, 0, 5],
    "all empty": [0, 0, 0, 0],
    "full": [CAPACITY] * 4,
}
ROUTINGS = {
    "random": lambda ids, experts: ids,
    "all to the last expert": lambda ids, experts: torch.full_like(ids, experts - 1),
    "all to the first experts": lambda ids, experts: ids.argsort(-1),
    "some unknown": lambda ids, experts: ids.long().where(ids % 3 != 0, 2**32).where(ids != 1, -1),
}


def compare_with_one_process(device, shapes):
    """Return the number of cases. Every rank draws every batch, and keeps its own."""
    rank, ranks, cases = dist.get_rank(), dist.get_world_size(), 0
    for *shape, unfused in shapes:
        whole = random_experts(
            *shape, device, **(unfused_options(*shape, device) if unfused else {})
        )
        layer = ExpertParallel.from_experts(whole)
        for load, tokens in TOKENS.items():
            for routing, reroute in ROUTINGS.items():
                dtype = FLOATS[cases // 2 % 3]
                batches = [random_batch(whole, size, 3, dtype) for size in tokens[:ranks]]
                x, ids, gates = batches[rank]
                ids = reroute(ids, whole.num_experts)
                expected = whole(x, ids, gates)
                for layer.capacity in (None, CAPACITY):
                    y = layer(x, ids, gates)
                    assert y.dtype == dtype, (shape, load, routing, layer.capacity)
                    formulas.assert_layer_close(y, expected)
                    if device == "cpu":  # the same FP8 roundings, and one more to BF16
                        assert row_error(y, expected) < 1e-2, (shape, load, routing, layer.capacity)
                    assert same_bits(layer(x, ids, gates), y)
                    cases += 1
    return cases


@pytest.mark.parametrize("ranks", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 4))])
def test_both_modes_match_one_process(tmp_path, ranks):
    shapes = [(8, 256, 128, False), (7, 203, 136, True), (3, 128, 128, False)]
    assert run_ranks(ranks, tmp_path, compare_with_one_process, "cpu", shapes) == [120] * ranks


@pytest.mark.gpu
def test_two_processes_on_one_gpu_match_one_process(tmp_path):
    arguments = compare_with_one_process, "cuda", [(7, 384, 256, False)]
    assert run_ranks(2, tmp_path, *arguments, timeout=30, deadline=60) == [40, 40]


def worst_row_of_each_form():
    gate_up, down = torch.randn(5, 256, 128) / 8, torch.randn(5, 128, 128) / 8
    biases = {"gate_up_bias": torch.randn(5, 256), "down_bias": torch.randn(5, 128)}
    norm = {"norm_weight": torch.randn(128), "norm_first": True, "norm_eps": 4.0}
    errors = []
    for whole in (
        FP8Experts.from_float(gate_up, down, activation=Activation(limit=1.0), **biases),
        FP8Experts.from_float(gate_up[:, :128], down, activation=Activation("relu2", gated=False)),
        FP8Experts.from_float(gate_up, down, norm_weight=torch.randn(5, 128)),
        FP8Experts.from_float(gate_up, down, **norm),
        FP4Experts.from_float(gate_up, down, **biases),
    ):
        layer, batch = ExpertParallel.from_experts(whole), random_batch(whole, 9, 3)
        assert type(layer.local) is type(whole) and layer.local.fused
        for layer.capacity in (None, 9):
            errors.append(row_error(layer(*batch), whole(*batch)))
    return max(errors)


def test_a_share_keeps_its_format_activation_biases_and_norm(tmp_path):
    assert max(run_ranks(2, tmp_path, worst_row_of_each_form)) < 1e-2


def bytes_held_and_sent():
    whole = random_experts(8, 256, 128)
    layer = ExpertParallel.from_experts(whole)
    x, _, gates = random_batch(whole, 3, 3)
    ids = torch.tensor([[0, 1, 2], [3, 4, 5], [-1, 8, 8]])
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        layer(x, ids, gates)
    _, packets, _, split = spy.call_args_list[1].args
    held = [sum(t.untyped_storage().nbytes() for t in m.parameters()) for m in (layer, whole)]
    return held[0] / held[1], split, packets.nbytes


def test_a_rank_holds_its_share_and_a_token_travels_once_per_rank_in_fp8(tmp_path):
    packet = 256 + 4 * (2 + 3 + 3)  # data, scales, ids, gates
    assert run_ranks(2, tmp_path, bytes_held_and_sent) == [(0.5, [2, 1], 3 * packet)] * 2


def used_like_any_experts():
    pair = dist.new_group([1, 2])
    whole = random_experts(5, 200, 128, batch_invariant=True)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="group must include this process"):
            ExpertParallel.from_experts(whole, pair)
        return None
    layer, router = ExpertParallel.from_experts(whole, pair).half(), Router(torch.randn(5, 200), 2)
    x = torch.randn(3, 2, 6, 200)[dist.get_rank()]
    for layer.capacity in (None, 12):
        y = FP8MoE(router, layer)(x)
        assert row_error(y, FP8MoE(router, whole)(x)) < 1e-2
        ids, gates = router(x)
        assert same_bits(layer(x[1, 2], ids[1, 2], gates[1, 2]), y[1, 2])
        spoiled = x.clone()
        spoiled[0, 0, 0] = math.nan
        got = layer(spoiled, ids, gates).flatten(0, 1)
        assert got[0].isnan().all()
        assert same_bits(got[1:], y.flatten(0, 1)[1:])
        with pytest.raises(RuntimeError, match="inference only"):
            layer(x.clone().requires_grad_(), ids, gates).sum().backward()
    return layer.share


def test_subgroups_leading_axes_nan_and_batch_invariance(tmp_path):
    assert run_ranks(3, tmp_path, used_like_any_experts) == [None, range(2), range(2, 5)]


def misuse():
    whole = random_experts(4, 128, 128)
    with pytest.raises(ValueError, match="local must hold this rank's 2 experts"):
        ExpertParallel(whole, 4, 128)
    with pytest.raises(ValueError, match="capacity must be at least 1"):
        ExpertParallel.from_experts(whole, capacity=0)
    with pytest.raises(ValueError, match="x must have at most capacity = 4 tokens, got 5"):
        ExpertParallel.from_experts(whole, capacity=4)(*random_batch(whole, 5))
    return True


def test_misuse_is_refused_on_every_rank(tmp_path):
    assert run_ranks(2, tmp_path, misuse) == [True, True]


def disagree():
    """Rank 1 differs in one thing at a time. Each refusal leaves the group fit for the next."""
    odd = dist.get_rank() == 1

    def build(experts=4, hidden=128, inter=128, capacity=8, **options):
        whole = random_experts(experts, hidden, inter, **options)
        return ExpertParallel.from_experts(whole, capacity=capacity)

    for change, words in (
        ({"experts": 6}, "num_experts: rank 0 has 4 and rank 1 has 6"),
        ({"hidden": 256}, "hidden_size: rank 0 has 128 and rank 1 has 256"),
        ({"inter": 256}, "intermediate_size"),
        ({"capacity": 16}, "capacity: rank 0 has 8 and rank 1 has 16"),
        ({"capacity": None}, "capacity: rank 0 has 8 and rank 1 has None"),
        ({"capacity": 0}, "capacity must be at least 1"),
        ({"activation": torch.maximum}, "activation"),
        ({"activation": Activation(limit=7.0)}, "activation.*7.0"),
        ({"norm_weight": torch.ones(128)}, "norm_weight"),
        ({"down_bias": torch.ones(4, 128)}, "down_proj_bias"),
        ({"batch_invariant": True}, "batch_invariant"),
    ):
        with pytest.raises(ValueError, match=words):
            build(**change if odd else {})

    build(activation=Activation(alpha=1) if odd else None)  # the same, spelt another way
    layer = build(activation=lambda gate, up: gate * up)
    whole = random_experts(4, 128, 128)
    for usual, other, top_k, words in (
        (None, None, 1, "top_k: rank 0 has 2 and rank 1 has 1"),
        (8, 8, 1, "top_k: rank 0 has 2 and rank 1 has 1"),
        (8, 16, 2, "capacity: rank 0 has 8 and rank 1 has 16"),
        (8, None, 2, "capacity: rank 0 has 8 and rank 1 has None"),
    ):
        layer.capacity = usual
        layer(*random_batch(whole, 5, 2))
        layer.capacity = other if odd else usual
        with pytest.raises(ValueError, match=words):
            layer(*random_batch(whole, 5, top_k if odd else 2))
    return True


def test_ranks_that_disagree_all_raise(tmp_path):
    assert run_ranks(3, tmp_path, disagree, timeout=30) == [True] * 3


def fused_calls():
    whole = random_experts(4, 128, 128)
    layer = ExpertParallel.from_experts(whole)
    with mock.patch.object(ops, "experts", wraps=ops.experts) as fused:
        for layer.capacity in (None, 8):
            layer(*random_batch(whole, 5))
    return fused.call_count


def test_both_modes_run_the_fused_layer(tmp_path):
    assert run_ranks(2, tmp_path, fused_calls) == [2, 2]


def test_there_must_be_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ExpertParallel.from_experts(random_experts(2, 128, 128))


TIMEOUT = 4


def seconds_until_an_error(capacity, fate):
    whole = random_experts(6, 128, 128)
    batch = random_batch(whole, 4)
    whole(*batch)  # a process's first call builds code, which can outlast the timeout
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    layer = ExpertParallel.from_experts(whole, group, capacity=capacity)
    layer(*batch)
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(TIMEOUT + 4 if fate == "stalls" else 0)
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        layer(*batch)
    return time.monotonic() - start


@pytest.mark.parametrize("fate", ["dies", "stalls"])
@pytest.mark.parametrize("capacity", [None, 4])
@pytest.mark.slow
def test_a_lost_rank_makes_the_others_raise(tmp_path, capacity, fate):
    first, lost, last = run_ranks(3, tmp_path, seconds_until_an_error, capacity, fate)
    assert lost is None
    assert max(first, last) < TIMEOUT + 2


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    store, device = (tmp_path / "store").as_uri(), torch.device("cuda", 0)
    dist.init_process_group("nccl", init_method=store, rank=0, world_size=1, device_id=device)
    graphs = []
    yield graphs
    torch.cuda.synchronize()
    for graph in graphs:  # NCCL waits for the graphs that hold its work before it shuts down
        graph.reset()
    dist.destroy_process_group()


@pytest.mark.gpu
def test_the_decode_mode_replays_in_a_graph_with_nccl(nccl):
    whole = random_experts(8, 384, 256, "cuda")
    layer = ExpertParallel.from_experts(whole)
    batch = random_batch(whole, 20, 3)
    formulas.assert_layer_close(layer(*batch), whole(*batch))
    layer.capacity = 32
    graph, y = graphs.capture(lambda: layer(*batch))
    nccl.append(graph)
    for skew in (0, 3, 100):
        for target, values in zip(batch, random_batch(whole, 20, 3, skew=skew), strict=True):
            target.copy_(values)
        graph.replay()
        formulas.assert_layer_close(y, whole(*batch))
        with no_synchronisation():
            eager = layer(*batch)
        assert same_bits(y, eager)
