"""The plan file: its schema, the forms that people save it in, and the ways that it goes bad."""

import json
import random
from pathlib import Path

import jsonschema
import pytest

import cascader
from cascader.errors import InputError
from cascader.program import plan_io
from cascader.program.plan_io import decode_plan, encode_plan, plan_schema, read_plan
from tests.support.commands import run, words
from tests.support.plan_edits import edited, sample
from tests.support.sample_models import classifier

SCHEMA = Path(__file__).parents[2] / "docs" / "plan.schema.json"


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    return sample(tmp_path_factory.mktemp("plan_file"))


@pytest.fixture
def refusal(planned, tmp_path):
    def verify(text, model=planned[0]):
        file = tmp_path / "plan.json"
        file.write_bytes(text.encode() if isinstance(text, str) else text)
        return words(run("verify", model, file, status=1).output)

    return verify


def test_the_published_schema_is_current():
    """To renew it, write `json.dumps(plan_schema(), indent=1)` to the file."""
    assert json.loads(SCHEMA.read_text()) == json.loads(json.dumps(plan_schema()))


def test_a_plan_obeys_the_schema_and_reads_back(planned):
    text = encode_plan(planned[1])
    jsonschema.validate(json.loads(text), json.loads(SCHEMA.read_text()))
    assert decode_plan(text) == planned[1]


@pytest.mark.parametrize("ascii_only", [False, True])
def test_a_bom_crlf_tabs_and_any_order_of_keys_read_alike(planned, tmp_path, ascii_only):
    plan, file = planned[1], tmp_path / "plän.json"
    data = json.loads(encode_plan(plan))
    text = json.dumps(data, indent="\t", sort_keys=True, ensure_ascii=ascii_only)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert not plan.tensors[0].name.isascii()
    assert read_plan(file) == plan


def test_the_command_says_what_was_and_was_not_checked(planned, tmp_path):
    file = tmp_path / "plan.json"
    first = words(run("plan", planned[0], "--json", file, "--verify").output)
    second = words(run("verify", planned[0], file).output)
    for output in (first, second):
        assert "bit-exact against LiteRT's reference kernels" in output
        assert "not run on a board" in output.partition("Not checked")[2]


def test_progress_reaches_the_last_step(planned):
    calls, total = [], len(planned[1].steps)
    cascader.verify(*planned, progress=lambda *call: calls.append(call))
    assert calls == [(done + 1, total) for done in range(total)]


def test_a_plan_for_another_model(planned, refusal, tmp_path):
    model, outputs = classifier()
    other = model.save(tmp_path / "other.tflite", *outputs)
    assert "The plan is for another model" in refusal(encode_plan(planned[1]), other)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 3', '"version": 4, "more": 0', "format version 4, and this Cascader reads"),
        ('"cascader-plan"', '"other"', "is not a plan"),
        ('"sram_bytes":', '"sram_byte":', "unknown field `sram_byte`"),
        ('"memory":"sram"', '"memory":"ram"', "Invalid enum value 'ram' - at `$.buffers["),
        ('"buffer":', '"buffer":999', "names a buffer that is not listed"),
        ('"offset":0', '"offset":-16', "outside the 32-bit address space"),
        ('"ifm_dtype":"int8"', '"ifm_dtype":"int7"', "an operation that no register could hold"),
    ],
)
def test_an_edited_file_gets_a_plain_message(planned, refusal, old, new, message):
    text = encode_plan(planned[1]).decode()
    assert old in text
    assert message in refusal(text.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is cut short or is not JSON"),
        (b"[]", "is not a valid plan"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
        (b'{"steps":' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=["empty", "list", "utf-16", "deep"],
)
def test_other_files_get_a_plain_message(refusal, content, message):
    assert message in refusal(content)


def test_a_truncated_file(planned, refusal):
    assert "is cut short" in refusal(encode_plan(planned[1])[:-200])


def test_a_file_over_the_limit(planned, refusal, monkeypatch):
    monkeypatch.setattr(plan_io, "MAX_FILE_BYTES", 1000)
    assert "over the limit of 1,000 bytes" in refusal(encode_plan(planned[1]))


def test_memories_too_large_to_replay(planned):
    data = json.loads(encode_plan(planned[1]))
    buffer = next(buffer for buffer in data["buffers"] if buffer["memory"] == "sram")
    buffer["offset"] = 1 << 31
    data["summary"]["sram_bytes"] = buffer["offset"] + buffer["size"]
    with pytest.raises(InputError, match="can be replayed"):
        cascader.verify(planned[0], decode_plan(json.dumps(data)))


def test_random_edits_are_verified_or_refused_in_words(planned):
    text, refused = encode_plan(planned[1]), 0
    for seed in range(100):
        try:
            cascader.verify(planned[0], decode_plan(edited(text, random.Random(seed))))
        except cascader.CascaderError:
            refused += 1
    assert refused > 50
