"""A rule for each operator, from one layer to Parts. Importing this package registers them."""

from cascader.legalize.rules import (  # noqa: F401
    activations,
    arg_max,
    convolution,
    dense,
    elementwise,
    integer,
    kernels,
    logic,
    lstm,
    pooling,
    rescaled,
    resize,
    softmax,
    structural,
    transposed,
)
