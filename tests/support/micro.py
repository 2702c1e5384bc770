"""Runs models in the real TFLite Micro, from the `tflite-micro` wheel, with our machine as its NPU.

The wheel has no `ethos-u` kernel, so this takes over CIRCULAR_BUFFER's registration for the life of
the process, and does there what that kernel and the driver do. It relies on the wheel's symbols and
64-bit layouts, as of 0.dev20261023182759.
Tests get it from `in_micro.micro()`: only Linux on x86-64 has the wheel.
"""

import ctypes
import faulthandler
import math
import os
from bisect import bisect_left
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from functools import partial

import numpy as np
import tflite
from tflite_micro.python.tflite_micro import _runtime, runtime

from cascader.checker.bare import run_payload

AMPLE_BYTES = 1 << 26
_LIBRARY = ctypes.CDLL(_runtime.__file__)
_MOST_BASE_ADDRESSES = 8
_FAST_REGION = 2
_SPOILT = 0xEE


def _function(name, result, *arguments):
    return CFUNCTYPE(result, *arguments)((f"_ZN6tflite5micro{name}", _LIBRARY))


_tensor = _function(
    "25MicroContextGetEvalTensorEPKNS0_13TfLiteContextEi", c_void_p, c_void_p, c_int
)
_scratch = _function(
    "28MicroContextGetScratchBufferEPNS0_13TfLiteContextEi", c_void_p, c_void_p, c_int
)
_request_scratch = _function(
    "39MicroContextRequestScratchBufferInArenaEPNS0_13TfLiteContextEmPi",
    *(c_int, c_void_p, c_size_t, c_void_p),
)


def _pointer(address, index):
    return c_void_p.from_address(address + 8 * index).value


def _integers(address):
    return list((c_int * c_int.from_address(address).value).from_address(address + 4))


def _operands(node):
    return _integers(_pointer(node, 0)) + _integers(_pointer(node, 1))


def _memory(address, size):
    if not address or not size:
        return np.zeros(0, np.uint8)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Micro:
    """One model in one arena. Raises RuntimeError if it does not allocate.

    With `fast_bytes`, the driver has that much fast memory, which another model spoils between any
    two calls.
    """

    active = None  # the one whose operators are being prepared or run

    def __init__(self, data, arena_bytes=AMPLE_BYTES, fast_bytes=None):
        self._fast = None if fast_bytes is None else np.empty(fast_bytes, np.uint8)
        self._tables, self._context, self._error = {}, None, None
        self._graph = tflite.Model.GetRootAs(data, 0).Subgraphs(0)
        Micro.active = self
        self._interpreter = runtime.Interpreter.from_bytes(_renamed(data), arena_size=arena_bytes)

    def noise(self, random):
        """Values for each input: all over an integer type's range, or normal."""
        details = map(self._interpreter.get_input_details, range(self._graph.InputsLength()))
        return [_noise(random, each["shape"], each["dtype"]) for each in details]

    def infer(self, inputs):
        Micro.active = self
        for index, values in enumerate(inputs):
            self._interpreter.set_input(values, index)
        try:
            self._interpreter.invoke()
        except RuntimeError as error:
            raise self._error or error from None
        return [self._interpreter.get_output(i) for i in range(self._graph.OutputsLength())]

    def input_bytes(self, index, size):
        """What the arena holds where an input of a compiled model lies."""
        tensor = _tensor(self._context, self._graph.Inputs(index))
        return _memory(_pointer(tensor, 0), size).tobytes()

    def prepare(self, context, node):
        """The kernel asks for two scratch tables: the base addresses and their sizes."""
        size, indices = 8 * len(_operands(node)), (c_int(), c_int())
        assert not any(_request_scratch(context, size, ctypes.byref(index)) for index in indices)
        self._context, self._tables[node] = context, [(index.value, size) for index in indices]

    def invoke(self, context, node):
        for index, size in self._tables[node]:
            _memory(_scratch(context, index), size)[:] = _SPOILT
        tensors = [_tensor(context, i) for i in _operands(node)[: 1 + _MOST_BASE_ADDRESSES]]
        assert all((_pointer(tensor, 0) or 0) % 16 == 0 for tensor in tensors[1:]), "misaligned"
        # The kernel gives the driver counts of elements as the regions' sizes.
        payload, *regions = (
            _memory(_pointer(tensor, 0), math.prod(_integers(_pointer(tensor, 1))))
            for tensor in tensors
        )
        if self._fast is not None:
            assert len(regions[_FAST_REGION]) <= len(self._fast), "too little fast memory"
            self._fast[:] = _SPOILT
            regions[_FAST_REGION] = self._fast
        run_payload(payload, regions)


def allocates(data, arena_bytes=AMPLE_BYTES):
    return _succeeds(lambda: Micro(data, arena_bytes))


def runs(data):
    """Some kernels refuse a type only when they run."""
    return _succeeds(lambda: (model := Micro(data)).infer(model.noise(np.random.default_rng(0))))


def _succeeds(action):
    """Tried in a process of its own, as the runtime may crash on what it cannot do."""
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def least_arena_bytes(data, enough_bytes):
    """The smallest arena in which a model allocates, to 16 bytes."""
    return 16 * bisect_left(range(0, enough_bytes + 1, 16), True, key=partial(allocates, data))


def _callback(method):
    @CFUNCTYPE(c_int, c_void_p, c_void_p)
    def call(context, node):
        try:
            method(Micro.active, context, node)
        except BaseException as error:  # which cannot pass through C++
            Micro.active._error = error
            return 1
        return 0

    return call


_KERNEL = [_callback(Micro.prepare), _callback(Micro.invoke)]
_registration = _function("24Register_CIRCULAR_BUFFEREv", c_void_p)()
(c_void_p * 5).from_address(_registration)[:] = [
    *(None, None, *(ctypes.cast(each, c_void_p) for each in _KERNEL), None)
]


def _renamed(data):
    """The same file, with the operator's name pointed at a string appended to it."""
    result, model = bytearray(data) + bytes(-len(data) % 4), tflite.Model.GetRootAs(data, 0)
    name_at = len(result)
    result += (15).to_bytes(4, "little") + b"CIRCULAR_BUFFER\0"
    for code in map(model.OperatorCodes, range(model.OperatorCodesLength())):
        if code.CustomCode() == b"ethos-u":
            field = code._tab.Pos + code._tab.Offset(6)
            result[field : field + 4] = (name_at - field).to_bytes(4, "little")
    return bytes(result)


def _noise(random, shape, dtype):
    if np.issubdtype(dtype, np.integer):
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    return random.normal(size=shape).astype(dtype)
