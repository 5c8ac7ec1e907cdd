"""What one call of a module did: the modules that it called, and which operation read which tensor.

Views are no operations here. A tensor and its reshaped self are one value, and whatever reads a
part of a tensor counts as reading all of it.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moefp8.hf.generation import replica


@dataclasses.dataclass(eq=False)
class Operation:
    time: int
    name: str  # as "add.Tensor", or "add_.Tensor" in place
    arguments: list[Any]  # with a value for each tensor


@dataclasses.dataclass(eq=False)
class Memory:
    """A storage, from one write to the next."""

    born: int = -1  # before the call
    overwritten: int | None = None
    readers: list[Operation] = dataclasses.field(default_factory=list)
    values: dict[Any, "Value"] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Value:
    tensor: Tensor
    memory: Memory
    maker: Operation | None = None

    @property
    def rows(self) -> Tensor:
        return self.tensor.reshape(-1, self.tensor.shape[-1])

    def operands(self, *names: str) -> list[Any]:
        """The arguments of the operation that made it, if that has one of these names."""
        return self.maker.arguments if self.maker and self.maker.name in names else []


@dataclasses.dataclass(eq=False)
class Call:
    name: str
    module: Any
    arguments: list[Any]  # flattened, with a value for each tensor
    start: int
    stop: int = 0
    results: list[Any] = dataclasses.field(default_factory=list)
    returned: Any = None  # as the module gave it
    children: list["Call"] = dataclasses.field(default_factory=list)
    overwritten: list[Memory] = dataclasses.field(default_factory=list)
    only: bool = True  # of its module

    @property
    def x(self) -> Any:
        return self.arguments[0] if self.arguments else None

    @property
    def y(self) -> Any:
        return self.results[0] if self.results else None

    def descendants(self) -> Iterator["Call"]:
        """Each before those that it made."""
        for child in self.children:
            yield child
            yield from child.descendants()

    def covers(self, time: int) -> bool:
        return self.start <= time < self.stop

    def is_replaceable(self) -> bool:
        """Whether all that counts of it is one tensor in, and its first result."""
        others = [result for result in self.results[1:] if result is not None]
        return (
            self.only
            and isinstance(self.x, Value)
            and isinstance(self.y, Value)
            and type(self.returned) in (Tensor, tuple)
            and all(isinstance(v, Value) and self.keeps(v) for v in others)
            and all(self.covers(memory.born) for memory in self.overwritten)
        )

    def keeps(self, value: Value) -> bool:
        """Whether nothing else reads the value."""
        return all(self.covers(reader.time) for reader in value.memory.readers)


def watch(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Call]:
    """The module's result, and the record. Its caller counts as a reader of the results."""
    recorder, tree = _Recorder(), replica.copy_tree(module)
    for name, part in tree.named_modules():
        part.forward = functools.partial(
            recorder.call, name, module.get_submodule(name), part.forward
        )
    try:
        with recorder:
            result = tree.forward(*args, **kwargs)
    finally:
        for part in tree.modules():
            del part.forward  # a circle, which would keep the weights
    recorder.note("return", result)
    return result, recorder.first[""]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.time = 0
        self.memories: dict[int, Memory] = {}  # their values keep the addresses from being reused
        self.running: list[Call] = []
        self.first: dict[str, Call] = {}

    def call(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(name, module, self._values((args, kwargs)), self.time)
        if (first := self.first.setdefault(name, call)) is not call:
            first.only = call.only = False
        if self.running:
            self.running[-1].children.append(call)
        self.running.append(call)
        call.returned = forward(*args, **kwargs)
        self.running.pop()
        call.results, call.stop = self._values(call.returned), self.time
        return call.returned

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, formal = kwargs or {}, func._schema.arguments
        given = dict(zip((a.name for a in formal), args, strict=False)) | kwargs
        written = _tensors([given.get(a.name) for a in formal if a.is_write])
        for value in (v for t in written for v in self._value(t).memory.values.values()):
            value.tensor = value.tensor.clone()
        result = func(*args, **kwargs)
        read = {_address(t) for t in _tensors(given)}
        made = [t for t in _tensors(result) if _address(t) not in read] + written
        if made or not _tensors(result):
            self._note_writes(self.note(func.__name__, given), made)
        return result

    def note(self, name: str, given: Any) -> Operation:
        operation = Operation(self.time, name, self._values(given))
        self.time += 1
        for argument in operation.arguments:
            if isinstance(argument, Value):
                argument.memory.readers.append(operation)
        return operation

    def _note_writes(self, operation: Operation, tensors: list[Tensor]) -> None:
        for address in {_address(t) for t in tensors}:
            if (before := self.memories.get(address)) is not None:
                before.overwritten = operation.time
                for call in self.running:
                    call.overwritten.append(before)
            self.memories[address] = Memory(operation.time)
        for tensor in tensors:
            self._value(tensor).maker = operation

    def _values(self, tree: Any) -> list[Any]:
        return [self._value(v) if isinstance(v, Tensor) else v for v in tree_leaves(tree)]

    def _value(self, tensor: Tensor) -> Value:
        memory = self.memories.setdefault(_address(tensor), Memory())
        dense = tensor.numel(), tensor.shape[-1:]
        layout = dense if tensor.is_contiguous() else (tensor.shape, tensor.stride())
        key = tensor.data_ptr(), tensor.dtype, layout
        return memory.values.setdefault(key, Value(tensor, memory))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.numel()]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
