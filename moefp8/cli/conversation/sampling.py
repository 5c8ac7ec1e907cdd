"""Settings of sampling, kept where the probabilities stay finite.

On a GPU, one that is not finite trips an assertion, after which the process cannot use the card.
"""

from typing import Any

# A colder temperature samples nothing but the likeliest token, until the logits overflow.
COLDEST = 1e-5


def is_greedy(temperature: float | None) -> bool:
    return temperature is not None and temperature < COLDEST


def settle(asked: dict[str, Any]) -> None:
    """Refuse a request's settings, or rewrite them in place as `generate` takes them."""
    if (temperature := asked.get("temperature")) is not None:
        _within("temperature", temperature, 0, 100)
    if is_greedy(temperature):
        asked["do_sample"] = False
    if (penalty := asked.get("repetition_penalty")) is not None:
        _within("the repetition penalty, which is frequency_penalty + 1,", penalty, 0.01, 100)
    if isinstance(biases := asked.get("sequence_bias"), dict):
        # JSON spells 100.0 as 100, which transformers refuses.
        biases = {tokens: _within("logit_bias", bias, -100, 100) for tokens, bias in biases.items()}
        asked["sequence_bias"] = biases or None


def _within(name: str, value: object, low: float, high: float) -> float:
    if not isinstance(value, int | float) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low} to {high}, got {value!r}")
    return float(value)
