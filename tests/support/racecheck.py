"""Judge racecheck's log: `racecheck.py LOG` fails on any report but the explained kind.

A whole warp of a GEMM reads what the loaders brought, and one lane then arrives at the barrier for
the warp. racecheck credits that lane alone. So it reports a loader's write beside such a read,
and nothing else may be reported. Addresses are looked up in the kernel cache, with `nvdisasm`.
"""

import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from moefp8.kernels.runtime import cache

ACCESS = re.compile(r"(Read|Write) access at (\w+)[^+\n]*\+0x([0-9a-f]+)")
STAGED = re.compile("gemm|strip_product")  # the kernels that have loaders
EXPLAINED = {
    # Asynchronous copies into a stage, and a tile's four words: no epilogue stores that many.
    "Write": re.compile(r"LDGSTS\b|STS\.128\b|STAS\b"),
    "Read": re.compile(r"LDSM?\b"),
}


@functools.cache
def instructions(kernel):
    """By address."""
    libraries = (
        path.read_bytes() for path in cache.cache_dir().glob(f"*{cache._source_digest()}/*.so")
    )
    library = next(content for content in libraries if kernel.encode() + b"\0" in content)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(library[library.index(b"\x7fELF", 1) :])
        cubin.flush()
        code = subprocess.check_output(["nvdisasm", "-c", cubin.name], text=True)
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([^;]+);", code)
    return {int(address, 16): text for address, text in found}


def unexplained(log, instructions=instructions):
    """The reports that are not of the explained kind, or why the log proves nothing."""
    summary = re.search(r"RACECHECK SUMMARY: (\d+) hazards? displayed \((\d+) errors?, (\d+)", log)
    if not summary:
        return ["racecheck did not finish"]
    reports = re.split(r"(?=(?:Error|Warning): )", log[: summary.start()])[1:]
    if len(reports) < int(summary[2]) + int(summary[3]):
        return ["the log lacks some reports: run racecheck with --print-limit 0"]

    def is_explained(report):
        accesses = ACCESS.findall(report)
        kinds = [kind for kind, _, _ in accesses]
        return (
            len(kinds) >= 2
            and kinds[0] not in kinds[1:]  # a write races with reads, and never with a write
            and all(
                STAGED.search(kernel)
                and EXPLAINED[kind].match(instructions(kernel)[int(address, 16)])
                for kind, kernel, address in accesses
            )
        )

    return [report for report in reports if not is_explained(report)]


if __name__ == "__main__":
    found = unexplained(Path(sys.argv[1]).read_text())
    print(*found, f"{len(found)} unexplained reports", sep="\n")
    sys.exit(bool(found))
