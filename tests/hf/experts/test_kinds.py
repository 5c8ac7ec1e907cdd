"""One family of each kind of experts. The census takes all of them, but is slow."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from family_census import FP8_COST, calls_of, check_swap, worst_tenth
from helpers import LAYER_BOUND, random_routing, row_error, same_bits
from tiny_families import family_model, has_family, text_logits
from tiny_models import expert_layers, tiny_model, typical_error

import moefp8
from moefp8 import Activation
from moefp8.hf.experts import find_experts, owner

KINDS = {
    "deepseek_v4": Activation(limit=10.0),
    "gpt_oss": Activation(limit=7.0, alpha=1.702, up_offset=1.0),
    "step3p7": Activation(limit=4.0, limit_after=True),
    "inkling2": Activation(gate_cap=4.0, up_cap=25.0),
    "gemma4": Activation("gelu_tanh"),
    "nemotron_h": Activation("relu2", gated=False),
    "ergo": Activation("relu2", gated=False),
    "muse_spark": None,
    "llama4": None,
    "dbrx": None,
}
PRESENT = [family for family in KINDS if has_family(family)]


@pytest.mark.parametrize("family", PRESENT)
def test_each_kind_is_fused_and_computes_what_the_family_does(family):
    original = family_model(family)
    swapped = moefp8.replace_experts(copy.deepcopy(original))
    check_swap(original, swapped)
    layers = [*expert_layers(swapped).values()]
    assert all(layer.fused for layer in layers)
    assert layers[-1].activation == KINDS[family]

    forms = find_experts(original)
    name, form = [*forms.items()][-1]
    for key, tensor in original.get_submodule(name).state_dict().items():
        assert owner(forms, f"{name}.{key}") == (name, key)
        leaf = form.tensors[key].leaf
        values = layers[-1].get_parameter(leaf)
        if values.dtype == torch.float8_e4m3fn:
            values = moefp8.FP8Tensor(values, getattr(layers[-1], f"{leaf}_scale_inv")).dequantize()
        assert worst_tenth(form.restore(key, values).to(tensor.dtype), tensor) < 0.04


@pytest.mark.gpu
@pytest.mark.parametrize("family", PRESENT)
def test_each_kind_gives_on_the_kernels_what_it_gives_on_a_cpu(family):
    twin = moefp8.replace_experts(family_model(family))
    moefp8.replace_routers(twin, strict=False)
    model = copy.deepcopy(twin).cuda()
    with torch.no_grad():
        for name, ((x, ids, gates), _) in calls_of(model, expert_layers(model)).items():
            for gain in (1, 8):
                got = model.get_submodule(name)(x * gain, ids, gates)
                expected = twin.get_submodule(name)((x * gain).cpu(), ids.cpu(), gates.cpu())
                assert row_error(got.cpu().flatten(0, -2), expected.flatten(0, -2)) < LAYER_BOUND
    # In these random models, 1.5% of noise in each layer moves the logits by up to 14%.
    assert typical_error(text_logits(model).cpu(), text_logits(twin)) < 0.25


def test_an_unknown_function_without_a_gate_runs_unfused():
    original = family_model("nemotron_h", mlp_hidden_act="mish")
    swapped = moefp8.replace_experts(copy.deepcopy(original))
    assert not any(layer.fused for layer in expert_layers(swapped).values())
    check_swap(original, swapped)


def subclassed(change):
    """A model whose last experts, of 32 with top-4, change their arguments in their forward."""
    sizes = {"hidden_size": 32, "intermediate_size": 8}
    model = tiny_model("mixtral", num_local_experts=32, num_experts_per_tok=4, **sizes)
    experts = model.model.layers[-1].mlp.experts

    class Changed(type(experts)):
        def forward(self, x, ids, gates):
            return super().forward(*change(x, ids, gates))

    experts.__class__ = Changed
    return model


CHANGES = {
    "a clamp": lambda x, ids, gates: (x.clamp(max=100), ids, gates),
    "a factor near 1": lambda x, ids, gates: (x, ids, gates * 1.01),
    "one expert turned off": lambda x, ids, gates: (x, ids, gates * (ids != 29)),
    "experts in another order": lambda x, ids, gates: (x, 31 - ids, gates),
    "the last choice dropped": lambda x, ids, gates: (x, ids[:, :3], gates[:, :3]),
    "small gates dropped": lambda x, ids, gates: (x, ids, gates * (gates > 0.01)),
    "large gates clamped": lambda x, ids, gates: (x, ids, gates.clamp(max=4)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_forward_alone_is_refused(change):
    with pytest.raises(ValueError, match=r"layers\.1\..*not a weighted sum"):
        moefp8.replace_experts(subclassed(CHANGES[change]))


def test_a_forward_may_round_to_bf16_and_rely_on_its_top_k():
    model = subclassed(lambda x, ids, g: (x.bfloat16().float(), ids.view(-1, 4), g.bfloat16()))
    assert len(expert_layers(moefp8.replace_experts(model))) == 2


def test_layers_that_differ_in_one_setting_are_each_tried():
    model = tiny_model("gpt_oss", num_hidden_layers=3)
    model.model.layers[1].mlp.experts.limit = 3.0
    layers = expert_layers(moefp8.replace_experts(model)).values()
    assert [layer.activation.limit for layer in layers] == [7.0, 3.0, 7.0]


def test_one_module_in_two_layers_is_swapped_in_both():
    model = tiny_model("mixtral")
    first, second = (layer.mlp for layer in model.model.layers)
    second.experts = first.experts
    moefp8.replace_experts(model)
    assert isinstance(second.experts, moefp8.FP8Experts) and second.experts is first.experts


@pytest.mark.skipif(not has_family("ergo"), reason="this transformers has no experts with a norm")
def test_another_kind_of_norm_is_refused():
    model = family_model("ergo")
    norm = model.get_submodule(next(iter(find_experts(model)))).post_expert_norm

    class Centred(type(norm)):
        def forward(self, y, ids):
            return super().forward(y, ids) + 0.1

    norm.__class__ = Centred
    with pytest.raises(ValueError, match="each with an RMS norm"):
        moefp8.replace_experts(model)


def llama4_block(top_k):
    model = tiny_model("llama4_text", num_local_experts=4, num_experts_per_tok=top_k, head_dim=64)
    return model.model.layers[0].feed_forward


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_llama4_runs_only_the_chosen_experts_and_a_copy_runs_its_own(top_k, clone, device):
    original = llama4_block(top_k).to(device)
    original.shared_expert.down_proj.weight.zero_()
    block, rows = moefp8.replace_experts(copy.deepcopy(original)), []
    other, x = clone(block), torch.randn(2, 20, 256, device=device).bfloat16()
    other.experts.register_forward_hook(lambda _, args, y: rows.append(y[..., 0].numel()))
    block.experts.down_proj_scale_inv.zero_()
    assert worst_tenth(other(x), original(x)) < FP8_COST
    assert same_bits(other(x)[1], original(x)[1])
    assert rows == [40 * top_k] * 2


def test_a_llama4_block_is_freed_at_once():
    block = moefp8.replace_experts(llama4_block(1))
    weight = weakref.ref(block.experts.gate_up_proj)
    gc.disable()
    try:
        del block
        assert weight() is None
    finally:
        gc.enable()


def test_a_llama4_block_that_computes_something_else_is_refused():
    block = llama4_block(1)

    class Doubled(type(block)):
        def forward(self, x):
            return super().forward(2 * x)

    block.__class__ = Doubled
    with pytest.raises(ValueError, match="not a weighted sum"):
        moefp8.replace_experts(block)
    assert "forward" not in vars(block)


def test_dbrx_experts_take_a_batch_with_flat_routing_in_one_graph():
    block = moefp8.replace_experts(family_model("dbrx").transformer.blocks[0].ffn)
    x, (ids, gates) = torch.randn(2, 3, 128).bfloat16(), random_routing(6, 8, 2)
    expected = block.experts(x.view(6, 128), ids, gates).view(x.shape)
    compiled = torch.compile(lambda: block.experts(x, ids, gates), backend="eager", fullgraph=True)
    assert torch.equal(compiled(), expected)
