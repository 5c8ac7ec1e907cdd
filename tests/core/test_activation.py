import dataclasses
import math

import formulas
import pytest
import torch
from helpers import ACTIVATIONS

from moefp8 import Activation


@pytest.mark.parametrize("form", [Activation(), *ACTIVATIONS.values()], ids=repr)
def test_a_call_gives_the_formula_and_the_repr_gives_the_record(form):
    gate, up = torch.randn(2, 50, 7, dtype=torch.float64) * 4
    torch.testing.assert_close(form(gate, up), formulas.activation(form, gate, up))
    assert eval(repr(form)) == form


def test_it_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Activation().limit = 1.0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"function": "swish"}, ValueError, "function must be 'silu' or"),
        ({"limit": 0}, ValueError, "limit must be finite and above 0"),
        ({"up_cap": math.nan}, ValueError, "up_cap must be finite and above 0"),
        ({"limit": "7"}, TypeError, "limit must be a number"),
        ({"alpha": math.inf}, ValueError, "alpha must be finite"),
        ({"gated": 0}, TypeError, "gated must be True or False"),
        ({"function": "gelu", "alpha": 2}, ValueError, "alpha would have no effect"),
        ({"gated": False, "up_offset": 1}, ValueError, "up_offset would have no effect"),
        ({"limit_after": True}, ValueError, "it needs a limit"),
    ],
)
def test_a_bad_setting_is_named(options, error, message):
    with pytest.raises(error, match=message):
        Activation(**options)
