"""Small batches run on the fused operations, and only where those do what the model does."""

import copy

import pytest
import torch
from decoding import (
    as_on_a_gpu,
    assert_same_logits,
    errors,
    forced,
    fused_jobs,
    fuses,
    prompts,
    small_model,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeSparseMoeBlock

import moefp8
from moefp8 import kernels, ops
from moefp8.core import flat
from moefp8.core.projection import Fused
from moefp8.hf.generation import replica
from moefp8.hf.generation.rewrites.fusing import jobs, records

pytestmark = pytest.mark.filterwarnings("error:moefp8")

PLAIN, SHARED = "1+ norm-3 norm-block+", "1+ norm-3 norm-block(Shared)+"
LATENT = ["1+ norm-1 norm-2 norm-mlp+", "1+ norm-1 norm-2 norm-block(Shared)+"]
UNFUSED = ["", ""]
JOBS = {
    "mixtral": [PLAIN] * 2,
    "qwen3_moe": [PLAIN] * 2,
    "gpt_oss": [PLAIN] * 2,
    "qwen2_moe": [SHARED] * 2,
    "qwen3_next": ["1+ norm-2 norm-block(Shared)+", SHARED],
    "deepseek_v2": [job.replace(" norm-1", "") for job in LATENT],  # its queries have no latent
    "deepseek_v3": LATENT,
    "granitemoe": ["1 norm-3 norm-block"] * 2,
}


@pytest.fixture
def launches(monkeypatch):
    return as_on_a_gpu(monkeypatch)


def uneven(family, *args, **changes):
    """With norms and biases that show when they are left out."""
    model = small_model(family, *args, **changes)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor += torch.randn_like(tensor) / 4
    return model


def assert_decodes_as_before(model, lengths=(5, 3)):
    expected = forced(model, prompts(lengths), 5)
    assert_same_logits(forced(moefp8.optimize(model), prompts(lengths), 5), expected)


@pytest.mark.parametrize("family", JOBS)
def test_each_part_passes_its_trial_in_bf16(family, device):
    expected = JOBS[family] if fuses(device) else UNFUSED
    assert fused_jobs(uneven(family, device, torch.bfloat16)) == expected


@pytest.mark.parametrize("family", JOBS)
def test_one_row_has_the_plain_logits(family, launches):
    assert_decodes_as_before(uneven(family), [6])
    assert launches


def test_only_small_batches_are_fused(launches, monkeypatch):
    model, sizes, project = moefp8.optimize(small_model("qwen3_moe")), [], ops.project
    forced(model, prompts([3]), 2)  # the trials
    monkeypatch.setattr(ops, "project", lambda x, *rest: sizes.append(len(x)) or project(x, *rest))
    for batch in (jobs.TOKENS, jobs.TOKENS + 1):
        forced(model, prompts([3] * batch), 2)
    assert set(sizes) == {jobs.TOKENS} and launches[-1].batch == jobs.TOKENS + 1


def test_rows_too_long_for_the_kernel_in_a_batch_still_get_it_alone(launches, monkeypatch):
    def has_kernel(x, tokens, linear, norm):
        return tokens == 1 or linear.weight.shape[1] < 512

    monkeypatch.setattr(jobs, "_has_kernel", has_kernel)
    model, seen, project = uneven("deepseek_v3", intermediate_size=512), set(), ops.project
    assert_decodes_as_before(model)
    monkeypatch.setattr(ops, "project", lambda x, *rest: seen.add(x.shape) or project(x, *rest))
    for lengths in ([3], [3, 4]):
        forced(model, prompts(lengths), 2)
    assert {(1, 512), (2, 256)} <= seen and (2, 512) not in seen


def test_weights_written_in_place_are_followed(launches):
    fast = moefp8.optimize(uneven("qwen2_moe"))
    before = forced(fast, prompts([5]), 4)
    for weight in fast.model.layers.parameters():
        if weight.element_size() > 1:
            weight.data.mul_(1 + torch.rand_like(weight) / 2)
    after = forced(fast, prompts([5]), 4)
    with pytest.warns(RuntimeWarning, match="disable_compile"):
        assert_same_logits(after, forced(fast, prompts([5]), 4, disable_compile=True))
    assert errors(after, before).min() > 0.01


@pytest.mark.parametrize(
    ("job", "left"),
    [
        (jobs.Products, ["norm-mlp+", "norm-block(Shared)+"]),
        (jobs.FeedForward, ["1+ 1+ norm-1 norm-2 norm-2", LATENT[1]]),
        (jobs.Mixture, [LATENT[0], "1+ mlp norm-1 norm-2"]),
    ],
)
def test_a_planted_fault_fails_the_trial_and_the_rest_is_still_fused(
    job, left, device, monkeypatch
):
    run = job.run
    monkeypatch.setattr(job, "run", lambda *args: [y * 1.1 for y in run(*args)])
    found = fused_jobs(small_model("deepseek_v3", device, torch.bfloat16))
    assert found == (left if fuses(device) else UNFUSED)


def with_forward(module, forward):
    own = type(module).forward
    methods = {"forward": lambda self, *args, **kwargs: forward(self, own, *args, **kwargs)}
    module.__class__ = type("Unusual", (type(module),), methods)


def after(change):
    def forward(self, own, *args, **kwargs):
        y = own(self, *args, **kwargs)
        return (change(y[0]), *y[1:]) if isinstance(y, tuple) else change(y)

    return forward


def before(change):
    return lambda self, own, x: own(self, change(x))


def reads_the_stream(layer, own, x, **kwargs):
    h = x + layer.self_attn(layer.input_layernorm(x), **kwargs)[0]
    return h + layer.mlp(layer.post_attention_layernorm(h)) * h.sigmoid()


def in_parallel(layer, own, x, **kwargs):
    y = layer.mlp(layer.post_attention_layernorm(x))
    return x + layer.self_attn(layer.input_layernorm(x), **kwargs)[0] + y


def in_place(layer, own, x, **kwargs):
    x += layer.self_attn(layer.input_layernorm(x), **kwargs)[0]
    return x.add_(layer.mlp(layer.post_attention_layernorm(x)))


def reuses_the_norm(layer, own, x, **kwargs):
    h = x + layer.self_attn(layer.input_layernorm(x), **kwargs)[0]
    normed = layer.post_attention_layernorm(h)
    return h + layer.mlp(normed).mul_(1.001) + normed


def calls_twice(layer, own, x, **kwargs):
    h = own(layer, x, **kwargs)
    return h + layer.mlp(layer.post_attention_layernorm(h))


def asks_for_a_class(layer, own, x, **kwargs):
    h = x + layer.self_attn(layer.input_layernorm(x), **kwargs)[0]
    known = isinstance(layer.mlp, Qwen2MoeSparseMoeBlock)
    return h + layer.mlp(layer.post_attention_layernorm(h)) if known else h


SLIGHTLY, FAR = after(lambda y: y * 1.01), after(lambda y: y.clamp(max=1e4))
OWN_SHARED = "1+ norm-3 norm-block(OwnShared)+"
# Most of these change BF16's results by less than its rounding, or only where no trial's tokens go.
UNUSUAL = {
    "a scaled attention": ("self_attn", SLIGHTLY, "1 norm-3 norm-block(Shared)+"),
    "a clamped stream": ("", FAR, "1 norm-3 norm-block(Shared)"),
    "a scaled block": ("mlp", SLIGHTLY, "1+ mlp norm-1 norm-3"),
    "a scaled norm": ("input_layernorm", SLIGHTLY, "1+ 3 norm-block(Shared)+"),
    "a centred norm": (
        "post_attention_layernorm",
        before(lambda x: x - x.mean(-1, keepdim=True)),
        "1+ block(Shared)+ norm-3",
    ),
    "a clamped shared expert": ("mlp.shared_expert", FAR, OWN_SHARED),
    "another activation": ("mlp.shared_expert.act_fn", SLIGHTLY, OWN_SHARED),
    "another shared gate": ("mlp.shared_expert_gate", SLIGHTLY, OWN_SHARED),
    "another linear": ("self_attn.o_proj", SLIGHTLY, "norm-3 norm-block(Shared)+"),
    "other experts": ("mlp.experts", SLIGHTLY, "1+ mlp norm-1 norm-3"),
    "a stream that is read": ("", reads_the_stream, "1 norm-3 norm-block(Shared)"),
    "parallel branches": ("", in_parallel, "1 norm-3 norm-block(Shared)"),
    "additions in place": ("", in_place, "1 norm-3 norm-block(Shared)"),
    "a norm with two readers": ("", reuses_the_norm, "1 block(Shared) norm-3"),
    "a class that is asked for": ("", asks_for_a_class, SHARED),
    "a block called twice": ("", calls_twice, "1 norm-3"),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_what_is_unusual_keeps_its_own_code(case, launches):
    (name, forward, expected), model = UNUSUAL[case], uneven("qwen2_moe")
    with_forward(model.model.layers[0].get_submodule(name), forward)
    assert_decodes_as_before(model)
    assert launches and fused_jobs(model.bfloat16()) == [expected, SHARED]


def test_a_tensor_that_no_trial_saw_is_not_ignored(launches):
    def forward(layer, own, x, token_type_ids=None, **kwargs):
        h = x + layer.self_attn(layer.input_layernorm(x), **kwargs)[0]
        y = layer.mlp(layer.post_attention_layernorm(h))
        return h + (y if token_type_ids is None else 2 * y)

    model, inputs = uneven("qwen2_moe"), prompts([5])
    with_forward(model.model.layers[0], forward)
    model._validate_model_kwargs = lambda given: None
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    expected = forced(model, inputs, 4)
    with pytest.warns(RuntimeWarning, match="unfused layers.*did not take in its trial"):
        assert_same_logits(forced(moefp8.optimize(model), inputs, 4), expected)
    assert launches and fused_jobs(model) == [SHARED] * 2


def test_a_layer_whose_result_a_stand_in_spoils_keeps_its_own_code(monkeypatch):
    monkeypatch.setattr(
        "moefp8.hf.generation.rewrites.fusing.layer._Layer.run",
        lambda self, own, args, kwargs: args[0] * torch.nan,
    )
    assert fused_jobs(small_model("qwen3_moe")) == ["", ""]


def test_a_shared_expert_in_fp8_is_called_from_the_block(launches):
    model = uneven("deepseek_v3")
    shared = model.model.layers[1].mlp.shared_experts
    for name in ("gate_proj", "up_proj", "down_proj"):
        setattr(shared, name, moefp8.FP8Linear.from_float(getattr(shared, name).weight))
    assert_decodes_as_before(model.eval())
    assert fused_jobs(model)[1] == "1+ norm-1 norm-2 norm-block(OwnShared)+"


def test_a_shared_experts_limit_is_kept(launches):
    model = uneven("deepseek_v3")
    for layer in (model.model.layers[0].mlp, model.model.layers[1].mlp.shared_experts):
        with_forward(
            layer,
            lambda self, own, x: self.down_proj(
                self.act_fn(self.gate_proj(x).clamp(max=0.5)) * self.up_proj(x).clamp(-0.5, 0.5)
            ),
        )
    assert_decodes_as_before(model)
    assert fused_jobs(model) == LATENT


@pytest.mark.slow
@pytest.mark.parametrize("targets", [["k_proj", "o_proj"], ["shared_expert_gate"]])
def test_adapters_still_run(targets, launches):
    peft = pytest.importorskip("peft")
    pattern = rf".*(self_attn|mlp|shared_expert)\.({'|'.join(targets)})"
    settings = peft.LoraConfig(target_modules=pattern, init_lora_weights=False)
    model = peft.inject_adapter_in_model(settings, uneven("qwen2_moe")).eval()
    assert_decodes_as_before(model)
    assert launches and all("norm-block" in layer for layer in fused_jobs(model))


@pytest.mark.parametrize(
    ("family", "offset", "rounded"),
    [("qwen3_moe", 0, True), ("qwen3_next", 1, False), ("gpt_oss", 0, False)],
)
def test_a_norm_is_recognised_with_its_rounding(family, offset, rounded):
    norm = small_model(family, rms_norm_eps=3e-7).model.norm
    assert records.norm(norm)[1:] == (3e-7, offset, rounded)
    assert records.norm(nn.LayerNorm(len(norm.weight), bias=False)) is None


@pytest.mark.slow
@pytest.mark.parametrize(("family", "products"), [("gpt_oss", 3), ("qwen2_moe", 4)])
def test_nothing_is_compiled_twice_and_no_needless_work_is_left(
    family, products, launches, monkeypatch
):
    graphs = []

    def compiler(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    def project(x, linears, fused=Fused()):  # noqa: B008
        return ops._project(x, *flat.flattened_projection(linears, fused))  # as on a GPU

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=None, inference_compiler=compiler)
    compiled = torch.compile(replica.forward, backend=backend, fullgraph=True, dynamic=False)
    monkeypatch.setattr(replica, "compiled_forward", lambda *options: compiled)
    monkeypatch.setattr(ops, "project", project)
    assert_decodes_as_before(uneven(family, layer_types=["full_attention"] * 2), [6])
    (layer,) = [graph for graph in graphs if "moefp8.routed_experts.default" in graph]
    assert layer.count("moefp8.project.default") == products
    assert not any(name.startswith(("aten.new_full", "aten.rsqrt", "aten.mm")) for name in layer)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
def test_the_steps_run_on_the_kernel(family, monkeypatch):
    # With every expert chosen, rounding cannot change the routing.
    everyone = {"num_experts_per_tok": 4, "n_group": 1}
    plain = uneven(family, "cuda", torch.bfloat16, **everyone)
    fast, taken, project = moefp8.optimize(copy.deepcopy(plain)), [], kernels.project

    def noted(x, *rest):
        results = project(x, *rest)
        if torch.cuda.is_current_stream_capturing():
            taken.append(results is not None)
        return results

    monkeypatch.setattr(kernels, "project", noted)
    inputs = prompts(range(3, 3 + jobs.TOKENS), "cuda")
    assert errors(*(forced(model, inputs, 8) for model in (fast, plain))).max() < 0.06
    assert len(taken) >= 8 and all(taken) if fuses("cuda") else not any(taken)
    taken.clear()
    inputs = prompts(range(3, 4 + jobs.TOKENS), "cuda")
    assert errors(*(forced(model, inputs, 8) for model in (fast, plain))).max() < 0.06
    assert not taken


@pytest.mark.gpu
def test_what_the_kernel_does_not_take_keeps_its_own_code():
    assert fused_jobs(small_model("qwen3_moe", "cuda", torch.float32)) == UNFUSED
