"""ProgramCounts the bytes, kernels, operations and collectives in HLO compiled for a GPU."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jax.stages import Compiled

_INSTRUCTION = re.compile(r"(%[\w.-]+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")
_COMPUTATION = re.compile(r"^(ENTRY )?(%[\w.-]+) \(.*?\{$(.*?)^\}", re.MULTILINE | re.DOTALL)
_KERNEL_OPCODES = {"fusion", "custom-call", "copy"}
# `negate`, `not` and `and` become modifiers of another instruction, `dot` runs on the tensor
# cores, and the others only change indexing.
_FREE_OPCODES = {
    "negate", "not", "and", "parameter", "constant", "broadcast", "bitcast", "bitcast-convert",
    "reshape", "transpose", "slice", "concatenate", "tuple", "get-tuple-element", "dot",
}  # fmt: skip
_COLLECTIVES = {"all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute"}


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str


class ProgramCounts(NamedTuple):
    """Static counts for one device.

    Attributes:
        bytes_moved: The sizes of every kernel's operands and results. It ignores caches.
        kernel_count: The number of fusions, library calls and copies.
        scratch_bytes: The size of the temporary buffers.
        operation_count: Arithmetic HLO operations, once per element, in the kernels of `scope`.
        collective_bytes: The size of the results of each kind of collective.
    """

    bytes_moved: int
    kernel_count: int
    scratch_bytes: int
    operation_count: int
    collective_bytes: dict[str, int]


def count_program(compiled: Compiled, scope: str) -> ProgramCounts:
    """Returns the counts of `compiled`, which must have no loops.

    `operation_count` covers the fusions that contain an operation under the named scope `scope`.
    """
    computations = {
        "ENTRY" if is_entry else name: _parse_computation(body)
        for is_entry, name, body in _COMPUTATION.findall(compiled.as_text())
    }
    entry = computations["ENTRY"]
    bytes_moved = kernel_count = operation_count = 0
    for instruction in entry.values():
        if instruction.opcode == "while":
            raise ValueError(f"Expected a program without loops, got {instruction.name}.")
        if instruction.opcode not in _KERNEL_OPCODES:
            continue
        kernel_count += 1
        bytes_moved += _count_bytes(instruction.shape)
        if instruction.opcode != "fusion":
            bytes_moved += sum(_count_bytes(entry[name].shape) for name in {*instruction.operands})
            continue
        fused = computations[re.findall(r"calls=(%[\w.-]+)", instruction.attributes)[0]]
        bytes_moved += _count_bytes_read(fused)
        if any(scope in inner.attributes for inner in fused.values()):
            operation_count += _count_operations(fused)
    collective_bytes: Counter[str] = Counter()
    for computation in computations.values():
        for instruction in computation.values():
            kind = instruction.opcode.removesuffix("-done")
            if kind in _COLLECTIVES:
                collective_bytes[kind] += _count_bytes(instruction.shape)
    scratch_bytes = compiled.memory_analysis().temp_size_in_bytes
    return ProgramCounts(
        bytes_moved, kernel_count, scratch_bytes, operation_count, collective_bytes
    )


def _parse_computation(body: str) -> dict[str, Instruction]:
    return {
        name: Instruction(name, shape, opcode, re.findall(r"%[\w.-]+", operands), attributes)
        for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(body)
    }


def _count_bytes_read(fused: dict[str, Instruction]) -> int:
    """Returns the total size of a fusion's parameters, counting only the slices that it reads."""
    fractions: dict[str, float] = {}
    sliced_fractions: dict[str, float] = defaultdict(float)
    for instruction in reversed(fused.values()):
        name = instruction.name
        fraction = min(1, fractions.get(name, 0) + sliced_fractions[name]) or 1
        fractions[name] = fraction
        for operand in instruction.operands:
            if instruction.opcode == "slice":
                ratio = _count_bytes(instruction.shape) / _count_bytes(fused[operand].shape)
                sliced_fractions[operand] += fraction * ratio
            else:
                fractions[operand] = max(fractions.get(operand, 0), fraction)
    parameters = (inner for inner in fused.values() if inner.opcode == "parameter")
    return round(sum(_count_bytes(p.shape) * fractions[p.name] for p in parameters))


def _count_operations(fused: dict[str, Instruction]) -> int:
    shapes = []
    for instruction in fused.values():
        if instruction.opcode == "reduce":  # one addition per element of each operand
            shapes += [fused[operand].shape for operand in instruction.operands]
        elif instruction.opcode not in _FREE_OPCODES:
            shapes.append(instruction.shape)
    return sum(size for shape in shapes for _, size in _parse_arrays(shape))


def _parse_arrays(shape: str) -> Iterator[tuple[int, int]]:
    """Yields the item size and element count per array of a shape like `(bf16[2], pred[])`."""
    for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape):
        yield int(bits or 8) // 8, math.prod(map(int, filter(None, sizes.split(","))))


def _count_bytes(shape: str) -> int:
    return sum(item_size * size for item_size, size in _parse_arrays(shape))
