"""Which values an input may take. Noise is no index."""

from cascader.frontends.front_end import Bounds
from cascader.graph.layer import Network
from cascader.graph.tensor import Tensor
from cascader.operators.layers import Lookup, Structural


def input_bounds(network: Network) -> dict[Tensor, Bounds]:
    """For inputs that become indices. If arithmetic lies between, 0 is likeliest to hold."""
    last: dict[Tensor, int] = {}  # the greatest value that each tensor may hold
    for layer in reversed(network.layers):
        demands = [last[tensor] for tensor in layer.outputs if tensor in last]
        if isinstance(layer.operator, Lookup) and layer.op != "cond_if":
            table, indices = filter(None, layer.inputs)
            passed = {indices: table.shape[1] - 1}
        elif demands:
            most = min(demands) * isinstance(layer.operator, Structural)
            passed = {t: most for t in layer.inputs if t and t.dtype == "int32"}
        else:
            continue
        last |= {tensor: min(most, last.get(tensor, most)) for tensor, most in passed.items()}
    return {tensor: (0, last[tensor]) for tensor in network.inputs if tensor in last}
