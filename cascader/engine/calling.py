"""Calls into the engine, and its questions back. Values cross as MessagePack."""

import ctypes
import operator
from collections.abc import Hashable
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec import msgpack

from cascader.engine.building import library
from cascader.errors import InputError

if TYPE_CHECKING:
    from typing_extensions import TypeForm

_Result = TypeVar("_Result")
_DONE, _REFUSED, _HOST_FAILED, _OUT_OF_MEMORY = range(4)
_Question = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_encode = msgpack.Encoder(enc_hook=operator.index).encode  # for handles and NumPy's integers


@cache
def _engine() -> ctypes.PyDLL:
    """It keeps the interpreter's lock, since threads share what it remembers of devices."""
    engine = ctypes.PyDLL(str(library()))
    text, size, address = ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p
    engine.cascader_call.argtypes = text, text, size, _Question, address, address
    engine.cascader_answer.argtypes = text, size
    engine.cascader_drop.argtypes = engine.cascader_heed.argtypes = (address,)
    engine.cascader_heed(ctypes.pythonapi.PyErr_CheckSignals)
    return engine


class Handle:
    """An object of the engine's, which lives as long as this one."""

    def __init__(self, address: int) -> None:
        self._address, self._drop = address, _engine().cascader_drop

    def __index__(self) -> int:
        return self._address

    def __del__(self) -> None:
        self._drop(self._address)

    def __reduce__(self) -> str:
        raise TypeError("an object of the engine's cannot be copied")


def call(
    function: str, result: "TypeForm[_Result]", *arguments: object, host: object = None
) -> _Result:
    """One of those in `engine.cpp`. Its questions go to the methods of `host`."""
    failures: list[BaseException] = []

    def answer(question: int, size: int) -> None:
        try:
            method, *its_arguments = msgpack.decode(ctypes.string_at(question, size))
            said = _encode(getattr(host, method)(*its_arguments))
            _engine().cascader_answer(said, len(said))
        except BaseException as failure:  # which cannot pass through the engine
            failures.append(failure)

    request, reply, size = _encode(arguments), ctypes.c_void_p(), ctypes.c_int64()
    given = function.encode(), request, len(request), _Question(answer)
    status = _engine().cascader_call(*given, ctypes.byref(reply), ctypes.byref(size))
    data = ctypes.string_at(reply, size.value)
    if status == _DONE:
        decoded: _Result = _decoder(cast(Hashable, result)).decode(data)
        return decoded
    if status == _HOST_FAILED:  # only an interrupt can strike before `answer` is ready for it
        raise failures[0] if failures else KeyboardInterrupt
    if status == _OUT_OF_MEMORY:
        raise MemoryError
    raise (InputError if status == _REFUSED else RuntimeError)(data.decode())


def holding(kind: str, value: object) -> Handle:
    """For a value that many calls take."""
    return call(kind, Handle, value)


@cache
def _decoder(result: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(result, dec_hook=lambda kind, address: kind(address))
