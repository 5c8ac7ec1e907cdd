"""Whole models with their experts in host memory."""

import copy

import granite_layer
import offloaded
import pytest
import torch
from decoding import as_on_a_gpu, count_launches, forced, fused_jobs, fuses, prompts, small_model
from foreign_formats import assert_same_checkpoint
from tiny_families import has_family, saved_family
from tiny_models import assert_same_model, expert_layers, logits, saved_model, tiny_config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import moefp8
from moefp8.hf.loading.supplier import Supplier
from moefp8.hf.source import Source
from moefp8.layers import placing
from moefp8.layers.offloading import hit_counts

MANY = ("num_experts", "num_local_experts", "n_routed_experts")


def many(family, count=16):
    return {key: count for key in MANY if key in vars(tiny_config(family))}


def noting(method, kernels):
    return lambda kernel, *args, **kwargs: (
        kernels.append(kernel.fn) or method(kernel, *args, **kwargs)
    )


def expert_bytes(model):
    return sum(p.nbytes for name, p in model.named_parameters() if ".experts." in name)


@pytest.fixture
def own_tunings(monkeypatch, tmp_path):
    """An empty cache, since a full one has nothing left to tune, and so hides a second tuning."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()


@pytest.mark.usefixtures("own_tunings")
@pytest.mark.filterwarnings("error:moefp8")
@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_graphs_and_fused_blocks_give_the_same_logits(family, device, monkeypatch):
    launches = (as_on_a_gpu if device == "cpu" else count_launches)(monkeypatch)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model = small_model(family, device, dtype, **many(family))
    moefp8.optimize(moefp8.replace_experts(model, batch_invariant=True))
    batches = [[20]] if device == "cpu" else [[200], [9, 30, 4, 7]]

    def steps_logits():
        outputs = [forced(model, prompts(lengths, device), 12) for lengths in batches]
        return torch.cat([torch.stack(output.logits) for output in outputs], 1)

    expected, jobs, total = steps_logits(), fused_jobs(model), expert_bytes(model)
    steps, tuned = len(launches), []
    for name in ("autotune_to_one_config", "coordinate_descent_tuning"):
        monkeypatch.setattr(CachingAutotuner, name, noting(getattr(CachingAutotuner, name), tuned))
    moefp8.offload_experts(model, total // 2)
    assert torch.equal(steps_logits(), expected) and len(launches) == 2 * steps > 0
    assert fused_jobs(model) == jobs and ("block" in jobs[-1]) == fuses(device)
    assert expert_bytes(model) < total / 2 and hit_counts(model)[1]
    # Tuning again would change the logits only now and then. A template is never tuned.
    assert all("triton_tem_" in repr(kernel) for kernel in tuned)


@pytest.mark.parametrize(
    ("family", "format", "converted", "share"),
    [
        ("qwen3_moe", "fp8", True, 0.7),
        ("qwen3_moe", "nvfp4", True, 0.7),
        ("gpt_oss", "fp8", False, 0.7),
        ("qwen3_moe", "fp8", True, 1.0),
    ],
)
def test_a_model_loads_and_saves_as_a_resident_one(
    family, format, converted, share, device, tmp_path
):
    folder = saved_model(tmp_path / "floats", family, **many(family, 8))
    if converted:
        folder = moefp8.convert(folder, tmp_path / "converted", format=format).destination
    options = {"device_map": device, "batch_invariant": True}
    resident = moefp8.from_pretrained(folder, **options)
    total = expert_bytes(resident)
    memories = {"expert_memory": int(share * total), "host_memory": int(0.9 * total)}
    model, report = moefp8.from_pretrained(folder, **options, **memories, output_loading_info=True)
    assert not any(report.values())
    assert (expert_bytes(model) < 0.7 * total) == (share < 1)
    assert torch.equal(logits(model), logits(resident))
    resident.save_pretrained(tmp_path / "resident")
    model.save_pretrained(tmp_path / "offloaded")
    assert_same_checkpoint(tmp_path / "offloaded", tmp_path / "resident")


@pytest.mark.slow
@pytest.mark.skipif(not has_family("diffusion_gemma"), reason="this transformers lacks the family")
def test_tied_experts_share_their_slots(tmp_path):
    saved_family("diffusion_gemma", tmp_path / "floats")
    resident = moefp8.from_pretrained(tmp_path / "floats", batch_invariant=True)
    budget = expert_bytes(resident) * 3 // 4
    model = moefp8.from_pretrained(tmp_path / "floats", batch_invariant=True, expert_memory=budget)
    caches = [layer.cache for layer in expert_layers(model).values()]
    assert all(caches) and len(caches) == 2 * len(set(caches)) and expert_bytes(model) < budget
    resident.save_pretrained(tmp_path / "resident")
    model.save_pretrained(tmp_path / "offloaded")
    assert_same_checkpoint(tmp_path / "offloaded", tmp_path / "resident")


@pytest.mark.slow
def test_granite_says_the_same_with_half_of_its_experts_offloaded(device):
    name = granite_layer.whole_model()
    tokenizer = Source(name).tokenizer()
    model = moefp8.optimize(moefp8.from_pretrained(name, device_map=device, dtype=torch.bfloat16))
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer():
        tokens = model.generate(**inputs.to(device), max_new_tokens=10, do_sample=False)
        return tokenizer.decode(tokens[0])

    expected = answer()
    moefp8.offload_experts(model, expert_bytes(model) // 2)
    assert answer() == expected and "Paris" in expected
    needed, hits = hit_counts(model)
    assert needed / 2 < hits < needed


def test_experts_that_are_held_in_fp8_load_with_their_originals(monkeypatch, tmp_path):
    def why_widened(own, precision, fused, device):
        return None if device.type == "meta" else "it is a test"

    monkeypatch.setattr(placing, "why_widened", why_widened)
    folder = saved_model(tmp_path, "mixtral", num_hidden_layers=1)
    with pytest.warns(UserWarning, match="twice the memory"):
        resident = moefp8.from_pretrained(folder, format="mxfp4")
        budget = expert_bytes(resident) * 4 // 5
        model = moefp8.from_pretrained(
            folder, format="mxfp4", expert_memory=budget, device_map="cpu"
        )
    assert expert_bytes(model) < budget
    assert_same_model(model, resident)


def test_what_does_not_fit_is_refused_before_loading(monkeypatch, tmp_path):
    folder = saved_model(tmp_path, "mixtral")
    monkeypatch.setattr(Supplier, "on_host", None)
    for options, message in [
        ({"expert_memory": "0.3MB"}, "expert_memory must hold .* which is 393.32 kB"),
        ({"expert_memory": "0.5MB", "host_memory": 1000}, r"need 788\.48 kB of host memory"),
        ({"expert_memory": "lots"}, "expert_memory must be a size"),
        ({"expert_memory": "1GB", "device_map": {"model": "cpu", "lm_head": "disk"}}, "one device"),
        ({"expert_memory": "1GB", "expert_parallel": True}, "cannot go with"),
        ({"host_memory": "1GB"}, "needs expert_memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            moefp8.from_pretrained(folder, **options)


@pytest.mark.gpu
def test_loading_keeps_within_the_budget(tmp_path):
    folder = saved_model(tmp_path, "qwen3_moe", num_experts=256, moe_intermediate_size=512)
    before, budget = torch.cuda.memory_allocated(), 40 * 10**6
    torch.cuda.reset_peak_memory_stats()
    model = moefp8.from_pretrained(folder, expert_memory=budget)
    others = sum(p.nbytes for p in model.parameters()) - expert_bytes(model)
    assert model.device.type == "cuda"
    assert torch.cuda.max_memory_allocated() - before < others + 1.15 * budget


@pytest.mark.gpu
def test_a_model_is_offloaded_on_the_cpu_and_then_moved():
    model = small_model("qwen3_moe", dtype=torch.bfloat16, **many("qwen3_moe"))
    ours = moefp8.offload_experts(copy.deepcopy(model), expert_bytes(model) // 2).cuda()
    got, expected = (forced(m, prompts([9], "cuda"), 5).logits for m in (ours, model.cuda()))
    assert all(map(torch.equal, got, expected))


def test_the_benchmark_builds_a_model_that_fits_neither_memory(monkeypatch):
    monkeypatch.setattr(offloaded, "NEW", 20)
    config = tiny_config("qwen3_moe", **many("qwen3_moe"), num_hidden_layers=1, eos_token_id=None)
    total = 16 * 3 * 256 * 128 * 17 // 32
    model = offloaded.build(config, torch.device("cpu"), total * 3 // 4, total * 3 // 4)
    assert model.model.layers[0].mlp.experts.cache.kept == 4
    speed, hits = offloaded.decode(model)
    assert speed > 0 and 0 < hits < 1
