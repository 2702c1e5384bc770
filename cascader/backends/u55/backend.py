"""The parts of this back end."""

from cascader.backends.backend import Backend
from cascader.backends.combinations import combinations_of
from cascader.backends.u55 import commands, datapath, decode, encode, weights

BACKEND = Backend(
    commands.COMMANDS,
    datapath,
    encode,
    decode.decode_steps,
    weights.decode_filter,
    lambda npu, step: combinations_of(step),
    lambda operation, is_padded: operation,
)
