"""After `update_weights`, a model is the one that a fresh swap gives, at its old addresses."""

import copy
import pickle
import weakref

import pytest
import torch
from decoding import as_on_a_gpu, errors, forced, prompts
from helpers import same_bits
from tiny_families import family_model
from tiny_models import assert_same_model, plain_load, tiny_model

import moefp8
from moefp8.core.formats import FORMATS
from moefp8.hf import updating
from moefp8.hf.generation.step import Step
from moefp8.layers import placing

EXPERTS = "model.layers.0.mlp.experts"
FIRST, LAST = "model.embed_tokens.weight", "model.layers.1.mlp.experts.down_proj"
WIDTHS = {"hidden_size": 256, "intermediate_size": 128}


@torch.no_grad()
def trained(model):
    """A copy in which every float tensor differs, and so does every scale."""
    new = copy.deepcopy(model)
    for tensor in new.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(0.5 + torch.rand_like(tensor)).add_(torch.randn_like(tensor) / 100)
    return new


def swapped(model, **options):
    return moefp8.replace_experts(copy.deepcopy(model), **options)


def places(model):
    return {name: (t.data_ptr(), t.stride()) for name, t in model.named_parameters()}


def assert_same_state(got, expected):
    a, b = got.state_dict(), expected.state_dict()
    assert a.keys() == b.keys() and [key for key in a if not same_bits(a[key], b[key])] == []


def one_buffer(state):
    """As a trainer streams: the memory of each tensor is used again for the next."""
    buffer = torch.empty(max(t.nbytes for t in state.values()), dtype=torch.uint8)
    for name, tensor in state.items():
        yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.fixture(scope="module")
def plain():
    torch.manual_seed(0)
    return tiny_model("mixtral", num_hidden_layers=2, **WIDTHS)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gets_the_bits_of_a_fresh_swap(format, device, monkeypatch):
    for name in ("CPU_SLAB", "GPU_SLAB"):  # three experts of four
        monkeypatch.setattr(updating, name, 3 * 256 * 256)
    old = tiny_model("mixtral", device, num_hidden_layers=1, **WIDTHS)
    new, model = trained(old), swapped(old, format=format)
    before, fresh = places(model), swapped(new, format=format)
    moefp8.update_weights(model, new.cpu().requires_grad_().named_parameters())
    assert_same_state(model, fresh)
    assert places(model) == before


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "dbrx", "nemotron_h"])
def test_turned_interleaved_split_and_ungated_experts_may_stream(family, format):
    old = family_model(family)
    new, model = trained(old), swapped(old, format=format)
    moefp8.update_weights(model, one_buffer(new.state_dict()))
    assert_same_state(model, swapped(new, format=format))


def test_blocks_may_be_ragged_and_floats_wider_than_the_model():
    old = tiny_model("mixtral", hidden_size=192, intermediate_size=200)
    new, model = trained(old.float()), swapped(old.bfloat16())
    moefp8.update_weights(model, new.state_dict())
    assert_same_model(model, swapped(new).bfloat16())


def test_each_way_in_and_a_pickle_take_it_and_save_it(plain, tmp_path):
    new = trained(plain)
    plain.save_pretrained(tmp_path / "old")
    with torch.inference_mode():
        loaded = moefp8.from_pretrained(tmp_path / "old")
    by_config = plain_load(tmp_path / "old", quantization_config=moefp8.FP8ExpertsConfig())
    for model in (loaded, by_config, pickle.loads(pickle.dumps(swapped(plain)))):
        moefp8.update_weights(model, new.state_dict())
        assert_same_model(model, swapped(new))
    loaded.save_pretrained(tmp_path / "new")
    assert_same_model(moefp8.from_pretrained(tmp_path / "new"), swapped(new))


