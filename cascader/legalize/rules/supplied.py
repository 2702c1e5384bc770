"""The rule for an NPU operation that a user's matcher has spelled out."""

from cascader.graph.task import NpuTask
from cascader.graph.tensor import Region, Tensor
from cascader.legalize.building.builder import Builder
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.strided import Strided
from cascader.operators.layers import Operator


class SpelledOut(Operator, frozen=True):
    """An NPU operation that a user spelled out. Its reads are the subgraph's first inputs."""

    op_name = "npu_task"
    task: NpuTask


@legalizes(SpelledOut.op_name)
def spelled_out(builder: Builder) -> None:
    def on(tensor: Tensor, region: Region) -> Strided:
        return Strided(tensor, region.shape, region.offset, (region.stride_y, region.stride_x, 1))

    task = builder.operator(SpelledOut).task
    builder.npu(
        task.operation,
        [on(builder.input(index), region) for index, region in enumerate(task.reads)],
        on(builder.output, task.write),
        padding=task.padding,
        filter=task.filter,
        constants=[task.weights] if task.weights else [],
        table=task.table,
    )
