"""Gives the junctions of a loop their commands, in the form that Vela gives them:

    copy the operands to the state
    TEST: the test; branch to BODY if it holds, and else to END
    BODY: the body; copy its results to the state; branch to TEST
    END:

The plan has kept whatever a junction reads intact, and carries no table and no load across one.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from cascader.backends.branching import flag_step
from cascader.device.description import Device
from cascader.program.nesting import Construct, nested
from cascader.program.steps import CpuStep, DmaStep, Jump, NpuStep, Step

_Steps = list[NpuStep | DmaStep]


def with_loops(steps: Sequence[Step], device: Device, finish: Callable[[_Steps], _Steps]) -> _Steps:
    """`finish` gives a stretch between two branches its waits, and any branches of its own."""

    def block(items: Sequence[Step | Construct[Step]], last: _Steps) -> _Steps:
        done: _Steps = []
        stretch: _Steps = []
        for item in items:
            if isinstance(item, Construct):
                # Every register is written anew after a jump, as it must be where others land.
                done += _ending(finish(stretch + _copies(item.start, item.start)), Jump(1, 1))
                done += loop(item)
                stretch = []
            else:
                assert not isinstance(item, CpuStep)
                stretch.append(item)
        return done + (finish(stretch + last) if stretch or last else [])

    def loop(whole: Construct[Step]) -> _Steps:
        test = block(whole.first, [flag_step(whole.middle.reads[0], device)])
        body = block(whole.second, _copies(whole.end, whole.start))
        back = 1 - len(test) - len(body)
        return _ending(test, Jump(1, len(body) + 1)) + _ending(body, Jump(back, back))

    return block(nested(steps), [])


def _copies(junction: CpuStep, start: CpuStep) -> _Steps:
    """From the first that it reads to the loop's state."""
    pairs = zip(junction.reads, start.writes, strict=False)
    return [DmaStep(source, state, junction.part) for source, state in pairs]


def _ending(steps: _Steps, jump: Jump) -> _Steps:
    return [*steps[:-1], replace(steps[-1], jump=jump)]
