import csv
import io
import json
import shutil
import subprocess
import sys

import pytest

import cascader
from tests.support.commands import run

DEVICES = ["ethos-u55-256", "ethos-u55-32", "ethos-u55-128"]


@pytest.fixture(scope="module")
def plans(chain):
    return {device: cascader.plan(chain, device, sram_bytes=40_000) for device in DEVICES}


def test_each_row_is_what_plan_gives_and_the_smallest_fast_enough_is_marked(chain, plans):
    latency = plans["ethos-u55-128"].summary.cycles / 500e6
    calls = []
    rows = cascader.sweep(
        chain,
        DEVICES,
        [100, 40_000],
        max_latency_seconds=latency,
        progress=lambda *c: calls.append(c),
    )
    assert [(row.device, row.sram_limit_bytes) for row in rows] == [
        (device, budget) for device in DEVICES for budget in (100, 40_000)
    ]
    for over, within in zip(rows[::2], rows[1::2], strict=True):
        plan = plans[over.device]
        assert (over.status, over.sram_bytes) == ("over SRAM", plan.frontier[0].sram_bytes)
        assert (within.sram_bytes, within.cycles) == (plan.summary.sram_bytes, plan.summary.cycles)
    assert [row.status for row in rows[1::2]] == ["ok", "too slow", "ok"]
    assert [(r.device, r.sram_limit_bytes) for r in rows if r.smallest] == [(DEVICES[2], 40_000)]
    assert calls == [(1, 3), (2, 3), (3, 3)]


def test_flash_is_a_limit_too(chain):
    [row] = cascader.sweep([chain], "ethos-u55-32", max_flash=10)
    assert (row.status, "--max-flash" in row.message) == ("over flash", True)


def test_a_dask_cluster_gives_the_same_rows(chain, plans):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        executor = client.get_executor()
        bad, good = cascader.sweep(["absent.tflite", chain], DEVICES[0], 40_000, executor=executor)
    assert (bad.status, "absent.tflite" in bad.message) == ("error", True)
    assert good.cycles == plans[DEVICES[0]].summary.cycles


def test_jobs_give_the_same_rows_as_json_alone(chain, plans):
    flags = ["-d", ",".join(DEVICES[:2]), "--sram", "40,000", "--jobs", "2", "--json", "-"]
    command = [sys.executable, "-m", "cascader", "sweep", chain, *flags]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [row["cycles"] for row in rows] == [plans[d].summary.cycles for d in DEVICES[:2]]


def test_a_bad_model_does_not_stop_the_rest_and_names_stay_text(chain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    formula, escape = "=1+1.tflite", "[red]\x1b[2J.tflite"
    shutil.copy(chain, formula)
    (tmp_path / escape).write_bytes(b"not a model")
    result = run(
        "sweep",
        escape,
        formula,
        "-d",
        DEVICES[1],
        "--sram",
        "100,32K",
        "--csv",
        "out.csv",
        status=1,
    )
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))
    assert [(row["model"], row["sram_limit_bytes"], row["status"]) for row in rows] == [
        ("[red]\\x1b[2J.tflite", "100", "error"),
        ("[red]\\x1b[2J.tflite", "32768", "error"),
        ("'=1+1.tflite", "100", "over SRAM"),
        ("'=1+1.tflite", "32768", "ok"),
    ]
    assert rows[2]["message"].startswith("'--sram is missed")
    assert "[red]\\x1b[2J.tflite" in result.stdout
    assert "\x1b" not in result.output


def test_a_wrong_device_or_output_is_refused_before_any_work(chain):
    assert "ethos-u55-25" in run("sweep", chain, "-d", "ethos-u55-25", status=1).stderr
    assert "also an input" in run("sweep", chain, "--csv", chain, status=1).stderr
