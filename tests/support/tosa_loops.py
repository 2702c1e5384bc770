"""TOSA models with loops. A case takes a builder, a map and a tensor with the number of rounds."""

from tests.support.tosa_cases import on, sample_of

IMAGE = (1, 6, 6, 8)


def counted_loop(m, rounds, body, *operands):
    """`body` takes the count first, and does not give it back."""

    def test(m, count, limit, *_):
        return [m.elementwise("GREATER", limit, count)]

    def step(m, count, limit, *rest):
        after = m.elementwise("ADD", count, m.constant([1], "int32"))
        return [after, kept(m, limit), *body(m, count, *rest)]

    return m.loop(test, step, m.constant([0], "int32"), rounds, *operands)[2:]


def kept(m, x):
    """Vela takes no block whose output is its input."""
    return m.elementwise("IDENTITY", x)


def _block(m, _, x):
    return [m.table(m.conv(m.conv(x, 16), 8))]


def refinement(m, x, rounds):
    """A skip outlasts the loop, and every round reads a map and weights from outside it."""
    y, skip, outer = m.conv(x, 8), m.conv(x, 8), m.conv(x, 8)

    def body(m, count, y, outer, weights):
        mixed = m.rescale(m.sums(m.add(y, outer), weights))
        return [m.add(*_block(m, count, mixed), y), kept(m, outer), kept(m, weights)]

    y, *_ = counted_loop(m, rounds, body, y, outer, m.weights((8, 1, 1, 8)))
    return m.add(m.conv(y, 8), skip)


def swapping(m, x, rounds):
    """It is the last thing that the model does."""
    return counted_loop(m, rounds, lambda m, _, a, b: [m.add(a, b), a], m.conv(x, 8), m.conv(x, 8))


def nested(m, x, rounds):
    """Each round of the outer loop has as many of the inner as went before it."""
    return counted_loop(m, rounds, lambda m, n, x: counted_loop(m, n, _block, m.conv(x, 8)), x)


def branching(m, x, rounds):
    def body(m, count, x):
        is_first = m.elementwise("EQUAL", count, m.constant([0], "int32"))
        return m.condition(is_first, lambda m, x: _block(m, 0, x), lambda m, x: [m.conv(x, 8)], x)

    return counted_loop(m, rounds, body, x)


def guarded(m, x, rounds):
    """Outside its arm, the loop would count down from 0 to 1."""

    def test(m, left, _):
        is_last = m.elementwise("EQUAL", left, m.constant([1], "int32"))
        return [m.elementwise("LOGICAL_NOT", is_last)]

    def body(m, left, x):
        return [m.elementwise("SUB", left, m.constant([1], "int32")), m.conv(x, 8)]

    is_some = m.elementwise("GREATER", rounds, m.constant([0], "int32"))
    arms = (lambda m, *both: m.loop(test, body, *both)[1:]), (lambda m, _, x: [m.table(x)])
    return m.condition(is_some, *arms, rounds, x)


def saved(folder, case, rounds, *, is_constant=False):
    """The file, and its sample. Unless it `is_constant`, an input gives the rounds."""

    def model(m, x):
        return case(m, x, (m.constant if is_constant else m.given)([rounds], "int32"))

    sample = sample_of(on(IMAGE, model))
    (path := folder / "model.tosa").write_bytes(sample.data)
    return path, sample
