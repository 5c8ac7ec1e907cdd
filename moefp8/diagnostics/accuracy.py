"""What quantising costs a model: its predictions beside those of the float model."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WINDOW = 512  # tokens
MAX_WINDOWS = 16  # the float model's logits are kept for each
SAMPLE_WINDOWS = 4


@dataclasses.dataclass(frozen=True)
class Accuracy:
    tokens: int
    kl: float  # KL(float || quantised), in nats a token
    same_top_token: float
    float_perplexity: float
    fp8_perplexity: float

    @property
    def perplexity_change(self) -> float:
        return self.fp8_perplexity / self.float_perplexity - 1

    def __str__(self) -> str:
        return (
            f"Tokens:         {self.tokens:,}\n"
            f"KL divergence:  {self.kl:.4f}\n"
            f"Same top token: {self.same_top_token:.1%}\n"
            f"Perplexity:     {self.float_perplexity:.3f} -> {self.fp8_perplexity:.3f} "
            f"({self.perplexity_change:+.2%})"
        )


def windows(tokenizer: Any, text: str | None = None) -> list[Tensor]:
    """The start of `text` in windows of tokens. By default, of the package's own sample."""
    count = SAMPLE_WINDOWS if text is None else MAX_WINDOWS
    if text is None:
        text = resources.files(__package__).joinpath("sample.txt").read_text("utf-8")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: WINDOW * count])
    if len(tokens) < 2:
        raise ValueError(f"the text must have at least 2 tokens, got {len(tokens)}")
    return [window for window in tokens.split(WINDOW) if len(window) > 1]


@torch.no_grad()
def predict(
    model: Any, texts: Sequence[Tensor], progress: Callable[..., Any] = iter
) -> list[Tensor]:
    """The logits [tokens, vocabulary] of each window, on the CPU. `progress` wraps `texts`."""
    for part in model.modules():  # the model itself, or the part of it that reads and writes text
        reads = "input_ids" in inspect.signature(part.forward).parameters
        if reads and getattr(part, "get_output_embeddings", lambda: None)() is not None:
            size = part.get_input_embeddings().weight.shape[0]
            if (largest := max(int(text.max()) for text in texts)) >= size:
                raise ValueError(f"the tokenizer gives id {largest}, and the model has {size} ids")
            inputs = (text[None].to(part.device) for text in progress(texts))
            return [part(input_ids=ids, use_cache=False).logits[0].cpu() for ids in inputs]
    raise ValueError(f"{type(model).__name__} does not predict text")


def compare(texts: Sequence[Tensor], exact: Sequence[Tensor], fp8: Sequence[Tensor]) -> Accuracy:
    kl = same = float_loss = fp8_loss = 0.0
    for text, *logits in zip(texts, exact, fp8, strict=True):
        p, q = (t.float().log_softmax(-1) for t in logits)
        kl += float(F.kl_div(q, p, log_target=True, reduction="sum"))
        same += int((p.argmax(-1) == q.argmax(-1)).sum())
        float_loss += float(F.nll_loss(p[:-1], text[1:], reduction="sum"))
        fp8_loss += float(F.nll_loss(q[:-1], text[1:], reduction="sum"))
    tokens = sum(map(len, texts))
    perplexities = (math.exp(loss / (tokens - len(texts))) for loss in (float_loss, fp8_loss))
    return Accuracy(tokens, kl / tokens, same / tokens, *perplexities)
