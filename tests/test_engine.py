"""How the engine is built, and what passes through it when a call is cut short."""

import operator
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from _thread import interrupt_main
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, starmap
from threading import get_ident

import pytest

import cascader
from cascader.engine import building, calling
from cascader.lowering.host import Host
from cascader.program.plan_io import decode_plan, encode_plan
from cascader.program.timeline import time_program
from cascader.search.solver import Solver, Terms
from tests.support import plan_edits
from tests.support.plans import DEVICE
from tests.support.tflite_models import ModelBuilder

needs_compiler = pytest.mark.skipif(not building.system_compiler(), reason="needs a C++ compiler")


@pytest.fixture
def builder(tmp_path):
    """A copy of the builder, beside an engine of one function."""
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "engine.cpp").write_text("int one() { return 1; }")
    return shutil.copy(building.__file__, tmp_path)


def test_without_a_compiler_the_user_is_told_how_to_get_one(builder, monkeypatch):
    monkeypatch.setenv("CXX", "none")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(OSError, match=r"takes a C\+\+20 compiler. Run `pip install ziglang`"):
        runpy.run_path(builder)["library"]()


@needs_compiler
def test_a_failed_build_shows_the_compilers_words_and_leaves_nothing(builder, tmp_path):
    (tmp_path / "src" / "engine.cpp").write_text("#error out of order")
    with pytest.raises(OSError, match=r"(?s)out of order.*pip install ziglang"):
        runpy.run_path(builder)["library"]()
    assert {path.name for path in tmp_path.iterdir()} == {"src", "building.py"}


@needs_compiler
def test_processes_that_find_a_stale_engine_at_once_all_load_the_new_one(builder, tmp_path):
    stale = runpy.run_path(builder)["library"]()
    (tmp_path / "src" / "engine.cpp").write_text("int two() { return 2; }")
    loading = "import building, ctypes; ctypes.CDLL(str(building.library()))"
    command = [sys.executable, "-Bc", loading]
    processes = [subprocess.Popen(command, cwd=tmp_path) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    left = {path.name for path in tmp_path.iterdir()} - {"src", "building.py"}
    assert len(left) == 1 and stale.name not in left


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    model = ModelBuilder()
    x = model.input((1, 24, 24, 3))
    for channels in (32, 48, 16, 64, 8):
        x = model.conv(x, channels)
    return model.save(tmp_path_factory.mktemp("engine") / "net.tflite", x)


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    "question", ["surveying", "weight_slices", "kernel_starts", "transfer_settings"]
)
def test_an_exception_passes_through_the_engine_and_spoils_no_later_plan(
    net, monkeypatch, question
):
    expected, answer, asked = cascader.Planner(net, DEVICE).frontier, getattr(Host, question), []

    def fail_once(*arguments):
        asked.append(question)
        if len(asked) == 1 + (question != "transfer_settings"):
            raise Stop
        return answer(*arguments)

    monkeypatch.setattr(Host, question, fail_once)
    planner = cascader.Planner(net, DEVICE)
    with pytest.raises(Stop):
        _ = planner.frontier
    assert planner.frontier == expected


@pytest.mark.filterwarnings("error")  # an exception that ctypes only prints is a warning here
def test_a_signal_that_arrives_in_the_engine_raises_what_its_handler_does(net, monkeypatch):
    engine = calling._engine()
    enter = engine.cascader_call

    def signalled(function, *arguments):
        # No bytecode runs between the two, so Python cannot see the signal before the engine does.
        calls = [(interrupt_main, signal.SIGTERM)] * (function == b"propose")
        return list(starmap(operator.call, [*calls, (enter, function, *arguments)]))[-1]

    def stop(*_):
        raise Stop

    monkeypatch.setattr(engine, "cascader_call", signalled)
    handler = signal.signal(signal.SIGTERM, stop)
    try:
        with pytest.raises(BaseException) as raised:
            cascader.plan(net, DEVICE)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert raised.type is Stop


def test_a_thread_waits_for_the_search_that_another_has_begun(net, monkeypatch):
    problem, *_ = cascader.Planner(net, DEVICE)._frontier.problems
    solver, askers = Solver(problem, Host(problem), effort=1), []

    def surveying(*_):
        askers.append(get_ident())
        time.sleep(0.01)  # which lets the other run

    monkeypatch.setattr(Host, "surveying", surveying)
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(solver.propose, (20_000, 20_016), [Terms()] * 2))
    assert len(askers) > 2 and len(list(groupby(askers))) <= 2


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return encode_plan(plan_edits.sample(tmp_path_factory.mktemp("stored"), "ethos-u85-256")[1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r'"phase":\[-?\d+', f'"phase":[{1 << 63}', "out of range"),
        (r'("resampling":\["\w+",\[\d+),\d+', r"\1,0", "no register could hold"),
        (r'"max_block":\[\d+', '"max_block":[1048576', "`max_block` exceeds 1024"),
        (r'("micro_blocks":\[\[\d+,\d+),\d+', r"\1,3", "no multiple of 8"),
        (r'"source":\[\d+', '"source":[-1', "reads the table memory as a buffer"),
    ],
)
def test_numbers_that_the_engine_could_not_work_with_are_refused(stored, old, new, message):
    text, edits = re.subn(old, new, stored.decode())
    assert edits
    with pytest.raises(cascader.InputError, match=message):
        plan = decode_plan(text)
        time_program(plan.program, plan.device)
