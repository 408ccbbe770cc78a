"""Reads a pickled dict of lists and numeric arrays without importing or calling its globals.

NumPy's unpickling hooks are not called either, because they do not validate their state. Stubs
record that state, and arrays are then created from bytes.
"""

import pickle
import re
from typing import Any

import numpy as np

from jaxacts.experiments.data import limits
from jaxacts.experiments.data.files import File
from jaxacts.experiments.errors import UserError


def decode_text(value: str | bytes) -> str:
    """Returns `value` as `str`. Python 2's strings are unpickled as bytes."""
    return value.decode() if isinstance(value, bytes) else str(value)


def load_dict(file: File) -> dict[str, Any]:
    limits.check_size(file.path, file.size)
    with file.open() as stream:
        try:
            contents = _Unpickler(stream, encoding="bytes").load()
        except _ForbiddenError as error:
            raise UserError(
                f"{file.path} is rejected: it references {error}, which could run code. "
                "Expected only lists and numeric arrays."
            ) from error
        except MemoryError as error:
            raise ValueError("it declares a value too large for memory") from error
        stream.read()  # A zip member's checksum is verified at its end.
        if not isinstance(contents, dict):
            raise ValueError(f"it contains a {type(contents).__name__}, not a dict")
        return {
            decode_text(key): value.array if isinstance(value, _Array) else value
            for key, value in contents.items()
        }


class _ForbiddenError(Exception):
    pass


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        if not re.fullmatch(r"[iuf][1248]", decode_text(code)):
            raise _ForbiddenError(f"an array of type {decode_text(code)!r}")
        self.dtype = np.dtype(decode_text(code))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if decode_text(state[1]) == ">":
            self.dtype = self.dtype.newbyteorder(">")


class _Array:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran, buffer = state
        self.array = _create_array(buffer, dtype, shape, "F" if is_fortran else "C")


def _create_array(buffer: bytes, dtype: _Dtype, shape: Any = (), order: Any = "C") -> np.ndarray:
    return np.frombuffer(buffer, dtype.dtype).reshape(shape, order=order)


_STUBS = {
    # Protocols 0 to 2 of Python 3 store bytes as a call to encode.
    "_codecs.encode": lambda string, _encoding: string.encode("latin-1"),
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, buffer: _create_array(buffer, dtype).item(),
    "numpy.core.numeric._frombuffer": _create_array,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stub: Any = _STUBS.get(f"{module.replace('._core.', '.core.')}.{name}")
        if stub is None:
            raise _ForbiddenError(f"{module}.{name}")
        # A pickle can set attributes on the returned object, so each call gets a new wrapper.
        return lambda *arguments: stub(*arguments)
