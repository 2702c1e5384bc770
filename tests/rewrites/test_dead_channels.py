"""Channels that cannot matter go, and LiteRT's results stay."""

import numpy as np
import pytest

import cascader
from cascader.frontends.loader import load_graph
from cascader.options import ReadOptions
from cascader.program.graph_record import FileArray
from tests.support.commands import plan_of, run, words
from tests.support.on_npu import exact_parts
from tests.support.plans import DEVICE
from tests.support.tflite_checks import exact_graph
from tests.support.tflite_models import ModelBuilder

NEVER, ALWAYS = -(1 << 27), 1 << 27  # biases that no sum here overcomes


def constant_of(model, position):
    """The values of an operand of the model's last operator, to be changed in place."""
    tensor = model.graph.tensors[model.graph.operators[-1].inputs[position]]
    buffer = model.model.buffers[tensor.buffer]
    buffer.data = np.array(buffer.data, np.uint8)
    dtype = {2: "int32", 3: "uint8", 4: "int64", 9: "int8"}[tensor.type]
    return buffer.data.view(dtype).reshape(tensor.shape)


def stuck(model, result, channels, bias=NEVER):
    """`result`, of the last operator, with these channels saturated for every input."""
    constant_of(model, 2)[channels] = bias << 8 * (model.dtype == "int16")
    return result


def depths(parts):
    return [part.task.write.shape.depth for part in parts]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("bias", [NEVER, ALWAYS])
def test_a_constant_goes_into_the_next_bias(dtype, bias):
    model = ModelBuilder(dtype)
    x = stuck(model, model.conv(model.input((1, 6, 6, 3)), 48), np.s_[1::3], bias)
    assert depths(exact_parts(model, model.conv(x, 8, 3, padding="valid"))) == [32, 8]


@pytest.mark.parametrize(("bias", "depth"), [(NEVER, 16), (ALWAYS, 32)])
def test_under_padding_only_a_constant_at_the_zero_point_goes(bias, depth):
    model = ModelBuilder()
    x = model.conv(model.input((1, 6, 6, 3)), 32, activation="relu")
    assert depths(exact_parts(model, model.conv(stuck(model, x, np.s_[::2], bias), 8)))[0] == depth


@pytest.mark.parametrize(("shortfall", "depth"), [(0, 4), (1, 5)])
def test_a_channel_stays_if_one_input_in_all_can_move_it(shortfall, depth):
    """Its greatest sum is worked out by hand, and a step of the sum is a step of the result."""
    model = ModelBuilder()
    x = model.input((1, 2, 2, 4), scale=1.0, zero_point=0)
    weights = np.ones((5, 1, 1, 4), int)
    weights[0, 0, 0] = 3, -2, 0, 1
    greatest = 3 * 127 + 2 * 128 + 127
    operands = [
        model.constant(weights, "int8", 1.0),
        model.constant([-128 - greatest + shortfall, 0, 0, 0, 0], "int32", 1.0),
    ]
    result = model.tensor((1, 2, 2, 5), scale=1.0, zero_point=0)
    y = model.op("CONV_2D", [x, *operands], result, stride_h=1, stride_w=1)
    assert exact_graph(model, model.conv(y, 16, 1)).part_order[0].output_tensor.shape[-1] == depth


def test_what_only_fed_a_constant_goes_too():
    model = ModelBuilder()
    x = model.conv(model.input((1, 8, 8, 3)), 32)
    x = stuck(model, model.depthwise(x, activation="relu"), np.s_[16:])
    assert depths(exact_parts(model, model.conv(x, 16, 1))) == [16, 16, 16]


def test_a_channel_with_no_weight_goes_through_a_pool_and_a_flattening():
    model = ModelBuilder()
    x = model.max_pool(model.conv(model.input((1, 4, 4, 3)), 32))
    y = model.dense(model.reshape(x, (1, -1)), 5)
    constant_of(model, 1)[:, 1::2] = 0
    assert depths(exact_parts(model, y)) == [16, 16, 5]


def test_a_sum_loses_only_what_both_sides_can():
    model = ModelBuilder()
    x = model.input((1, 6, 6, 3))
    a = stuck(model, model.conv(x, 64, 1), np.s_[:32])
    b = stuck(model, model.conv(x, 64, 1), np.s_[16:48])
    assert depths(exact_parts(model, model.conv(model.add(a, b), 16, 1))) == [48, 48, 48, 16]


def test_the_pieces_of_a_concatenation_and_of_a_split_lose_their_own():
    model = ModelBuilder()
    x = stuck(model, model.conv(model.input((1, 6, 6, 3)), 96, 1), np.s_[16:48])
    first, second = model.split(x, [32, 64])
    y = model.concatenate([model.max_pool(second, 3, 1, "same"), first])
    assert depths(exact_parts(model, model.conv(y, 16, 1)))[:2] == [64, 48]


def test_a_depthwise_branch_reads_only_what_it_needs_of_a_shared_map():
    model = ModelBuilder()
    x = model.unary("HARD_SWISH", model.conv(model.input((1, 6, 6, 3)), 48))
    trunk = model.conv(model.binary("MUL", x, model.constant_like(x, (48,))), 16)
    head = stuck(model, model.depthwise(x), np.arange(48) % 4 > 0)
    parts = exact_parts(model, trunk, model.conv(head, 8, 1))
    assert depths(parts) == [48, 48, 16, 16, 8]  # and no copy


