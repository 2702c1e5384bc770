"""The parts of this back end."""

from cascader.backends.backend import Backend
from cascader.backends.u85 import (
    combinations,
    commands,
    datapath,
    decode,
    encode,
    operations,
    weights,
)

BACKEND = Backend(
    commands.COMMANDS,
    datapath,
    encode,
    decode.decode_steps,
    weights.decode_filter,
    combinations.combinations_of,
    operations.native,
)
