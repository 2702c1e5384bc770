"""A rule for each operator, from one layer to Parts. Importing this package registers them."""

from cascader.legalize.rules import (  # noqa: F401
    activations,
    arg_max,
    bits,
    convolution,
    dense,
    elementwise,
    exact,
    kernels,
    logic,
    lstm,
    pooling,
    resampling,
    softmax,
    structural,
    supplied,
    transposed,
)
