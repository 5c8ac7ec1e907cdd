"""What the server is given of an answer, and when."""

import types

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from moefp8.cli.conversation import relay
from moefp8.cli.conversation.limits import Ends

PROMPT = torch.tensor([[1, 2]])
WORDS = ["▁Hi", "▁there", "s.\n", "▁end", "END"]
MERGES = [(word[:n], word[n]) for word in WORDS for n in range(1, len(word))]


@pytest.fixture(scope="module")
def tokenizer():
    """Like SentencePiece's: it starts a text with a space, and spells rare characters in bytes."""
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), *"".join(WORDS), *map("".join, MERGES)]
    vocabulary = {name: index for index, name in enumerate(dict.fromkeys(names))}
    pieces = Tokenizer(models.BPE(vocabulary, MERGES, byte_fallback=True))
    pieces.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    pieces.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    pieces.add_special_tokens(["<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=pieces)


class Reciter:
    def __init__(self, tokens, step=lambda: None):
        self.left, self.step = list(tokens), step

    def generate(self, input_ids, streamer=None):
        if streamer is None:
            return torch.cat([input_ids, torch.tensor([self.left])], 1)
        streamer.put(input_ids)
        while self.left:
            self.step()
            streamer.put(torch.tensor([self.left.pop(0)]))
        streamer.end()


class Listener(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append(None)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("said", "stops", "shown", "unsaid"),
    [
        ("Hi there end", [" there"], " Hi", 1),
        ("Hi there end", ["her"], " Hi t", 1),
        ("Hi there end Hi", ["re en", "d"], " Hi the", 1),
        ("Hi theres.\n end", ["\n"], " Hi theres.", 1),
        ("Hi there end", ["there Hi", "end."], " Hi there end", 0),
        ("Hi 語語語 end", ["語語"], " Hi ", 4),
        ("Hi 語語é end", ["é"], " Hi 語語", 1),
        ("Hi<|end|> there", ["end"], " Hi there", 0),
        ("Hi<|end|> there", ["<|end|>"], " Hi", 1),
        ("Hi thereEND", [], " Hi there", None),
        ("Hi thereEND", ["there Hi"], " Hi there", 0),
    ],
)
def test_what_ends_an_answer_is_no_part_of_it(
    said, stops, shown, unsaid, streamed, tokenizer, monkeypatch
):
    monkeypatch.setattr(relay, "PAUSE", 0)
    model, heard = Reciter(tokenizer.encode(said)), Listener() if streamed else None
    ends = Ends((tokenizer.convert_tokens_to_ids("END"),), tuple(stops))
    answer = relay.Relay(tokenizer, ends, heard).generate(model, PROMPT)[0, 2:].tolist()
    assert tokenizer.decode(answer, skip_special_tokens=True) == shown
    assert unsaid in (None, len(model.left))
    if streamed:
        prompt, *batches, end = heard
        assert (prompt, [t for batch in batches for t in batch], end) == ([[1, 2]], answer, None)


def test_a_special_end_is_left_for_the_servers_parser(tokenizer):
    said = tokenizer.encode("Hi<|end|>")
    answer = relay.Relay(tokenizer, Ends((said[-1],))).generate(Reciter(said), PROMPT)
    assert answer[0, 2:].tolist() == said


@pytest.mark.parametrize(("step", "sizes"), [(0.3, [1, 4, 4, 1]), (1.1, [1] * 10 + [0])])
def test_fast_steps_are_delivered_together_and_slow_ones_at_once(
    step, sizes, tokenizer, monkeypatch
):
    steps, heard = [], Listener()
    clock = types.SimpleNamespace(monotonic=lambda: len(steps) * step * relay.PAUSE)
    monkeypatch.setattr(relay, "time", clock)
    model = Reciter(range(10), lambda: steps.append(1))
    relay.Relay(tokenizer, Ends(), heard).generate(model, PROMPT)
    assert [len(batch) for batch in heard[1:-1]] == sizes
