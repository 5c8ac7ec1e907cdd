"""The routers that hold their weight or bias elsewhere, or score in another way."""

import copy

import pytest
import torch
from family_census import calls_of, check_routers
from tiny_families import family_model, has_family, text_logits
from tiny_models import expert_layers, tiny_model, typical_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModel

import moefp8
from moefp8.hf.experts import find_experts
from moefp8.hf.routers.recognition import find_router

# For each family, what its first router runs beside `route`, in a model that is all BF16.
KINDS = {
    "minimax_m2": ["mm"],  # the bias is an argument
    "afmoe": ["mm", "_to_copy"],  # and the weight is in a child
    "ernie4_5_moe": ["_to_copy", "_to_copy", "mm"],  # the bias is in a child
    "hunyuan_v1_moe": ["mm"],  # it has a layer_idx, which must cost no compile
    "deepseek_v4": ["mm", "index_select", "gather", "gather", "_to_copy"],  # a table of ids
    "llama4": ["mm"],
    "gemma4": ["mm", "index_select", "mul", "_softmax"],  # a factor for each expert
}


@pytest.fixture(scope="module", params=[family for family in KINDS if has_family(family)])
def models(request):
    swapped = moefp8.replace_experts(family_model(request.param))
    return request.param, swapped, moefp8.replace_routers(copy.deepcopy(swapped))


def router_calls(model):
    names = [name for name, _ in model.named_modules() if name.endswith((".gate", ".router"))]
    names = [name for name in names if "forward" in vars(model.get_submodule(name))]
    return [(model.get_submodule(name), args) for name, (args, _) in calls_of(model, names).items()]


def test_it_gives_what_the_familys_own_code_does(models, device):
    _, swapped, routed = models
    swapped, routed = (copy.deepcopy(model).to(device) for model in (swapped, routed))
    check_routers(swapped, routed)
    assert typical_error(text_logits(routed), text_logits(swapped)) < 0.05


def test_nothing_needless_runs_around_route(models, monkeypatch):
    family, _, routed = models
    (router, args), operations = router_calls(routed)[0], []
    choice = torch.zeros(32, router_top_k(routed), dtype=torch.int32)
    result = choice, choice.float()
    monkeypatch.setattr("moefp8.ops.route", lambda *args: result)

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **kwargs or {})

    with torch.no_grad(), Record():
        router(*args)
    names = [op.overloadpacket.__name__ for op in operations if not op.is_view]
    # Gemma's own norm comes first, and a CPU's softmax widens its input in a step of its own.
    if family == "gemma4":
        names = [name for name in names[names.index("mm") :] if name != "_to_copy"]
    assert names == KINDS[family]


def router_top_k(model):
    ((_, ids, _), _), *_ = calls_of(model, expert_layers(model)).values()
    return ids.numel() // 32


def test_layers_of_a_kind_share_one_compiled_graph(models):
    calls, graphs = router_calls(models[2]), []
    torch.compiler.reset()

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    def run(router, *args):
        return router(*args)

    with torch.no_grad():
        for router, args in calls:
            torch.testing.assert_close(run(router, *args), router(*args), rtol=0, atol=0)
    assert len(graphs) == len({type(router) for router, _ in calls}) < len(calls)
    assert all("moefp8.route." in graph for graph in graphs)


def test_a_change_in_the_config_or_in_a_child_holds_at_once():
    gemma = moefp8.replace_routers(moefp8.replace_experts(family_model("gemma4")))
    router, args = router_calls(gemma)[0]
    router.config.top_k_experts = 3
    assert router(*args)[2].shape[1] == 3

    deepseek = moefp8.replace_routers(moefp8.replace_experts(family_model("deepseek_v4")))
    router, args = router_calls(deepseek)[-1]
    router.score_fn = torch.nn.Sigmoid()
    assert all(map(torch.equal, router(*args), type(router).forward(router, *args)))


@pytest.mark.parametrize(
    ("model_type", "changes", "rule"),
    [
        ("gpt_oss", {}, {"top_k": 4, "scoring": "softmax", "normalize": True}),
        ("openai_privacy_filter", {}, {"top_k": 4, "scale": 0.25}),
        ("deepseek_v3", {"first_k_dense_replace": 0}, {"groups": 8, "top_groups": 4, "scale": 2.5}),
        ("deepseek_v4", {}, {"top_k": 6, "scoring": "sqrt_softplus", "scale": 1.5}),
        ("laguna", {"moe_router_logit_softcapping": 30.0}, {"scoring": "sigmoid"}),
    ],
)
def test_routers_of_true_size_are_recognised(model_type, changes, rule):
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(model_type, **changes)).eval()
    name, form = [*find_experts(model).items()][-1]
    form.install(model, name, form.build(model.get_submodule(name)))
    _, found = find_router(model, name, {})
    assert found.rule == found.rule._replace(**rule)


def test_a_bias_may_come_by_keyword():
    model = moefp8.replace_experts(tiny_model("minimax_m2", num_local_experts=4, head_dim=64))
    router = moefp8.replace_routers(model).model.layers[0].mlp.gate
    bias = torch.tensor([0.0, 9.0, 0.0, 7.0])
    ids = router(torch.randn(3, 256).bfloat16(), e_score_correction_bias=bias)[2]
    assert ids.tolist() == [[1, 3]] * 3


def test_without_strict_the_routers_that_can_be_are_replaced():
    model = moefp8.replace_experts(tiny_model("mixtral", num_hidden_layers=4))
    blocks = [layer.mlp for layer in model.model.layers]
    blocks[0].gate.forward = own = lambda x: x
    blocks[1].gate = torch.nn.Sequential(blocks[1].gate)
    blocks[2].experts = tiny_model("mixtral").model.layers[0].mlp.experts
    with pytest.raises(ValueError, match="strict=False"):
        moefp8.replace_routers(model)
    assert moefp8.replace_routers(model, strict=False) is model
    x = torch.randn(1, 256).bfloat16()
    assert blocks[0].gate.forward is own
    assert [block.gate(x)[2].dtype for block in blocks[1:]] == [torch.int64] * 2 + [torch.int32]

    nothing = torch.nn.Linear(4, 4)
    assert moefp8.replace_routers(nothing, strict=False) is nothing
    with pytest.raises(TypeError, match="strict must be True or False"):
        moefp8.replace_routers(model, strict="no")


@pytest.mark.parametrize("place", ["a private list", "a child"])
def test_a_router_that_differs_from_the_one_before_gets_its_own_trial(place):
    model = moefp8.replace_experts(tiny_model("mixtral"))
    routers = [layer.mlp.gate for layer in model.model.layers]

    class Floored(type(routers[0])):
        def forward(self, x):
            logits, gates, ids = super().forward(x)
            return logits, self.floor(gates).clamp_min(*self._floor), ids

    least = [0.0]
    for router in routers:
        router.__class__, router._floor, router.floor = Floored, least, torch.nn.Hardtanh(0.0)
    moefp8.replace_routers(copy.deepcopy(model))
    if place == "a child":
        routers[1].floor.min_val = 0.3
    else:
        routers[1]._floor = [0.3]
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.gate .*does not pick"):
        moefp8.replace_routers(model)


def test_on_the_meta_device_it_gives_the_shapes(models):
    router, args = router_calls(models[2])[0]
    results = router(*args), copy.deepcopy(router).to("meta")(*(t.to("meta") for t in args))
    expected, got = ([(t.shape, t.dtype) for t in tree_leaves(result)] for result in results)
    assert got == expected
