"""Where each part of a streamed answer goes."""

import pytest
import torch
from tiny_tokenizer import TEMPLATE, channel_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from moefp8.cli.conversation.limits import Ends
from moefp8.cli.streaming import TimedStreamer

THOUGHT = "<|channel|> analysis <|message|> w1 w2"
NEXT = "<|end|> <|start|> assistant"
FINAL = "<|channel|> final <|message|> w5 w6 <|return|>"


def stream(tokenizer, text, at_once=1):
    streamer = TimedStreamer(tokenizer)
    streamer.put(torch.tensor([tokenizer.encode("w7 <|start|> assistant")]))
    for tokens in torch.tensor(tokenizer.encode(text)).split(at_once):
        streamer.put(tokens)
    streamer.end()
    assert len(streamer.times) == len(text.split())
    return streamer.answer()


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize(
    ("text", "answer", "aside"),
    [
        (f"{THOUGHT} {NEXT} {FINAL}", "w5 w6", "w1 w2\n"),
        (
            f"{THOUGHT} {NEXT} <|channel|> commentary <|message|> w4 {NEXT} {FINAL}",
            "w5 w6",
            "w1 w2\nw4\n",
        ),
        (FINAL, "w5 w6", ""),
        ("w5 w6", "w5 w6", ""),
        (THOUGHT, "", "w1 w2\n"),
        ("<|channel|> w1 w2", "", "w1 w2\n"),
    ],
)
def test_only_the_final_channel_is_the_answer_and_no_text_is_lost(
    text, answer, aside, at_once, capsys
):
    assert stream(channel_tokenizer(), text, at_once) == answer
    assert capsys.readouterr() == (f"{answer}\n", aside)


def test_the_same_tokens_mean_nothing_to_a_template_without_channels(capsys):
    tokenizer = channel_tokenizer()
    tokenizer.chat_template = TEMPLATE
    assert stream(tokenizer, "<|start|> w5 w6") == "w5 w6"
    assert capsys.readouterr() == ("w5 w6\n", "")


@pytest.fixture(scope="module", params=["byte_level", "byte_fallback"])
def letters(request):
    """A token for each byte, as in GPT-2's kind of vocabulary or in SentencePiece's."""
    if request.param == "byte_level":
        names = sorted(pre_tokenizers.ByteLevel.alphabet())
        inner = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
    else:
        names = ["▁", *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = {name: i for i, name in enumerate(names)}
        inner = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    inner.add_special_tokens(["<|end|>"])
    inner.add_tokens(["b. User: c"])
    return PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize(
    ("text", "stops", "shown", "ended"),
    [
        ("日本語 é🙂\n\n  b", (), "日本語 é🙂\n\n  b", False),
        ("a\nUser: b", ("\nUser:",), "a", True),
        ("a\nUse\nUser: b", ("\nUser:",), "a\nUse", True),
        ("a\nUse", ("\nUser:",), "a\nUse", False),
        ("xaaab", ("aab",), "xa", True),
        ("a b. User: c d", ("c", "User:"), "a b. ", True),
        ("日本語です", ("語で",), "日本", True),
        ("a<|end|>b", ("<|end|>",), "a", True),
        ("a<|end|>\nb", ("<|end|>\n",), "a", True),
        ("a<|end|> b", ("<|end|>\n",), "a b", False),
        ("stop", ("stop",), "", True),
    ],
)
def test_text_shows_as_it_comes_up_to_a_stop_string(text, stops, shown, ended, letters, capsys):
    streamer = TimedStreamer(letters, Ends(strings=stops))
    streamer.put(torch.tensor([letters.encode("".join(stops) or "a")]))
    for token in letters.encode(text):
        streamer.put(torch.tensor([token]))
    early = capsys.readouterr().out
    assert streamer.ended == ended and (early == shown or text == "a\nUse")
    streamer.end()
    assert early + capsys.readouterr().out == f"{shown}\n" and streamer.answer() == shown
