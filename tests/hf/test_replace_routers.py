"""`replace_routers`, against each model's own router."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload, dispatch_model
from accelerate.hooks import remove_hook_from_module
from helpers import no_synchronisation, same_bits
from ranks import run_ranks
from tiny_models import FAMILIES, assert_same_model, logits, saved_model, tiny_model, typical_error
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

import moefp8
from moefp8.core import graphs

WIDE = {"n_routed_experts": 32, "n_group": 8, "topk_group": 3, "num_experts_per_tok": 6}
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("mixtral", {"num_experts_per_tok": 1}),
    ("qwen3_moe", {"norm_topk_prob": True, "num_experts": 32, "num_experts_per_tok": 8}),
    ("deepseek_v2", WIDE | {"topk_method": "greedy", "routed_scaling_factor": 16.0}),
    ("deepseek_v2", WIDE | {"topk_method": "group_limited_greedy"}),
    ("deepseek_v3", WIDE),
    ("deepseek_v3", WIDE | {"norm_topk_prob": False}),
    ("glm4_moe", {"n_group": 1, "topk_group": 1}),
]


def fp8_model(family, device="cpu", **changes):
    model = moefp8.replace_experts(tiny_model(family, device, **changes))
    for name, tensor in last_router(model).state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(std=0.1)
    return model


def last_router(model):
    return [m for name, m in model.named_modules() if name.endswith((".gate", ".router"))][-1]


def tokens(router, *shape):
    weight = router.weight
    return torch.randn(*shape, weight.shape[1], dtype=weight.dtype, device=weight.device)


def in_order(result):
    """(logits, gates, ids), which Granite reverses in transformers 5.17."""
    return result if result[0].is_floating_point() else result[::-1]


def is_replaced(router):
    return in_order(router(tokens(router, 1)))[2].dtype == torch.int32


def assert_routes_as_its_class(router, x):
    got, expected = router(x), type(router).forward(router, x)
    assert [t.is_floating_point() for t in got] == [t.is_floating_point() for t in expected]
    (scores, gates, ids), (own_scores, own_gates, own_ids) = in_order(got), in_order(expected)
    assert same_bits(scores, own_scores)
    (ids, order), (own_ids, own_order) = ids.long().sort(), own_ids.sort()
    gates, own_gates = gates.gather(1, order).float(), own_gates.gather(1, own_order).float()
    same = (ids == own_ids).all(1)
    exact = x.dtype == torch.float32
    assert same.float().mean() >= (1 if exact else 0.9)  # 16-bit logits tie
    torch.testing.assert_close(gates[same], own_gates[same], rtol=1e-4 if exact else 0.01, atol=0)


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_a_router_gives_what_its_own_code_does(family, changes, device):
    model = fp8_model(family, device, **changes)
    before, modules, state = logits(model), list(model.modules()), copy.deepcopy(model.state_dict())
    router = last_router(model)
    assert not is_replaced(router)
    assert moefp8.replace_routers(model) is model
    assert list(model.modules()) == modules
    assert model.state_dict().keys() == state.keys()
    assert all(same_bits(tensor, state[key]) for key, tensor in model.state_dict().items())
    assert typical_error(logits(model), before) < 0.02
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x = tokens(router.to(dtype), 200)
        assert_routes_as_its_class(router, x)
        assert [t.dtype for t in in_order(router(x))[1:]] == [torch.float32, torch.int32]
    x = tokens(router, 2, 3)
    assert [t.shape for t in router(x)] == [t.shape for t in type(router).forward(router, x)]


def test_ties_go_to_the_lower_id_and_gates_are_not_rounded(device):
    model = fp8_model("qwen3_moe", device, num_experts_per_tok=3, norm_topk_prob=True)
    router = last_router(moefp8.replace_routers(model))
    _, gates, ids = router(tokens(router, 1).zero_())
    assert ids.tolist() == [[0, 1, 2]]
    assert gates[0].tolist() == pytest.approx([1 / 3] * 3, rel=1e-6)


def test_nothing_but_the_product_runs_around_route(monkeypatch):
    router = last_router(moefp8.replace_routers(fp8_model("qwen3_moe")))
    x, operations = tokens(router, 1), []
    _, gates, ids = router(x)
    monkeypatch.setattr("moefp8.ops.route", lambda *args: (ids, gates))

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **kwargs or {})

    with Record():
        router(x)
    assert [op for op in operations if not op.is_view] == [torch.ops.aten.mm.default]


@pytest.mark.parametrize("recorded_before", [False, True])
def test_router_logits_are_recorded(recorded_before, device):
    model, prompt = fp8_model("qwen3_moe", device), torch.arange(3, 19, device=device)[None]
    other = model if recorded_before else copy.deepcopy(model)
    expected = other(prompt, output_router_logits=True)
    got = moefp8.replace_routers(model)(prompt, output_router_logits=True)
    assert len(got.router_logits) == len(expected.router_logits) == 2
    assert same_bits(got.router_logits[0], expected.router_logits[0])


def altered(change):
    """A Mixtral router class whose result goes through `change`."""

    class Altered(MixtralTopKRouter):
        def forward(self, x):
            return change(self, x, *super().forward(x))

    return Altered


class TakesMask(MixtralTopKRouter):
    def forward(self, x, mask=None):
        return super().forward(x)


def capped(self, x, scores, gates, ids):
    return scores, scores.clamp(max=7).gather(1, ids).softmax(1), ids


def noisy(self, x, scores, gates, ids):
    return scores, gates + torch.rand_like(gates), ids


def rounded_input(self, x, scores, gates, ids):
    return F.linear(x.to(self.weight.dtype), self.weight).double().to(x.dtype), gates, ids


@pytest.mark.parametrize(
    ("reason", "spoil"),
    [
        ("does not pick", altered(lambda self, x, s, g, i: (s, g * 1.001, i))),
        ("does not pick", altered(lambda self, x, s, g, i: (s, g, (i + 1) % 4))),
        ("does not pick", altered(capped)),
        ("does not pick", altered(noisy)),
        ("not a plain product", altered(lambda self, x, s, g, i: (s + 1, g, i))),
        ("not a plain product", altered(rounded_input)),
        ("does not return", altered(lambda self, x, s, g, i: (g, i))),
        ("trial run.*ZeroDivision", altered(lambda *args: 1 / 0)),
        ("holds options", {"options": {"scale": 1.0}}),
        ("takes more", TakesMask),
        ("other weights", {"temperature": nn.Parameter(torch.ones(4))}),
        ("forward was replaced", {"forward": lambda x: x}),
    ],
)
def test_a_router_that_cannot_be_reproduced_changes_nothing(reason, spoil):
    model = fp8_model("mixtral")
    router = last_router(model)
    for name, value in (spoil if isinstance(spoil, dict) else {"__class__": spoil}).items():
        setattr(router, name, value)
    attributes, random_state = [set(vars(m)) for m in model.modules()], torch.get_rng_state()
    with pytest.raises(ValueError, match=rf"model\.layers\.1\.mlp\.gate \(\w+\): .*{reason}"):
        moefp8.replace_routers(model)
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert torch.equal(torch.get_rng_state(), random_state)


def test_models_without_routers_beside_fp8_experts_are_refused():
    with pytest.raises(TypeError, match="got str"):
        moefp8.replace_routers("a/name")
    with pytest.raises(ValueError, match="Linear has no routers"):
        moefp8.replace_routers(nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts .* call replace_experts first"):
        moefp8.replace_routers(tiny_model("mixtral"))
    model = fp8_model("mixtral")
    model.model.layers[1].mlp.gate = nn.Sequential(last_router(model))
    with pytest.raises(ValueError, match=r"cannot find the router of model\.layers\.1"):
        moefp8.replace_routers(model)
    assert not is_replaced(model.model.layers[0].mlp.gate)


def test_the_trial_ignores_the_callers_modes():
    model = fp8_model("deepseek_v3")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            moefp8.replace_routers(model)
    finally:
        torch.set_default_dtype(torch.float32)
    router = last_router(model)
    assert is_replaced(router)
    assert_routes_as_its_class(router, tokens(router, 50))


@pytest.mark.parametrize(
    "change", [{"top_k": 3}, {"norm_topk_prob": False}, {"routed_scaling_factor": 7.0}]
)
def test_a_changed_setting_holds_at_once_and_after_a_second_call(change, device):
    model = moefp8.replace_routers(fp8_model("deepseek_v3", device, **WIDE))
    router = last_router(model).float()
    vars(router).update(change)
    assert_routes_as_its_class(router, tokens(router, 50))
    moefp8.replace_routers(model)
    assert is_replaced(router)
    assert_routes_as_its_class(router, tokens(router, 50))


def test_layers_keep_their_own_settings():
    model = fp8_model("mixtral")
    last_router(model).top_k = 3
    routers = [layer.mlp.gate for layer in moefp8.replace_routers(model).model.layers]
    assert all(map(is_replaced, routers))
    assert [router(tokens(router, 1))[2].shape[1] for router in routers] == [2, 3]


def test_training_runs_the_routers_own_code():
    router = last_router(moefp8.replace_routers(fp8_model("mixtral").train()))
    assert not is_replaced(router)
    assert is_replaced(router.eval())


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_routes_with_its_own_new_weights(family, clone, device):
    model = moefp8.replace_routers(fp8_model(family, device))
    before, router = logits(model), last_router(clone(model)).float()
    fresh = {key: torch.randn_like(t) / 16 for key, t in router.state_dict().items()}
    router.load_state_dict(fresh, assign=True)
    assert is_replaced(router)
    assert_routes_as_its_class(router, tokens(router, 50))
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("hooks_first", [False, True])
def test_accelerates_hooks_still_bring_offloaded_weights(hooks_first, device):
    model = fp8_model("deepseek_v3", device)
    expected = logits(moefp8.replace_routers(copy.deepcopy(model)))
    router, seen = last_router(model), []
    router.register_forward_hook(lambda module, args, result: seen.append(result[2].dtype))
    if not hooks_first:
        moefp8.replace_routers(model)
    cpu_offload(router, torch.device(device), offload_buffers=True)
    if hooks_first:
        moefp8.replace_routers(model)
    assert router.weight.is_meta
    assert torch.equal(logits(model), expected)
    remove_hook_from_module(router)
    assert torch.equal(logits(model), expected)
    assert seen == [torch.int32] * 2


def test_a_dispatched_model_takes_a_second_call():
    model = dispatch_model(fp8_model("mixtral"), {"": "cpu"}, force_hooks=True)
    assert is_replaced(last_router(moefp8.replace_routers(moefp8.replace_routers(model))))


def test_saving_writes_the_same_checkpoint(tmp_path):
    model = fp8_model("deepseek_v3")
    model.save_pretrained(tmp_path / "own")
    moefp8.replace_routers(model).save_pretrained(tmp_path / "replaced")
    own, replaced = (moefp8.from_pretrained(tmp_path / name) for name in ("own", "replaced"))
    assert_same_model(replaced, own)
    assert not is_replaced(last_router(replaced))


def route_across_ranks(folder):
    model = moefp8.replace_routers(moefp8.from_pretrained(folder, expert_parallel=True))
    assert is_replaced(last_router(model))
    return logits(model)


@pytest.mark.slow
def test_expert_parallel(tmp_path):
    folder = saved_model(tmp_path / "model", "mixtral")
    expected = logits(moefp8.from_pretrained(folder))
    for got in run_ranks(2, tmp_path, route_across_ranks, folder):
        assert typical_error(got, expected) < 0.03


def test_grad_mode_runs_and_backward_through_the_gates_raises(device):
    router = last_router(moefp8.replace_routers(fp8_model("mixtral", device))).requires_grad_()
    assert_routes_as_its_class(router, x := tokens(router, 50))
    with pytest.raises(RuntimeError, match="inference only"):
        router(x)[1].sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_layers_share_one_graph_and_see_a_changed_setting(dynamic, device):
    model = fp8_model("deepseek_v3", device, first_k_dense_replace=0)
    blocks, graphs = [layer.mlp for layer in moefp8.replace_routers(model).model.layers], []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    run = torch.compile(lambda m, x: m(x), backend=backend, fullgraph=True, dynamic=dynamic)
    x = tokens(blocks[0].gate, 1, 5).bfloat16()
    assert all(torch.equal(run(block, x), block(x)) for block in blocks)
    assert ["moefp8.route." in graph for graph in graphs] == [True]
    blocks[0].gate.routed_scaling_factor = 7.0
    assert torch.equal(run(blocks[0], x), blocks[0](x))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_captured_router_follows_new_tokens(family):
    router = last_router(moefp8.replace_routers(fp8_model(family, "cuda")))
    x = tokens(router, 4)
    graph, result = graphs.capture(lambda: router(x))
    x.normal_()
    graph.replay()
    with no_synchronisation():
        expected = router(x)
    assert all(map(same_bits, result, expected))
