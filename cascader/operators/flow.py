"""Loops and conditions, as the three junctions around their two blocks.

    while, test, while_body, body, while_end        if, first arm, if_else, second arm, if_end

So laid out, each block is planned once, in the same memory as the rest of the model. A junction
reads whatever must still be intact when it is reached, and nothing moves across one.
"""

# By the `Layer.op` of the whole, which is also that of its first junction.
LATER_JUNCTIONS = {
    "while": ("while_body", "while_end"),
    "if": ("if_else", "if_end"),
    "while_loop": ("while_body", "while_end"),  # TOSA's, which the NPU runs itself
}
INNER_JUNCTION_OPS = frozenset(op for ops in LATER_JUNCTIONS.values() for op in ops)
JUNCTION_OPS = INNER_JUNCTION_OPS.union(LATER_JUNCTIONS)
