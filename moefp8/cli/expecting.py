"""The formats that a model's experts will have, for the commands that load no weights."""

from collections.abc import Sequence

from moefp8.checkpoint.dialects import integers
from moefp8.checkpoint.formats import Declared
from moefp8.core.formats import BLOCK_FP8, Format, format_named
from moefp8.hf.experts import ExpertsForm
from moefp8.hf.layout import ModelLayout
from moefp8.hf.source import Source


def forms_of(source: Source, layout: ModelLayout, exclude: Sequence[str]) -> dict[str, ExpertsForm]:
    """Of the experts modules that will be quantised."""
    excluded = layout.excluded(exclude, source.excluded())
    return {name: form for name, form in layout.forms.items() if name not in excluded}


def formats_of(expected: Declared, wish: str | None, name: str, form: ExpertsForm) -> list[Format]:
    """Those that this module may have: `wish`, which is `--format`, and then the smallest."""
    fitted = {integers.common([own], form.hidden, form.inter) or own for own in expected.experts}
    formats = [format_named(wish)] if wish else []
    formats += sorted(fitted.difference(formats), key=lambda own: (own.bits, own.name))
    for own in formats:
        form.check(name, own)
    return formats or [BLOCK_FP8]
