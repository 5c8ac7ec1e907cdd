"""The card's address space, in which tensors lie far apart.

In the host's, a stray access may land in a neighbour, so noticing it would depend on the heap.
"""

import itertools

from torch.multiprocessing.reductions import StorageWeakRef

SPACING = 2**40
PAGE = 4096  # a tensor keeps its place in a page, and so its alignment
_unused = itertools.count(SPACING, SPACING)
_storages = {}  # all whose address has been asked for: (start on the card, on the host, size)


def on_the_card(storage, address):
    """For a host address in `storage`. A freed storage's range is never used again."""
    key, host = StorageWeakRef(storage), storage.data_ptr()
    if key not in _storages or _storages[key][1] != host:
        _storages[key] = next(_unused) + host % PAGE, host, storage.nbytes()
    return address and _storages[key][0] + address - host


def table():
    """A row for each living storage, as `Tensor` in memory.h."""
    for key in [key for key in _storages if key.expired()]:
        del _storages[key]
    return list(_storages.values())
