"""`profile` and `calibrate`: what the logs of probes come to."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cascader.board.board_file import MARK, board_text, calibrated_board
from cascader.board.calibration import Calibration, calibrate_device
from cascader.board.diagnosis import Diagnosis, diagnose, examination_behind, is_examination
from cascader.board.log import Evidence, read_logs
from cascader.board.profiling import Profile, describe_probe, evidence_for, profile_of
from cascader.device import catalogue
from cascader.device.config import DeviceChoice, as_board
from cascader.errors import InputError
from cascader.files import StrPath, read_bytes
from cascader.program.plan_file import Plan


class CalibratedBoard(NamedTuple):
    calibration: Calibration
    text: str  # the board file


def profile_logs(logs: Sequence[StrPath], plan: Plan | None, name: str) -> Profile | Diagnosis:
    """Without a plan, the logs must be an examination's. `name` is the plan's, for messages."""
    found = read_logs(logs)
    if plan:
        return profile_of(plan, evidence_for(plan, found, name))
    if not (examinations := list(filter(is_examination, found.values()))):
        raise InputError(
            f"The log has {describe_probe(next(iter(found.values())))}. Add --plan, with the file"
            " that `probe --json` wrote."
        )
    if examinations[1:]:
        listed = " and ".join(map(describe_probe, examinations))
        raise InputError(f"The log has {listed}, which differ. Give one of them at a time.")
    return diagnose(examination_behind(examinations[0]), examinations[0])


def calibrate_logs(
    logs: Sequence[StrPath], choice: DeviceChoice, plans: Sequence[Plan]
) -> CalibratedBoard:
    found = read_logs(logs)
    choice = choice if any(choice) else _named_in(found)
    calibration = calibrate_device(choice.device(), found, plans)
    return CalibratedBoard(
        calibration, board_text(calibrated_board(as_board(choice), calibration.device))
    )


def _named_in(logs: Mapping[str, Evidence]) -> DeviceChoice:
    """The device that an examination was made for, if its names are standard ones."""
    about = next((each.about for each in logs.values() if is_examination(each)), {})
    board, system, mode = (about.get(key) for key in ("board", "system", "mode"))
    is_arms = board is None and system in catalogue.arm_systems().system_configs
    if not (is_arms or board in catalogue.board_names()):
        raise InputError("Say which board the log is from: give the device flags that `probe` had.")
    npu = about.get("npu") if about.get("npu") in catalogue.npu_names() else None
    return DeviceChoice(name=npu, board=board, system_config=system, memory_mode=mode)


def check_board_path(path: str | None) -> None:
    if path is None or path == "-":
        return
    if not catalogue.is_toml(path):
        raise InputError(f"Will not write {path}: -o names a .toml file.")
    held = read_bytes(path, catalogue.MAX_CONFIG_BYTES) if Path(path).is_file() else b""
    if held.strip() and MARK.encode() not in held:
        raise InputError(
            f"Will not write {path}: Cascader did not generate it. Move it, or name another file."
        )
