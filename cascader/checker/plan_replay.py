"""Replays a plan, holding each step to what its Part says that it must read and write."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from cascader.checker.arenas import POISON, Extent, Fault
from cascader.checker.arithmetic import arranged, slice_filter
from cascader.checker.evaluation import raw_bytes
from cascader.checker.expectations import Expectations, describe_mismatch
from cascader.checker.findings import quoted
from cascader.checker.legality import check_writable, dims
from cascader.checker.machine import Machine, Progress
from cascader.checker.pieces import bytes_in, check_pieces
from cascader.checker.plan_sums import claimed_sizes
from cascader.checker.plan_weights import layout_for
from cascader.checker.residents import ResidentCopies
from cascader.checker.scaling import Array
from cascader.checker.tags import Tags, box_of
from cascader.checker.windows import Axis, axes_of
from cascader.device.memory import Layout, Memory
from cascader.errors import VerificationError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.lookup import LookupPart
from cascader.graph.part import EthosuPart, NpuTask, Part, is_resource
from cascader.graph.rows import RowCopy
from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.operators.geometry import NO_PADDING, Shape
from cascader.operators.npu import READS_ALL_CHANNELS, Filter, Kind, Operation, Upscale
from cascader.operators.rows import PAUSE
from cascader.program.plan_file import Plan
from cascader.program.steps import Buffer, CpuStep, DmaStep, FeatureMap, Holding, NpuStep, Span


class PlanReplay(Machine):
    """`graph` has the constants that were planned with; `valued` is its twin with every value."""

    def __init__(
        self, plan: Plan, graph: CascaderGraph, valued: CascaderGraph, expected: Expectations
    ) -> None:
        super().__init__(plan.device.npu, plan.program, claimed_sizes(plan))
        self._plan, self._planned, self._graph = plan, graph.part_order, valued
        self._expected = expected
        self._tags = Tags(valued, plan.buffers)
        self._cpu_runs: Counter[Part] = Counter()
        self._striped: set[Part] = set()
        self._slices: dict[tuple[object, ...], tuple[Filter, list[Ints]]] = {}
        # For each operand of the running step: which of its Part's reads it is, and where in that.
        self._sources: dict[int, tuple[int, Shape, Shape]] = {}
        self._runtime = Memory.IO if plan.search.separate_io_regions else plan.device.arena

    def replay(self, progress: Progress | None) -> None:
        self._load()
        residents = ResidentCopies(self._plan, self.arenas)
        self.run(range(len(self.program.steps)), progress)
        for part in self._graph.part_order:
            if _is_on_cpu(part) and part not in self._striped and self._cpu_runs[part] != 1:
                runs = self._cpu_runs[part]
                raise VerificationError(f"CPU operator {quoted(part.name)} runs {runs} times.")
        self._check_results()
        if (address := residents.first_spoiled()) is not None:
            writer = self.last_writer(address, self.position)
            raise VerificationError(
                f"The next inference needs the resident at {self.arenas.place(address)}, but "
                f"{'another' if writer is None else self.label(writer)} wrote there."
            )

    def label(self, position: int) -> str:
        step = self.program.steps[position]
        name = "no Part" if step.part is None else quoted(self._planned[step.part].name)
        if isinstance(step, NpuStep) and step.origin:
            return f"step {position} ({name} from row {step.origin.height})"
        return f"step {position} ({'DMA for ' * isinstance(step, DmaStep)}{name})"

    def _load(self) -> None:
        """Only what a runtime provides: constants at home, inputs and variables."""
        for buffer in self.program.buffers:
            if buffer.memory is not Memory.FLASH:
                continue
            home = self.arenas.span(Span(buffer.id, 0, buffer.size))
            if buffer.encoding:
                self.arenas.tags[home.where] = self._tags.encoded(buffer, 0, buffer.size)
            elif buffer.tensor is not None:
                constant = self._graph.tensor_order[buffer.tensor]
                if constant.is_constant and constant.view is None and constant.size <= buffer.size:
                    self._fill(Extent(home.start, home.start + constant.size), constant)
        for tensor in self._expected.initial:
            if not tensor.is_constant:
                self._fill(self._runtime_home(tensor), tensor)

    def _fill(self, home: Extent, tensor: Tensor) -> None:
        self.arenas.data[home.where] = raw_bytes(self._expected.initial[tensor])
        self.arenas.tags[home.where] = self._tags.initial(tensor)

    def _runtime_home(self, tensor: Tensor) -> Extent:
        """Where the application finds one of its tensors."""
        if not tensor.size:
            return Extent(0, 0)
        index, arena = self._graph.get_tensor_id(tensor), self._plan.device.arena
        memory = (
            Memory.FLASH if tensor.is_constant else arena if tensor.is_variable else self._runtime
        )
        memory = Memory.STREAM if tensor.is_streamed else memory
        # The runtime keeps a resource variable itself. Older plans made room for it even so.
        memories = (memory, Memory.IO) if is_resource(tensor) else (memory,)
        for buffer in self.program.buffers:
            whole = buffer.mode is Holding.WHOLE and buffer.size >= tensor.size
            plain = buffer.layout is Layout.NHWC and buffer.encoding is None
            if buffer.tensor == index and buffer.memory in memories and whole and plain:
                return self.arenas.span(Span(buffer.id, 0, tensor.size))
        raise VerificationError(
            f"Tensor {quoted(tensor.name)} needs a whole NHWC buffer of {tensor.size:,} bytes in "
            f"{memory}, and the plan has none."
        )

    def _check_results(self) -> None:
        kept = self._graph.input_tensors if self._plan.search.keep_inputs else []
        variables = [tensor for tensor in self._expected.initial if tensor.is_variable]
        self.position = len(self.program.steps)
        for tensor in (*self._graph.output_tensors, *variables, *kept):
            home = self._runtime_home(tensor)
            try:
                self._expect(home, self._tags.final(tensor))
            except Fault as fault:
                raise VerificationError(f"After the last step the application {fault}.") from None
            if self.arenas.data[home.where].tobytes() != self._expected.values[tensor].tobytes():
                raise VerificationError(f"Tensor {quoted(tensor.name)} ends with wrong values.")

    def _expect(self, access: Extent, tags: Ints) -> None:
        wrong = self.arenas.tags[access.where] != tags
        if wrong.any():
            raise self._misread(access, tags, int(wrong.argmax()))

    def _misread(self, access: Extent, tags: Ints, position: int) -> Fault:
        address = access.address(position)
        found, writer = self.arenas.tags.item(address), self.last_writer(address, self.position)
        if writer is not None:
            action = "destroyed it" if found == POISON else "wrote {} there"
            cause = f"{self.label(writer)} {action.format(self._tags.describe(found))}"
        elif found == POISON:
            cause = "nothing has been written there"
        else:
            cause = f"that holds {self._tags.describe(found)} from the start"
        wanted = self._tags.describe(tags.item(position))
        return Fault(f"needs {wanted} at {self.arenas.place(address)}, but {cause}")

    def _part(self, step: NpuStep) -> EthosuPart:
        part = None if step.part is None else self._graph.part_order[step.part]
        if not isinstance(part, EthosuPart) or step.origin is None:
            raise Fault("does not say which box of which NPU Part it computes")
        return part

    def admit(self, step: NpuStep) -> None:
        task = self._part(step).task
        assert step.origin
        if step.operation != task.operation:
            raise Fault(f"differs from its Part in {_first_change(step.operation, task.operation)}")
        ends = zip(step.origin, step.computed, task.write.shape, strict=True)
        if any(start + size > extent for start, size, extent in ends):
            raise Fault(f"writes beyond its Part's output of {dims(task.write.shape)}")
        links = [(link.operation, link.operand is None) for link in step.chain]
        if links != [(operation, read is None) for operation, read in task.chain]:
            raise Fault("has another chain than its Part")
        self._sources = {0: (0, _input_origin(step, step.origin, task), step.ifm.shape)}
        if step.ifm2 and len(task.reads) > 1:
            is_filter = step.operation.kind is Kind.MATMUL
            find = _filter_origin if is_filter else _operand_origin
            self._sources[1] = 1, find(step, step.ifm2, task.reads[1].shape), step.ifm2.shape
        for operand, (link, (_, read)) in enumerate(zip(step.chain, task.chain, strict=True), 2):
            if link.operand and read:
                origin = _operand_origin(step, link.operand, task.reads[read].shape)
                self._sources[operand] = read, origin, link.operand.shape

    def check_input(self, step: NpuStep, operand: int, box: Extent) -> None:
        tags = self._tags.box_read_by(self._part(step), *self._sources[operand])
        wrong = self.arenas.tags[box.where] != tags
        if wrong.any() and (position := self.first_harmful(step, operand, wrong)) is not None:
            raise self._misread(box, tags, position)

    def check_table(self, step: NpuStep, stage: int, table: Extent) -> None:
        constant = self._part(step).task.table
        assert constant
        self._expect(table, self._tags.initial(constant))

    def filter_of(self, step: NpuStep, weights: list[Extent], scales: list[Extent]) -> Filter:
        home, _ = self._tags.owner(self.arenas.tags[weights[0].where][:1].sum().item())
        assert step.origin
        if not isinstance(home, Buffer):
            writer = self.last_writer(weights[0].start, self.position)
            cause = "none were put there" if writer is None else f"{self.label(writer)} wrote there"
            raise Fault(f"needs weights at {self.arenas.place(weights[0].start)}, but {cause}")
        channels = (step.origin.depth, step.computed.depth)
        key = (step.part, home.id, channels, step.block.depth, step.dataflow)
        if key not in self._slices:
            self._slices[key] = self._weight_slice(step, home)
        filter, streams = self._slices[key]
        if [access.stop - access.start for access in (*weights, *scales)] != [*map(len, streams)]:
            raise Fault(f"does not read the whole streams of the weights in buffer {home.id}")
        for access, tags in zip((*weights, *scales), streams, strict=True):
            self._expect(access, tags)
        return filter

    def _weight_slice(self, step: NpuStep, home: Buffer) -> tuple[Filter, list[Ints]]:
        assert step.part is not None and step.origin and home.encoding
        planned, owner = self._planned[step.part], self._planned[home.encoding.part]
        filter = self._expected.outcomes[self._part(step)].task.filter
        assert isinstance(planned, EthosuPart) and filter
        layout = layout_for(self._plan.device, step, planned.task, home, owner)
        streams = [self._tags.encoded(home, *extent) for extent in layout.weights + layout.scales]
        start = step.origin.depth
        return slice_filter(filter, start, start + step.computed.depth), streams

    def deliver(self, step: NpuStep, result: Array) -> tuple[Array, Ints]:
        part = self._part(step)
        assert step.origin
        outcome, box = self._expected.outcomes[part], box_of(step.origin, step.computed)
        wanted = arranged(step.operation, outcome.computed[box])
        if (result != wanted).any():
            raise Fault(f"computes other values than its Part: {describe_mismatch(result, wanted)}")
        tags = self._tags.box_written_by(part, step.origin, step.computed)
        is_exact = outcome.stored is outcome.computed
        return result if is_exact else arranged(step.operation, outcome.stored[box]), tags

    def deliver_rows(self, step: DmaStep, table: Extent, indices: Extent, rows: Extent) -> Ints:
        part = None if step.part is None else self._graph.part_order[step.part]
        if not isinstance(part, LookupPart):
            raise Fault("is not one of the model's lookups")
        sizes = [table.stop - table.start, step.destination.length]
        if sizes != [part.inputs[0].size, part.output_tensors[0].size]:
            raise Fault("does not have its table and its result whole")
        if indices.stop - indices.start > part.inputs[1].size:
            raise Fault("reads beyond its indices")
        if step.indexing is None or step.indexing.rows != part.rows:
            raise Fault(f"does not take indices of up to {part.rows - 1}")
        for access, tensor in zip((table, indices), part.inputs, strict=True):
            self._expect(access, self._tags.read_by(part, tensor)[: access.stop - access.start])
        if self.arenas.data[rows.where].tobytes() != self._expected.cpu_results[part][0].tobytes():
            raise Fault("copies other rows than its Part")
        return self._tags.written_by(part, part.output_tensors[0])

    def run_on_cpu(self, step: CpuStep, reads: list[Extent], writes: list[Extent]) -> None:
        if step == CpuStep(PAUSE, (), (), step.cycles):
            return self._lend_fast_memory()
        part = None if step.part is None else self._graph.part_order[step.part]
        if part and _is_on_cpu(part) and step.written_piece:
            return self._run_stripe(part, step, reads, writes[0])
        if not (part and _is_on_cpu(part)) or (step.source, step.macs) != (part.source, part.macs):
            raise Fault("is not one of the model's CPU operators")
        self._cpu_runs[part] += 1
        for spans, tensors in ((step.reads, part.inputs), (step.writes, part.output_tensors)):
            if [span.length for span in spans] != [tensor.size for tensor in tensors]:
                raise Fault("does not have one range of bytes for each of its tensors, whole")
            reachable = self._reachable(part)
            if any(self.arenas.memory_of(span.buffer) not in reachable for span in spans):
                raise Fault("uses a memory that is the NPU's alone")
        for access, tensor in zip(reads, part.inputs, strict=True):
            self._expect(access, self._tags.read_by(part, tensor))
        results = self._expected.cpu_results[part]
        for access, tensor, result in zip(writes, part.output_tensors, results, strict=True):
            for read, source in zip(reads, part.inputs, strict=True):
                address = self.arenas.shared_address(access, read)
                if address is not None and source is not tensor:
                    raise Fault(f"writes over its own input at {self.arenas.place(address)}")
            self.arenas.data[access.where] = raw_bytes(result)
            self.arenas.tags[access.where] = self._tags.written_by(part, tensor)
        return None

    def _lend_fast_memory(self) -> None:
        """Another model may run during a pause."""
        if self._plan.device.dedicated_sram:
            start = self.arenas.bases[Memory.SRAM]
            self.arenas.poison(Extent(start, start + self.program.extent_bytes(Memory.SRAM)))

    def _reachable(self, part: Part) -> set[Memory]:
        streams = [Memory.STREAM] * isinstance(part, RowCopy)
        resources = [Memory.IO] * any(map(is_resource, (*part.inputs, *part.output_tensors)))
        return {self._plan.device.arena, self._runtime, Memory.FLASH, *streams, *resources}

    def _run_stripe(self, part: Part, step: CpuStep, reads: list[Extent], write: Extent) -> None:
        check_pieces(part, step)
        self._striped.add(part)
        memories = [self.arenas.memory_of(piece.place.buffer) for piece in step.pieces]
        if {*memories} - self._reachable(part):
            raise Fault("uses a memory that is the NPU's alone")
        check_writable(memories[-1])
        for access, piece, tensor in zip(reads, step.read_pieces, part.inputs, strict=True):
            self._expect(access, bytes_in(piece, tensor, self._tags.read_by(part, tensor)))
            if (address := self.arenas.shared_address(write, access)) is not None:
                raise Fault(f"writes over its own input at {self.arenas.place(address)}")
        written = partial(bytes_in, step.pieces[-1], part.output_tensors[0])
        self.arenas.data[write.where] = written(raw_bytes(self._expected.cpu_results[part][0]))
        self.arenas.tags[write.where] = written(self._tags.written_by(part, part.output_tensors[0]))


def _is_on_cpu(part: Part) -> bool:
    return not part.in_line and not isinstance(part, EthosuPart | LookupPart)


def _first_change(found: Operation, wanted: Operation) -> str:
    field = next(f for f in found.__struct_fields__ if getattr(found, f) != getattr(wanted, f))
    return f"{field}: {getattr(found, field)}, not {getattr(wanted, field)}"


def _input_origin(step: NpuStep, origin: Shape, task: NpuTask) -> Shape:
    """Where the step's input starts within its Part's, given that its window is right."""
    whole, (top, left, bottom, right) = task.reads[0].shape, step.padding
    if task.operation.resampling:
        y, x = _resized_origin(step, origin, task)
        return Shape(y, x, origin.depth)
    rows, columns = axes_of(task.operation, task.padding)
    (height, width, _), zeros = step.computed, task.operation.upscale is Upscale.ZEROS
    y = _start("rows", rows, origin.height, height, (top, bottom), whole.height, zeros)
    x = _start("columns", columns, origin.width, width, (left, right), whole.width, zeros)
    if task.operation.kind not in READS_ALL_CHANNELS:
        return Shape(y, x, origin.depth)
    if step.ifm.shape.depth != whole.depth:
        raise Fault(f"reads {step.ifm.shape.depth} of its input's {whole.depth} channels")
    return Shape(y, x, 0)


def _resized_origin(step: NpuStep, origin: Shape, task: NpuTask) -> Iterator[int]:
    """A step that stops short of what it samples repeats its edge, which its values will show."""
    for index, axis in enumerate(axes_of(task.operation, NO_PADDING)):
        place = origin[index] * axis.stride - task.padding[index]
        start, spare = divmod(place - step.phase[index], axis.factor)
        if spare or not 0 <= start <= task.reads[0].shape[index] - step.ifm.shape[index]:
            raise Fault("does not resize from its Part's phase, within its input")
        yield start


def _start(
    what: str, axis: Axis, first: int, count: int, pads: tuple[int, int], extent: int, zeros: bool
) -> int:
    low, high = axis.reach(first, first + count)
    start, stop = max(low, 0), min(high, extent * axis.factor)
    # Padding may stand for one of the zeros that upscaling inserts at odd positions.
    starts = (start, start + (zeros and start % 2))
    stops = (stop, stop - (zeros and stop % 2 == 0))
    if low + pads[0] not in starts or high - pads[1] not in stops:
        raise Fault(
            f"pads its {what} by {pads[0]} and {pads[1]}; its windows reach {start - low} and "
            f"{high - stop} beyond the input"
        )
    if (low + pads[0]) % axis.factor:
        raise Fault(f"starts its {what} in the middle of an upscaled pair")
    return (low + pads[0]) // axis.factor


def _filter_origin(step: NpuStep, operand: FeatureMap, whole: Shape) -> Shape:
    assert step.origin
    return Shape(step.origin.height if whole.height > 1 else 0, step.origin.depth, 0)


def _operand_origin(step: NpuStep, operand: FeatureMap, whole: Shape) -> Shape:
    assert step.origin
    shape = Shape(*(min(n, extent) for n, extent in zip(step.computed, whole, strict=True)))
    if operand.shape != shape:
        raise Fault(f"declares a second input of {dims(operand.shape)}, not {dims(shape)}")
    return Shape(*(n if extent > 1 else 0 for n, extent in zip(step.origin, whole, strict=True)))
