"""A source's config and tensors, matched with one another."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from moefp8.checkpoint.stored import Weights, check_smoothing, kinds_by_name
from moefp8.core.formats import BLOCK_FP8, Format
from moefp8.hf.layout import Incomplete, ModelLayout, Reading
from moefp8.hf.layout.reading import check_kinds
from moefp8.hf.source.adapter import Adapter
from moefp8.hf.source.architecture import model_class, skeleton
from moefp8.hf.source.files import Source


class Opened(NamedTuple):
    config: PreTrainedConfig
    weights: Weights
    reading: Reading
    adapter: Adapter | None


def open_floats(
    source: Source, floats: Format = BLOCK_FP8, exclude: Sequence[str] = ()
) -> Opened | None:
    """None if the checkpoint is quantised, which is told before the download where it can be."""
    source.declared()
    config = source.config()[0]
    if source.lists_scales():
        return None
    opened = open_model(source, config, floats=floats, exclude=exclude)
    return None if opened.weights.quantized else opened


def open_model(
    source: Source,
    config: PreTrainedConfig,
    key_mapping: dict[str, str] | None = None,
    floats: Format = BLOCK_FP8,
    exclude: Sequence[str] = (),
) -> Opened:
    """Refuse what the config or the index rules out, then fetch the weights and check them all.

    `floats` is what float experts are to become, but for those that `exclude` or the config names.
    """
    declared = source.declared()
    whole = ModelLayout(skeleton(config), key_mapping)
    excluded = whole.excluded(exclude, source.excluded())
    for name, form in () if declared.experts else whole.forms.items():
        if name not in excluded:
            form.check(name, floats)
    if declared.modules and source.headers() is None:  # or else the tensors decide
        check_kinds(whole, {module: own.title for module, own in declared.modules.items()})
    opened = _read(source, config, whole, key_mapping)
    layout = opened.reading.layout
    if layout.forms.keys() != whole.forms.keys():
        excluded = layout.excluded(exclude, source.excluded())
    opened.reading.exclude(excluded, opened.weights.format_of)
    return opened


def _check_index(layout: ModelLayout, names: Collection[str]) -> None:
    check_smoothing(names)
    layout.locate_all(names)
    check_kinds(layout, kinds_by_name(names))


def _read(
    source: Source, config: PreTrainedConfig, whole: ModelLayout, key_mapping: dict[str, str] | None
) -> Opened:
    """As the model `whole`, or as another of the config's that fits the tensors better."""
    declared, checkpoint = (
        source.declared(),
        source.checkpoint(functools.partial(_check_index, whole)),
    )

    def read(config: PreTrainedConfig, layout: ModelLayout) -> Opened:
        layout.locate_all(checkpoint.tensors)
        weights = Weights(checkpoint, declared, layout.knows)
        return Opened(config, weights, Reading.of(layout, weights), source.adapter)

    def leaves_out(layout: ModelLayout) -> bool:
        return any(whole.knows(name) and not layout.knows(name) for name in checkpoint.tensors)

    # Training tools leave the name of a bare model or a classifier over a language model's files.
    unnamed = copy.deepcopy(config)
    unnamed.architectures = None
    with contextlib.suppress(ValueError):
        if model_class(unnamed) is not type(whole.skeleton):
            opened = read(config, ModelLayout(skeleton(unnamed), key_mapping))
            if not leaves_out(opened.reading.layout):
                return opened
    try:
        return read(config, whole)
    except Incomplete as missing:
        # People strip the towers from a multimodal checkpoint, and keep its config.
        text = config.get_text_config()
        if text is config or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise
        try:
            opened = read(text, ModelLayout(skeleton(text), key_mapping))
        except ValueError:
            raise missing from None
        part = opened.reading.layout
        if leaves_out(part):
            raise
        kind = type(part.skeleton).__name__
        warnings.warn(f"{missing}, so it is read as the text-only {kind}", stacklevel=4)
        return opened
