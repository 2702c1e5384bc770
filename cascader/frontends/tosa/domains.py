"""Which values an input may take. Noise is no index."""

from cascader.frontends.front_end import Bounds
from cascader.frontends.rounds import FEW_ROUNDS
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
    last = dict.fromkeys(_counts_of_rounds(network), FEW_ROUNDS) | last
    return {tensor: (0, last[tensor]) for tensor in network.inputs if tensor in last}


def _counts_of_rounds(network: Network) -> set[Tensor]:
    """The single integers from which a loop's test is computed. Noise there takes for ever."""
    counts: set[Tensor | None] = set()
    for layer in reversed(network.layers):
        if layer.op == "while_loop":
            counts.update(
                a for a, b in zip(layer.inputs, layer.outputs, strict=False) if b in counts
            )
        elif layer.op == "while_body" or counts.intersection(layer.outputs):
            counts.update(layer.inputs)
    return {t for t in counts if t and t.dtype == "int32" and t.size == t.element_bytes}