def test_fp8_linears_are_quantised_as_convert_does(plain, tmp_path):
    def converted(model, name):
        model.save_pretrained(tmp_path / name)
        done = moefp8.convert(tmp_path / name, tmp_path / f"{name}-fp8", linears=True)
        return moefp8.from_pretrained(done.destination)

    new, model = trained(plain), converted(plain, "old")
    assert any(isinstance(module, moefp8.FP8Linear) for module in model.modules())
    moefp8.update_weights(model, new.state_dict())
    assert_same_model(model, converted(new, "new"))


@pytest.mark.filterwarnings("ignore:.*holds its weights in FP8")
def test_weights_that_are_held_twice_change_in_both_places(plain, monkeypatch):
    monkeypatch.setattr(placing, "why_widened", lambda *args: "of this test")
    new, model = trained(plain), swapped(plain, format="mxfp4")
    before = places(model)
    assert model.get_submodule(EXPERTS).down_proj.dtype == torch.float8_e4m3fn
    moefp8.update_weights(model, new.state_dict())
    assert_same_model(model, swapped(new, format="mxfp4"))
    assert places(model) == before


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_offloaded_experts_change_in_host_memory_and_in_their_slots(format, device, monkeypatch):
    for name in ("CPU_SLAB", "GPU_SLAB"):
        monkeypatch.setattr(updating, name, 3 * 256 * 256)
    old = tiny_model("gpt_oss", device, num_local_experts=16, **WIDTHS)
    new, model = trained(old), swapped(old, format=format, batch_invariant=True)
    size = sum(t.nbytes for name, t in model.named_parameters() if ".experts." in name)
    moefp8.offload_experts(model, size * 3 // 4, host_memory=size * 7 // 8)
    assert model.get_submodule(EXPERTS).cache.kept
    model.generate(**prompts([2], device), max_new_tokens=4)  # which shuffles the slots
    before = places(model)
    moefp8.update_weights(model, new.state_dict())
    assert_same_model(model, swapped(new, format=format, batch_invariant=True))
    assert places(model) == before


def check_steps_follow(old, monkeypatch, steps, **options):
    """A copy of any weight that a step kept would leave it with the old model's logits."""
    new, device = trained(old), old.device
    model, fresh = (moefp8.optimize(swapped(each, **options)) for each in (old, new))
    batches = prompts([5], device), prompts([5] + [3] * 8, device)  # fused, and not

    def answers(model):
        return [forced(model, one, steps, eos_token_id=None, pad_token_id=0) for one in batches]

    before, expected = answers(model), answers(fresh)
    monkeypatch.setattr(Step, "__init__", lambda *args: pytest.fail("a step was built again"))
    moefp8.update_weights(model, new.state_dict())
    for was, got, right in zip(before, answers(model), expected, strict=True):
        assert errors(got, right).max() == 0 < errors(was, right).min()


@pytest.mark.filterwarnings("error:moefp8")
def test_decoding_steps_follow_and_are_not_built_again(device, monkeypatch):
    if device == "cpu":
        as_on_a_gpu(monkeypatch)
    check_steps_follow(tiny_model("qwen3_moe", device), monkeypatch, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["deepseek_v3", "deepseek_v4", "gemma4", "gpt_oss", "qwen3_next"]
)
def test_every_rewrite_follows(family, monkeypatch):
    launches = as_on_a_gpu(monkeypatch)
    check_steps_follow(family_model(family).float(), monkeypatch, 3)
    assert launches


def test_layers_beneath_an_adapter_keep_their_plain_names(plain):
    peft = pytest.importorskip("peft")
    new = trained(plain)
    model, expected = swapped(plain), swapped(new)
    for each in (model, expected):
        torch.manual_seed(0)
        each.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    moefp8.update_weights(model, new.state_dict())
    assert_same_model(model, expected)


def test_a_stream_holds_one_tensor_at_a_time(plain):
    sent = []

    def copy_of(tensor):
        assert not any(earlier() is not None for earlier in sent)
        sent.append(weakref.ref(new := tensor.clone()))
        return new

    moefp8.update_weights(swapped(plain), ((n, copy_of(t)) for n, t in plain.named_parameters()))
    assert len(sent) == len([*plain.parameters()])


def with_one(value):
    return lambda tensor: tensor.flatten().index_fill(0, torch.tensor(-1), value).view_as(tensor)


FAULTS = {
    "name": (f"module.{LAST}", None, f"no tensor of the plain model.*such as {LAST}"),
    "scales": (f"{LAST}_scale_inv", None, "no tensor of the plain model"),
    "shape": (LAST, lambda t: t.mT, r"must have shape \[4, 256, 128\]"),
    "broadcast": ("model.norm.weight", lambda t: t[:1], r"must have shape \[256\]"),
    "codes": (LAST, lambda t: t.to(torch.float8_e4m3fn), "must have dtype"),
    "unscaled": (LAST, lambda t: (t * 999).to(torch.float8_e4m3fn).float(), "without their scales"),
    "nan": (LAST, with_one(torch.nan), "NaN or infinity"),
    "infinity": ("model.norm.weight", with_one(-torch.inf), "NaN or infinity"),
    "overflow": ("model.norm.weight", with_one(1e6), "overflows torch.float16"),
    "large": (LAST, with_one(1e7), "cannot be held in INT4-FP16"),
    "meta": (LAST, lambda t: t.to("meta"), "has no values"),
    "array": (LAST, lambda t: t.float().numpy(), "must be a tensor"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_mapping_is_named_before_any_write(plain, fault):
    name, spoil, message = FAULTS[fault]
    state, model = trained(plain).state_dict(), swapped(plain, format="int4-fp16").half()
    before = copy.deepcopy(model)
    state[name] = spoil(state.pop(name)) if spoil else state[LAST]
    with pytest.raises((TypeError, ValueError), match=f"{name} .*{message}") as caught:
        moefp8.update_weights(model, state)
    assert caught.value.__notes__ == ["update_weights: no tensor was written"]
    assert_same_state(model, before)


def test_a_fault_in_a_stream_says_how_far_it_came(plain):
    state, model = trained(plain).state_dict(), swapped(plain)
    pairs = (FIRST, state[FIRST]), (LAST, with_one(torch.nan)(state[LAST]))
    with pytest.raises(ValueError, match=r"NaN.*\n.*1 tensors were written"):
        moefp8.update_weights(model, iter(pairs))
    expected = swapped(plain)
    expected.load_state_dict({FIRST: state[FIRST]}, strict=False)
    assert_same_state(model, expected)


def test_what_cannot_be_updated_is_refused(plain):
    model, state = swapped(plain), plain.state_dict()
    for tensors, message in [
        (iter(()), "empty"),
        (plain, "must be a mapping or"),
        (plain.parameters(), r"must hold \(name, tensor\) pairs"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            moefp8.update_weights(model, tensors)
    model.model.norm.to("meta")
    with pytest.raises(ValueError, match=r"model\.norm\.weight is sharded, or offloaded"):
        moefp8.update_weights(model, state)
    model.lm_head.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="moefp8 did not quantise it"):
        moefp8.update_weights(model, {"lm_head.weight": state["lm_head.weight"]})
    model.set_submodule(EXPERTS, moefp8.QuantizedExperts(*model.get_submodule(EXPERTS).weights()))
    with pytest.raises(ValueError, match=f"{EXPERTS} was built by hand"):
        moefp8.update_weights(model, state)


def test_a_gate_without_its_up_is_refused():
    old = family_model("dbrx")
    state = {name: t for name, t in old.state_dict().items() if not name.endswith(".v1")}
    with pytest.raises(ValueError, match=r"w1 is quantised together with .*v1.*\n.*no tensor"):
        moefp8.update_weights(swapped(old), state)


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_load_state_dict_points_here(family, format):
    old = tiny_model(family, hidden_size=128, intermediate_size=128)
    with pytest.raises((TypeError, RuntimeError), match=r"moefp8\.update_weights"):
        swapped(old, format=format).load_state_dict(trained(old).state_dict())