def test_a_depth_stays_whole_bricks():
    model = ModelBuilder()
    x = stuck(model, model.conv(model.input((1, 6, 6, 3)), 48), np.s_[:20])
    assert depths(exact_parts(model, model.conv(x, 8, 1))) == [32, 8]


def test_outputs_and_the_cpus_tensors_stay_whole():
    model = ModelBuilder()
    x = model.input((1, 6, 6, 3))
    shown, given = (stuck(model, model.conv(x, 32), np.s_[:16]) for _ in range(2))
    graph = exact_graph(model, shown, model.conv(shown, 8, 1), model.on_cpu(given))
    assert graph.dropped == ()


def test_a_u85_keeps_the_pattern_of_sparse_weights():
    model = ModelBuilder()
    y = model.conv(stuck(model, model.conv(model.input((1, 6, 6, 3)), 32), np.s_[:16]), 16, 1)
    constant_of(model, 1)[..., ::2] = 0
    assert depths(exact_parts(model, y, device="ethos-u85-256"))[0] == 32


def random_layer(model, earlier):
    def pick(*choices):
        return choices[model.random.integers(len(choices))]

    x = earlier[-1]
    depth, other = x.shape[-1], pick(*(t for t in earlier if t.shape[:3] == x.shape[:3]))
    activation, padding = pick(None, "relu", "relu6"), pick("same", "valid")
    padding = padding if x.shape[1] > 3 else "same"
    match pick(*["conv"] * 4, "depthwise", "join", "join", "pool", "curve", "gate", "pad", "cut"):
        case "depthwise":
            y = model.depthwise(x, padding=padding, activation=activation)
        case "join" if other.shape == x.shape:
            return model.binary(
                pick("ADD", "SUB", "MUL"), x, pick(other, model.constant_like(x, (depth,)))
            )
        case "join" if (other.scale, other.zero_point) == (x.scale, x.zero_point):
            return model.concatenate([x, other])
        case "pool":
            return pick(model.max_pool, model.average_pool)(x, 3, 1, padding)
        case "curve":
            return model.unary(pick("HARD_SWISH", "LOGISTIC", "RELU"), x)
        case "gate":
            return model.binary("MUL", x, model.unary("TANH", model.reduce("MEAN", x, (1, 2))))
        case "pad":
            return model.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)])
        case "cut" if depth > 4:
            return model.slice(x, np.s_[:, :, :, 2 : depth - 1])
        case _:
            y = model.conv(x, pick(5, 7, 9, 12), pick(1, 1, 3), 1, padding, activation=activation)
    if model.dtype == "int8":
        constant_of(model, 1)[..., model.random.random(depth) < 0.2] = 0
    return stuck(model, y, model.random.random(y.shape[-1]) < 0.4, pick(NEVER, NEVER, ALWAYS))


def test_random_networks_stay_exact():
    narrowed = 0
    for seed in range(24):
        model = ModelBuilder(("int8", "int8", "uint8")[seed % 3], seed)
        tensors = [model.conv(model.input((1, 7, 7, 3)), 9)]
        for _ in range(8):
            tensors.append(random_layer(model, tensors))
        narrowed += bool(exact_graph(model, model.conv(tensors[-1], 4, 1)).dropped)
    assert narrowed > 18


@pytest.fixture
def half_dead(tmp_path):
    model = ModelBuilder()
    x = stuck(model, model.conv(model.input((1, 8, 8, 16)), 64), np.s_[::2])
    return model.save(tmp_path / "model.tflite", model.conv(x, 16, 1))


def test_the_plan_and_the_reports_say_what_went(half_dead, tmp_path):
    first, second = plan_of(half_dead)["model"]["dropped"]
    assert (first["channels"], first["of"], first["weights"]) == (32, 64, 32 * 9 * 16)
    assert (second["channels"], second["macs"]) == (0, 64 * 32 * 16)
    for command in (["plan"], ["compile", "-o", tmp_path / "npu.tflite"]):
        said = words(run(command[0], half_dead, *command[1:]).output)
        assert "32 channels" in said and "50% of the MACs" in said


def test_without_keeps_them(half_dead):
    kept, dropped = plan_of(half_dead, "--without", "dead-channels"), plan_of(half_dead)
    assert (kept["model"]["dropped"], kept["summary"]["macs"]) == (
        [],
        2 * dropped["summary"]["macs"],
    )


def test_the_plan_points_to_the_weights_that_stay(half_dead):
    record = cascader.plan(half_dead, DEVICE).graph
    assert all(isinstance(record.arrays[each.weights], FileArray) for each in record.filters)


def test_a_converted_model_loses_them_only_with_its_values(half_dead, tmp_path):
    script = tmp_path / "model.te"
    run("convert", half_dead, "-o", script)
    device = cascader.EthosuDeviceConfig(DEVICE).device
    options = ReadOptions(constants=str(script.with_suffix(".npz")))
    assert load_graph(script, device, options).dropped[0].channels == 32
    script.with_suffix(".npz").unlink()
    assert load_graph(script, device, ReadOptions()).dropped == ()
