import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cascader import registry
from cascader.registry import Op, RegistryError, list_op_names, register_op_attr


@pytest.fixture(autouse=True)
def scratch_registry(monkeypatch):
    known = {name: registry.Op.get(name) for name in registry.list_op_names()}
    monkeypatch.setattr(registry, "_operators", known)


def test_registering_creates_the_operator():
    assert "mine" not in list_op_names()
    register_op_attr("mine", "num_inputs", 2)
    assert "mine" in list_op_names()
    assert Op.get("mine").num_inputs == 2


def test_the_decorator_registers_and_returns_the_function():
    @register_op_attr("mine", "cost", level=11)
    def cost():
        return 7

    assert Op.get("mine").get_attr("cost") is cost
    assert Op.get("mine").num_inputs == -1


def test_a_higher_level_replaces_and_a_lower_one_is_ignored():
    register_op_attr("mine", "cost", "first")
    register_op_attr("mine", "cost", "higher", level=11)
    register_op_attr("mine", "cost", "lower", level=10)
    assert Op.get("mine").get_attr("cost") == "higher"


def test_the_same_level_is_an_error_that_keeps_the_value():
    register_op_attr("mine", "cost", 0)
    with pytest.raises(RegistryError, match=r"'cost' of operator 'mine'.*same level, 10"):
        register_op_attr("mine", "cost", 1)
    assert Op.get("mine").get_attr("cost") == 0


@pytest.mark.parametrize(("value", "level"), [(None, 10), (1, 0), (1, "high")])
def test_a_refused_registration_leaves_nothing(value, level):
    with pytest.raises(RegistryError, match="'cost' of operator 'mine'"):
        register_op_attr("mine", "cost", value, level)
    assert "mine" not in list_op_names()


def test_reset_clears_the_value_and_the_level_of_one_operator():
    for name in ("mine", "other"):
        register_op_attr(name, "cost", 1, level=20)
    op = Op.get("mine")
    op.reset_attr("cost")
    assert (op.has_attr("cost"), op.get_attr("cost")) == (False, None)
    assert Op.get("other").has_attr("cost")
    register_op_attr("mine", "cost", 2, level=1)
    assert op.get_attr("cost") == 2


def test_an_unknown_operator_is_named_with_the_nearest_known_one():
    register_op_attr("my_operator", "cost", 1)
    with pytest.raises(LookupError, match=r"'my_operater'.*Did you mean my_operator"):
        Op.get("my_operater")


def test_operators_are_pickled_by_name():
    register_op_attr("mine", "cost", lambda: "a lambda cannot be pickled")
    op = Op.get("mine")
    assert pickle.loads(pickle.dumps(op)) is op
    assert copy.deepcopy(op) is op


def test_the_highest_level_wins_among_threads():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: register_op_attr("mine", "cost", n, level=n), range(400, 0, -1)))
    assert Op.get("mine").get_attr("cost") == 400


def test_built_in_operators_are_there_from_the_first_call_and_without_tvm():
    code = """
import sys
from cascader.registry import Op, register_op_attr
register_op_attr("conv2d", "cpu_cycles", "too low to count", level=9)
assert "cascader.legalize.rules" in sys.modules
assert callable(Op.get("conv2d").get_attr("cpu_cycles"))
assert "tvm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
