"""TFLite models with loops and conditions, and how a `ModelBuilder` makes those."""

from tests.support.tflite_models import ModelBuilder


def loop(model, test, body, *operands):
    """`test` and `body` take the carried tensors. The first gives a verdict, the second a list."""
    cond, _ = _subgraph(model, "test", lambda *carried: [test(*carried)], operands)
    index, _ = _subgraph(model, "body", body, operands)
    results = [model.like(each) for each in operands]
    return model.op("WHILE", operands, results, cond_subgraph_index=cond, body_subgraph_index=index)


def counted_loop(model, rounds, body, *operands):
    """The same with a counter, which `body` takes first and does not give back."""
    return loop(
        model,
        lambda count, *_: compared(model, "LESS", count, model.constant([rounds])),
        lambda count, *rest: [model.add(count, model.constant([1])), *body(count, *rest)],
        model.constant([0]),
        *operands,
    )[1:]


def condition(model, verdict, if_true, if_false, *operands):
    (then, ends), (otherwise, _) = (
        _subgraph(model, "arm", arm, operands) for arm in (if_true, if_false)
    )
    results = [model.like(each) for each in ends]
    options = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    return model.op("IF", [verdict, *operands], results, **options)


def compared(model, code, first, second):
    return model.op(code, [first, second], model.tensor(first.shape, "bool"))


def _subgraph(model, name, build, operands):
    outer, index = model.graph, len(model.model.subgraphs)
    model.begin_subgraph(f"{name}{index}")
    results = build(*(model.input(x.shape, x.dtype, x.scale, x.zero_point) for x in operands))
    model.graph.outputs = [each.index for each in results]
    model.graph = outer
    return index, results


def _bottleneck(model, x, depth=24):
    return model.conv(model.conv(x, depth), x.shape[-1])


def is_high(model, x):
    """Whether its first element is above its zero point."""
    flat = model.reshape(x, (-1,))
    bounds = [flat, model.constant([0]), model.constant([1])]
    first = model.op("SLICE", bounds, model.like(x, (1,)))
    first = first if x.dtype == "int8" else model.quantize(first, "int8")
    zero = model.constant([first.zero_point], "int8", first.scale, first.zero_point)
    return compared(model, "GREATER", first, zero)


def refinement():
    """A skip outlasts the loop, which only the NPU knows of."""
    model = ModelBuilder()
    x = model.conv(model.input((1, 16, 16, 3)), 8)
    skip = model.conv(x, 8)
    [y] = counted_loop(model, 3, lambda _, y: [model.add(y, _bottleneck(model, y))], x)
    return model, [model.add(model.conv(y, 8), skip)]


def recurrence():
    """All its work is in the body, which takes one row of an unchanging sequence."""
    model = ModelBuilder()

    def body(count, rows, state):
        row = model.op("GATHER", [rows, count], model.like(rows, (1, 16)), axis=0)
        mixed = model.add(model.dense(row, 16), model.dense(state, 16))
        return [rows, model.op("TANH", [mixed], model.like(state))]

    rows = model.input((5, 16))
    start = model.constant([[0] * 16], "int8", 1 / 128, 0)
    return model, counted_loop(model, 5, body, rows, start)[1:]


def swapping():
    model = ModelBuilder()
    a, b = (model.dense(model.input((1, 16)), 16) for _ in range(2))
    return model, counted_loop(model, 3, lambda _, a, b: [model.add(a, b), a], a, b)


def open_ended():
    """An input says how often it goes round, from no times to three."""
    model = ModelBuilder()
    x = model.dense(model.input((1, 16)), 16)
    left = model.op("CAST", [model.input((1,))], model.tensor((1,), "int32"))
    results = loop(
        model,
        lambda left, _: compared(model, "GREATER", left, model.constant([-64])),
        lambda left, x: [model.add(left, model.constant([-64])), model.dense(x, 16)],
        left,
        x,
    )
    return model, [model.dense(results[1], 4)]


def gated():
    """One arm gives its operand back."""
    model = ModelBuilder()
    x = model.input((1, 12, 12, 8))
    y = model.conv(x, 8)
    arms = (lambda y: [_bottleneck(model, y)]), (lambda y: [y])
    return model, [model.add(condition(model, is_high(model, x), *arms, y)[0], y)]


def nested():
    model = ModelBuilder()

    def twice(x):
        return counted_loop(model, 2, lambda _, x: [model.dense(x, 16)], x)

    def body(_, x):
        once = lambda x: [model.dense(model.dense(x, 40), 16)]  # noqa: E731
        return condition(model, is_high(model, x), twice, once, model.add(x, x))

    return model, counted_loop(model, 4, body, model.dense(model.input((1, 16)), 16))


def stateful():
    """A variable keeps the loop's state from one inference to the next."""
    model = ModelBuilder()
    x = model.input((1, 16))

    def handle():
        return model.op("VAR_HANDLE", [], model.tensor((), "resource", None), shared_name="state")

    def start():
        first = model.constant([[x.zero_point] * 16], "int8", x.scale, x.zero_point)
        return model.op("ASSIGN_VARIABLE", [handle(), first], [])

    model.op("CALL_ONCE", [], [], init_subgraph_index=_subgraph(model, "start", start, [])[0])
    variable = handle()
    state = model.add(model.op("READ_VARIABLE", [variable], model.like(x)), x)
    [state] = counted_loop(model, 2, lambda _, y: [model.dense(y, 16)], model.dense(state, 16))
    model.op("ASSIGN_VARIABLE", [variable, state], [])
    return model, [model.dense(state, 4)]
