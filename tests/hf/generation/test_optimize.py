"""`optimize` on a CPU that is passed off as a GPU: all runs but the capture and FlexAttention."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import clean_state_dict_for_safetensors
from decoding import (
    FAMILIES,
    as_on_a_gpu,
    assert_same_logits,
    cache_of,
    count_launches,
    errors,
    forced,
    pair,
    prompts,
    small_model,
)
from safetensors.torch import load_file, save_model
from tiny_models import saved_model, tiny_model
from tiny_tokenizer import save_tokenizer
from tokenizers import Tokenizer
from tokenizers.decoders import Fuse
from tokenizers.models import BPE
from torch._inductor.codecache import PyCodeCache
from transformers import (
    AutoConfig,
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
    PreTrainedTokenizerFast,
    pipeline,
)

import moefp8
from moefp8.hf.generation import decoder, replica
from moefp8.hf.generation.rewrites.fusing import jobs
from moefp8.hf.generation.step import Step

pytestmark = pytest.mark.filterwarnings("error:moefp8")


@pytest.fixture
def launches(monkeypatch):
    return as_on_a_gpu(monkeypatch)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_has_the_eager_logits_as_its_cache_grows_and_in_a_later_call(
    family, launches
):
    fast, plain = pair(family)
    for lengths, steps in (([9, 3], 14), ([2, 5], 4)):
        inputs = prompts(lengths)
        assert_same_logits(forced(fast, inputs, steps), forced(plain, inputs, steps))
    assert {key.capacity for key in launches} == {16, 32}


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "gpt_oss", "qwen3_next", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"]
)
def test_a_returned_cache_continues_the_conversation(family, launches):
    outputs = []
    for model in pair(family):
        inputs = prompts([10, 7])
        first = forced(model, inputs, 9)
        tokens = torch.cat((first.sequences, inputs["input_ids"][:, -3:]), 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 12), value=1)
        inputs = {"input_ids": tokens, "attention_mask": mask}
        outputs.append(forced(model, inputs, 4, **cache_of(first)))
    assert_same_logits(*outputs)
    assert launches


def test_padding_between_tokens_is_skipped(launches):
    inputs = prompts([9, 6])
    inputs["attention_mask"][0, 3:6] = 0
    for family in ("qwen3_moe", "deepseek_v32"):
        assert_same_logits(*(forced(model, inputs, 4) for model in pair(family)))
    with pytest.warns(RuntimeWarning, match="padding after its first token"):
        assert_same_logits(*(forced(model, inputs, 4) for model in pair("gpt_oss")))


@pytest.mark.slow
def test_each_kind_of_layer_is_compiled_once_for_one_row_for_a_few_and_for_many(
    launches, monkeypatch
):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(replica.forward, backend=backend, fullgraph=True, dynamic=False)
    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: compiled)
    fast, plain = pair(num_hidden_layers=3)
    # So are the cursors, which share out the keys. RoPE and the last norm are for one row, or more.
    few = ([4, 14], 8), ([33] * jobs.TOKENS, 8)
    for lengths, expected in (([13], 4), ([40], 4), *few, ([4, 14, 9] * 3, 10), ([33] * 11, 10)):
        inputs = prompts(lengths)
        assert_same_logits(forced(fast, inputs, 5), forced(plain, inputs, 5))
        assert len(graphs) == expected
    assert sum("moefp8.route" in graph for graph in graphs) == 3
    assert sum("_firsts" in graph and "moefp8" not in graph for graph in graphs) == 3
    held = weakref.ref(fast.model.layers[0].mlp.experts.down_proj)
    del fast
    gc.collect()
    assert held() is None  # the compiler keeps no weights


def test_layers_with_a_kernel_in_common_each_load_it_afresh(launches, monkeypatch):
    """Inductor tunes a loaded kernel again for each graph, while a fresh one reads its tuning."""
    loaded = []

    def forward(layer, args, kwargs):
        loaded.append(PyCodeCache.load("kernel = object()").kernel)
        return replica.forward(layer, args, kwargs)

    monkeypatch.setattr(replica, "compiled_forward", lambda one_token: forward)
    forced(pair("deepseek_v3")[0], prompts([5]), 3)
    assert len(set(loaded)) == len(loaded) > 2


def test_sampling_stopping_and_streaming_are_transformers_own(launches):
    class Streamer:
        def __init__(self):
            self.seen = []

        def put(self, tokens):
            self.seen.append(tokens.tolist())

        def end(self):
            self.seen.append("end")

    def after_seven(tokens, scores):
        return torch.tensor([tokens.shape[1] >= 5 + 7] * len(tokens))

    results = []
    for model in pair():
        torch.manual_seed(1)
        settings = GenerationConfig(
            do_sample=True, top_p=0.9, repetition_penalty=1.3, num_return_sequences=2
        )
        streamer, options = Streamer(), {"max_new_tokens": 30, "eos_token_id": list(range(10))}
        tokens = model.generate(
            prompts([5])["input_ids"], settings, None, [after_seven], streamer=streamer, **options
        )
        results.append((tokens.tolist(), streamer.seen))
    assert results[0] == results[1]
    assert len(launches) == len(results[0][0][0]) - 5 > 1


def test_stop_strings_end_an_answer_from_the_steps(launches):
    letters = Tokenizer(BPE({chr(32 + i): i for i in range(96)}, []))
    letters.decoder = Fuse()
    tokenizer, (fast, plain) = PreTrainedTokenizerFast(tokenizer_object=letters), pair()
    whole = forced(plain, prompts([5]), 9).sequences[0]
    options = {"stop_strings": tokenizer.decode(whole[7:9]), "tokenizer": tokenizer}
    assert torch.equal(forced(fast, prompts([5]), 9, **options).sequences[0], whole[:9])
    assert launches


def test_a_pipeline_uses_the_steps(launches, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(tmp_path))
    texts = [
        pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(
            "w5 w6 w7", max_new_tokens=4, do_sample=False
        )
        for model in pair()
    ]
    assert texts[0] == texts[1] and launches


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "it is beam search"),
        ({"prompt_lookup_num_tokens": 2}, "it is assisted generation"),
        ({"use_cache": False}, "use_cache is off"),
        ({"cache_implementation": "static"}, "cache_implementation is 'static'"),
        ({"output_hidden_states": True}, "output_hidden_states is set"),
    ],
)
def test_a_call_that_no_graph_holds_runs_as_before_with_one_warning(options, reason, launches):
    fast, plain = pair()
    options = prompts([5]) | options | {"max_new_tokens": 3, "return_dict_in_generate": True}
    with pytest.warns(RuntimeWarning, match=reason):
        got = fast.generate(**options)
    assert torch.equal(got.sequences, plain.generate(**options).sequences)
    fast.generate(**options)
    assert not launches
    forced(fast, prompts([5]), 2)
    assert launches


def test_a_hook_sees_every_step_for_as_long_as_it_is_there(launches):
    fast, calls = pair()[0], []
    hook = fast.model.layers[1].mlp.register_forward_hook(lambda *args: calls.append(1))
    with pytest.warns(RuntimeWarning, match=r"model\.layers\.1\.mlp has forward hooks"):
        forced(fast, prompts([5]), 3)
    assert len(calls) == 3 and not launches
    hook.remove()
    forced(fast, prompts([5]), 3)
    assert launches


def test_an_unusual_cache_runs_as_before(launches):
    fast, plain = pair("gpt_oss")
    expected = forced(plain, prompts([15]), 3)
    (name,) = cache_of(expected)
    own = DynamicCache(config=plain.config)
    own.layers[1] = type("Unusual", (type(own.layers[1]),), {})()
    with pytest.warns(RuntimeWarning, match="its cache has a Unusual"):
        assert_same_logits(forced(fast, prompts([15]), 3, **{name: own}), expected)
    with pytest.warns(RuntimeWarning, match="mask does not match its cache"):
        assert_same_logits(forced(fast, prompts([15]), 3, **{name: DynamicCache()}), expected)
    assert not launches


def test_layers_that_compute_with_their_index_are_not_taken_for_alike(launches, monkeypatch):
    fast, plain = pair()
    kind = type(plain.model.layers[0].self_attn)
    forward = kind.forward

    def by_depth(self, *args, **kwargs):
        out, weights = forward(self, *args, **kwargs)
        return out * (1 if self.layer_idx == 0 else 3), weights

    monkeypatch.setattr(kind, "forward", by_depth)
    with pytest.warns(RuntimeWarning, match="uncompiled layers.*compute with their index"):
        assert_same_logits(forced(fast, prompts([5]), 4), forced(plain, prompts([5]), 4))
    assert launches


def test_the_steps_follow_changes_to_the_model(launches):
    models, inputs = pair(), prompts([5])
    changes = [
        lambda attention: None,
        lambda attention: attention.k_proj.weight.data.mul_(-2),
        lambda attention: setattr(attention.v_proj.weight, "data", attention.v_proj.weight * 3),
        lambda attention: setattr(attention, "scaling", 1.0),
        lambda attention: setattr(attention, "q_norm", torch.nn.Identity().eval()),
    ]
    for change in changes:
        for model in models:
            change(model.model.layers[0].self_attn)
        assert_same_logits(*(forced(model, inputs, 4) for model in models))


def test_a_step_is_reused_and_few_are_kept(launches, monkeypatch):
    monkeypatch.setattr(decoder, "IDLE_STEPS", 2)
    fast = pair()[0]
    idle = decoder.of(fast).idle
    with torch.inference_mode():
        forced(fast, prompts([3]), 2)
    first = list(idle.values())
    forced(fast, prompts([7]), 2)
    assert list(idle.values()) == first
    for batch in (2, 3):
        forced(fast, prompts([3] * batch), 2)
    assert [key.batch for key in idle] == [2, 3]
    room = next(iter(idle.values())).cache.nbytes
    monkeypatch.setattr(decoder, "_memory", lambda device: room / decoder.IDLE_SHARE)
    forced(fast, prompts([3] * 2), 2)
    assert [key.batch for key in idle] == [2]


def test_the_caches_go_with_the_model_without_a_collection(launches):
    fast = pair()[0]
    forced(fast, prompts([3]), 3)
    (step,) = decoder.of(fast).idle.values()
    held = [weakref.ref(t) for t in (step.cache.layers[0].keys, fast.lm_head.weight)]
    gc.disable()
    try:
        del fast, step
        assert [ref() is None for ref in held] == [True, True]
    finally:
        gc.enable()


def test_the_caches_go_when_the_model_leaves_the_gpu(launches, monkeypatch):
    fast = pair()[0]
    forced(fast, prompts([3]), 3)
    assert decoder.of(fast.to(fast.device)).idle
    monkeypatch.setattr(decoder, "on_gpu", lambda model: False)
    assert not decoder.of(fast.cpu()).idle


@pytest.mark.parametrize("kind", ["one token", "embeddings", "chunks", "guidance"])
def test_other_ways_to_give_a_prompt(kind, launches):
    (fast, plain), inputs = pair(), prompts([1 if kind == "one token" else 5])
    if kind == "embeddings":
        inputs["inputs_embeds"] = plain.get_input_embeddings()(inputs.pop("input_ids"))
    inputs |= {"chunks": {"prefill_chunk_size": 2}, "guidance": {"guidance_scale": 2.0}}.get(
        kind, {}
    )
    options = {"max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True}
    got, expected = (model.generate(**inputs, **options) for model in (fast, plain))
    torch.testing.assert_close(got.scores, expected.scores, rtol=0, atol=0.01)
    assert launches


def test_an_interrupted_call_leaves_a_whole_cache_and_a_working_model(launches):
    def interrupt(tokens, scores):
        if tokens.shape[1] == 9:
            raise KeyboardInterrupt
        return torch.tensor([False])

    models, caches = pair(), [DynamicCache(), DynamicCache()]
    (name,) = cache_of(forced(models[1], prompts([5]), 1))
    for model, own in zip(models, caches, strict=True):
        with pytest.raises(KeyboardInterrupt):
            forced(model, prompts([5]), 9, stopping_criteria=[interrupt], **{name: own})
    torch.testing.assert_close(*(own.layers[0].keys for own in caches))
    assert_same_logits(*(forced(model, prompts([6]), 3) for model in models))


def test_the_model_still_pickles_and_saves(launches, tmp_path):
    fast, plain = pair()
    expected = forced(fast, prompts([4]), 3)
    assert moefp8.optimize(fast) is fast and type(fast) is type(plain)
    launches.clear()
    assert_same_logits(forced(pickle.loads(pickle.dumps(fast)), prompts([4]), 3), expected)
    assert launches
    fast.save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).architectures == ["Qwen3MoeForCausalLM"]
    loaded = moefp8.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_logits(forced(loaded, prompts([4]), 3), expected)


def test_a_model_whose_experts_are_swapped_afterwards_pickles_too(tmp_path):
    model = moefp8.optimize(tiny_model("qwen3_moe", num_hidden_layers=1))
    restored = pickle.loads(pickle.dumps(moefp8.replace_experts(model)))
    assert type(restored) is type(model)
    restored.save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).quantization_config["quant_method"] == "fp8"


def test_on_a_cpu_nothing_changes(monkeypatch):
    launches = count_launches(monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert errors(*(forced(model, prompts([4, 6]), 3) for model in pair())).max() == 0
    assert not launches


@pytest.mark.parametrize("thing", ["a/name", torch.nn.Linear(1, 1)])
def test_only_a_model_that_generates_is_taken(thing):
    with pytest.raises(TypeError, match="a transformers model that can generate"):
        moefp8.optimize(thing)


@pytest.mark.slow
def test_a_peft_model_follows_its_adapter_on_and_off(launches):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    plain = peft.get_peft_model(small_model("qwen3_moe"), settings).eval()
    fast, inputs = moefp8.optimize(copy.deepcopy(plain)), prompts([5, 3])
    adapted = forced(fast, inputs, 4)
    assert_same_logits(adapted, forced(plain, inputs, 4))
    with fast.disable_adapter(), plain.disable_adapter():
        bare = forced(fast, inputs, 4)
        assert_same_logits(bare, forced(plain, inputs, 4))
    assert launches and errors(bare, adapted).min() > 0.01


def test_other_libraries_save_every_weight(launches, tmp_path):
    fast, plain = pair(attention_bias=True)
    forced(fast, prompts([4]), 2)
    torch.save(fast.state_dict(), tmp_path / "torch.pt")
    save_model(fast, tmp_path / "whole.safetensors")
    saved = [
        torch.load(tmp_path / "torch.pt"),
        load_file(tmp_path / "whole.safetensors"),
        clean_state_dict_for_safetensors(fast.state_dict()),  # as in Accelerator.save_model
    ]
    for state in saved:
        torch.testing.assert_close(dict(state), dict(plain.state_dict()), rtol=0, atol=0)


def test_a_cache_comes_back_whole_under_any_name_that_generate_takes(launches):
    fast, plain = pair()
    if "cache" not in forced(plain, prompts([4]), 1):
        pytest.skip("this transformers has only one name for it")
    caches = DynamicCache(), DynamicCache()
    for model, own in zip((fast, plain), caches, strict=True):
        model.generate(**prompts([4]), max_new_tokens=3, cache_params=own)
    torch.testing.assert_close(*(own.layers[0].keys for own in caches))
    assert launches


def test_a_trial_step_that_fails_leaves_dynamic_rope_as_it_was(launches, monkeypatch):
    def work_and_refuse(step, work=Step._work):
        work(step)
        raise RuntimeError("called a synchronizing CUDA operation")  # as a capture would

    monkeypatch.setattr(Step, "_work", work_and_refuse)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    models = pair(max_position_embeddings=4, rope_parameters=rope)
    with pytest.warns(RuntimeWarning, match="synchronizing"):
        for length in (12, 6):
            assert errors(*(forced(model, prompts([length]), 3) for model in models)).max() == 0


def test_a_compiled_model_and_a_hybrid_cache_get_the_steps(launches, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    fast, plain = pair()
    fast.compile()
    got = forced(fast, prompts([4]), 3, cache_implementation="hybrid")
    assert_same_logits(got, forced(plain, prompts([4]), 3))
    assert launches


@pytest.mark.parametrize("on_gpu", [False, True])
def test_expert_parallel_ranks_still_wait_for_each_other(on_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(decoder, "on_gpu", lambda model: on_gpu)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = moefp8.from_pretrained(saved_model(tmp_path, "mixtral"), expert_parallel=True)
        monkeypatch.setattr(type(model), "_sample", lambda *args, synced_gpus, **rest: synced_gpus)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert moefp8.optimize(model).generate(**prompts([4]), max_new_tokens=1) is True
    finally:
        dist.destroy_process_group()
    assert sum("over several processes" in str(w.message) for w in caught) == on_gpu


def test_what_generate_notes_on_the_model_stays_there(launches, monkeypatch):
    fast, plain = pair()
    prepare = type(plain).prepare_inputs_for_generation

    def note(model, input_ids, **kwargs):  # as Qwen3-Omni does after an image
        model.rope_deltas = input_ids.shape[1]
        return prepare(model, input_ids, **kwargs)

    monkeypatch.setattr(type(plain), "prepare_inputs_for_generation", note)
    forced(fast, prompts([4]), 3)
    assert launches and fast.rope_deltas == 6 and "forward" not in vars(fast)
