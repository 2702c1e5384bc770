"""What the user asked for, and a command line that asks for one plan of the answer."""

import os
import shlex
from typing import NamedTuple

from msgspec.structs import replace

from cascader.commands.planning import as_compiled
from cascader.device.config import DeviceChoice
from cascader.files import StrPath
from cascader.judgement import judge, needed_sram_bytes
from cascader.limits import Limits
from cascader.option_forms import command_words
from cascader.options import Goal, Objective
from cascader.program.plan_file import Plan


class Request(NamedTuple):
    model: StrPath | None = None  # None for a graph that was built in Python
    device: DeviceChoice | None = None  # None for a device that was
    limits: Limits = Limits()
    goal: Goal = "performance"
    thorough: bool = False  # search for all the advice
    container: str | None = None  # None for the one that the model usually goes into

    def just_for(self, plan: Plan) -> "Request":
        """One whose answer is `plan`, the fastest in its SRAM, whatever other limits say."""
        device, summary = plan.device, plan.summary
        is_over = "flash" in judge(plan, Limits()).causes
        limits = Limits(
            sram_bytes=needed_sram_bytes(self.limits, device, summary),
            reserve_bytes=self.limits.reserve_bytes,
            flash_bytes=(summary.stored_bytes or summary.flash_bytes) if is_over else None,
        )
        return self._replace(limits=limits, goal="performance")

    def command(self, plan: Plan) -> str:
        """For a POSIX shell, in the folder where the request was made."""
        path = os.fspath(self.model) if self.model else plan.model.name
        own = plan.device
        device = self.device or DeviceChoice(
            own.name, own.board, (), own.system_config, own.memory_mode
        )
        read = plan.model.options
        if as_compiled(self.model, unasked := replace(read, exact_only=False)) == read:
            read = unasked
        groups = device, read, plan.search, self.limits, Objective(self.goal)
        flags = [word for group in groups for word in command_words(group)]
        flags += ["--format", self.container] if self.container else []
        return shlex.join(
            ["cascader", "plan", f"./{path}" if path.startswith("-") else path, *flags]
        )
