"""transformers stacks experts in order, so after a gap each would take another's place."""

import collections
import re
from collections.abc import Iterable

_NUMBERED = re.compile(r"(.+\.)(\d+)(\..+)")  # by the last number


def check_numbering(names: Iterable[str], target: str, count: int | None = None) -> None:
    """Raise unless each series among the stored names that make `target` has `count` experts.

    Without a count, the series are only held against one another.
    """
    series: dict[tuple[str, str], set[int]] = collections.defaultdict(set)
    for name in names:
        if found := _NUMBERED.fullmatch(name):
            series[found[1], found[3]].add(int(found[2]))
            if count is not None and int(found[2]) >= count:
                raise ValueError(f"{name} is beyond the config's {count} experts")
    count = count or max((max(numbers) + 1 for numbers in series.values()), default=0)
    for (start, end), numbers in series.items():
        for number in sorted(set(range(count)) - numbers):
            raise ValueError(
                f"the checkpoint lacks expert {number} of {target}: {start}{number}{end} is missing"
            )
