"""Where each part of a streamed answer goes."""

import pytest
import torch
from tiny_tokenizer import TEMPLATE, channel_tokenizer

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
