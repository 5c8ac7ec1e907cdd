"""A kernel's PTX, as the table of instructions that machine.cpp runs."""

import re
from typing import NamedTuple

import numpy as np

CONTROL = ["bra", "ret", "bar.sync", "nanosleep.u32"]
SPECIAL = ["%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%nctaid.x", "%nctaid.y"]
SHARED_START = 1024
OPERANDS, LANES = 14, 32
HINTS = r"\.(uni|relaxed|release|cta|gpu|nc|L[12]::\w+)\b"  # which change no value here
ADDRESS = r"\[([^\]+]+)(?:\+([^\]]+))?\]"


class Program(NamedTuple):
    code: np.ndarray
    constants: np.ndarray
    registers: int
    lines: list[str]


def _statements(text):
    """Those of the one kernel, and the labels' places. A label that comes again is a loop's."""
    body = re.sub(r"//.*", "", text[text.index("\n{", text.index(".entry")) :])
    lines, labels = [], {}
    for line in body.split(";")[:-1]:
        while found := re.match(r"[{}\s]*([$\w]+):(?!:)", line):
            labels[found[1]], line = len(lines), line[found.end() :]
        if not (line := " ".join(line.lstrip("{} \t\n").split())).startswith("."):
            lines.append(re.sub(r"(?<=bra )\w+$", lambda m: str(labels.get(m[0], m[0])), line))
    return lines, labels


def _spelt_out(name, rest):
    """The instruction's name in instructions.h, and its operands in one list."""
    name = re.sub(HINTS, "", name)
    if name.startswith("ld.param"):
        rest = re.sub(r"\[\w+_param_(\d+)\]", r"\1", rest)
    words = re.findall(r"[^\s,{}]+", re.sub(ADDRESS, lambda m: f"{m[1]},{m[2] or 0}", rest))
    if name == "mov.b32" and "{" in rest:
        name = "unpack.b32" if rest.startswith("{") else "pack.b32"
    if re.match(r"cp\.async\.c[ag]", name):
        words += words[4:] * (len(words) == 5)
        name = "cp.async.sized" if re.match(r"%r|\d", words[5]) else "cp.async.unless"
    return name, words


def parse(text, opcode_of):
    lines, labels = _statements(text)
    registers, constants = {name: i for i, name in enumerate(SPECIAL)}, {}

    def operand(word):
        word = str((labels | {"__dynamic_shmem__0": SHARED_START}).get(word, word))
        if re.match(r"-?\d", word):
            value = int(word.replace("0f", "0x", word.startswith("0f")).rstrip("U"), 0)
            return ~constants.setdefault(value % 2**64, len(constants))
        if word not in SPECIAL and not re.fullmatch(r"%(r[ds]?|p)\d+|[a-z_]+", word):
            raise NotImplementedError(f"the interpreter does not know the operand {word}")
        return registers.setdefault(word, len(registers))

    code = np.full((len(lines), 3 + OPERANDS), operand("0"), np.int32)
    for row, line in zip(code, lines, strict=True):
        negated, predicate, *rest = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", line).groups()
        name, words = _spelt_out(*rest)
        opcode = CONTROL.index(name) if name in CONTROL else opcode_of(name)
        if opcode < 0:
            raise NotImplementedError(f"instructions.h does not define {name}")
        row[:3] = opcode, operand(predicate) if predicate else -1, bool(negated)
        row[3 : 3 + len(words)] = list(map(operand, words))
    return Program(code, np.array(list(constants), np.uint64).repeat(LANES), len(registers), lines)
