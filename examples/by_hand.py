"""Cascades two convolutions by hand with the graph API, and arrives at the planner's numbers.

python examples/by_hand.py
"""

from tvm import te

import cascader
from cascader import BufferMode, StripeConfig
from cascader.builders import Model
from cascader.options import SearchOptions

net = Model(seed=0)
image = net.input(te.placeholder((1, 32, 32, 4), "int8", name="image"))
result = net.conv2d(net.conv2d(image, "widen", 16, kernel=3), "narrow", 4, kernel=3)

# With the weights in SRAM too, each Part costs just what it says.
device = cascader.EthosuDeviceConfig("ethos-u55-128", memory_mode="Sram_Only")
graph = cascader.create_cascader_graph(
    cascader.TEGraph(net.inputs, [result]), net.constants, device
)
widen, narrow = graph.part_order
between = widen.output_tensor

# Make the result a row at a time. What does one such stripe need of the tensor before it?
rows = StripeConfig.tiling(narrow.output_tensor.shape, (1, 1, 32, 4))
needed = narrow.calculate_input_stripe_configs(rows)[0]
print(f"Each row needs {needed.shape[1]} rows, and the next {needed.strides[1]:g} further down.")

# A ring keeps the rows that stripes share, so the tensor between never exists whole.
ring_bytes = between.size // between.shape[1] * needed.shape[1]
sram_bytes = graph.input_tensors[0].size + ring_bytes + narrow.output_tensor.size

# So the first Part need only add one new row for each.
new_rows = StripeConfig.tiling(between.shape, (1, int(needed.strides[1]), 32, 16))
cycles = sum(
    part.get_performance_info(stripes, BufferMode.ROLLING).compute_cycles
    for part, stripes in ((widen, new_rows), (narrow, rows))
)
print(f"By hand: a ring of {ring_bytes:,} bytes, {sram_bytes:,} in all, {cycles:,} cycles.")

# The planner does the same, once it is denied the techniques that would do better still.
plainly = SearchOptions(buffer_mode="rolling", without=("overlap", "tiles", "layouts"))
plan = cascader.Planner(graph, device, search=plainly).choose(optimise="size")
(ring,) = [buffer for buffer in plan.buffers if buffer.mode == "rolling"]
planned = (ring.size, plan.summary.sram_bytes)
print("Planned: a ring of {:,} bytes, {:,} in all.".format(*planned))
assert planned == (ring_bytes, sram_bytes)

# The planner also counts that a step may start while the one before it ends.
print(f"With its steps overlapped, it takes {plan.summary.cycles:,} cycles.")
assert cycles / 2 < plan.summary.cycles <= cycles
