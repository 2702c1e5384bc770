"""What a user can ask of the readers and of the search. A plan file records both.

Each option is declared once, on its field: see `option_forms`. Those of the device are on
`DeviceChoice`, and the limits on `Limits`.
"""

from enum import IntEnum
from typing import Annotated, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from cascader import option_forms as forms
from cascader.option_forms import Flag

# Each change to how layers become Parts has a name, by which tests and benchmarks switch it off.
REWRITES: tuple[str, ...] = (
    "u85",  # the U85's own products, resizes, transposes, comparisons and curves
    "tiled-transposes",  # on the MAC array
    "folded-strides",  # a stride above 3 as deeper pixels
    "stacked-rows",  # of a thin input, into channels
    "batched-products",  # of two feature maps, several rows at a time
    "packed-pixels",  # into the channels of a narrow operation
    "midpoint-resizes",  # bilinear, by repeated doubling
    "ranked-arg-max",
    "tall-softmax",  # one row of scores for each row of the map
    "subpixel-convolutions",  # for transposed ones
    "copied-skips",  # into a concatenation that is completed much later
    "recomputed-skips",
    "split-gates",  # a dense layer whose features are only read in pieces
    "banded-dense",  # on a flattened map, a band of rows at a time
    "cancelled-transposes",
    "fusion-through-joins",  # a function of a concatenation joins the producers of its pieces
    "tables",  # for a function of 8 bits that several layers spell out
    "own-variables",  # resource variables lie in the plan, and the NPU copies them
    "evaluated-constants",  # a dense or elementwise layer that reads nothing else
    "folded-gathers",  # of channels, into the weights before or after
    "dead-channels",  # that are constant, or that nothing reads
    "shifted-products",  # a rescale to int32 by a small multiplier, in one operation
    "row-pools",  # a global pool takes each row first
    "subgraphs",  # those of WHILE and IF are planned with the first
)


class Leanness(IntEnum):
    """How far a graph trades cycles for SRAM. Each includes those before it."""

    FASTEST = 0
    SKIPS_COPIED = 1
    LEAN_FORMS = 2  # of single layers
    RESTRUCTURED = 3


_TENSORS = forms.words("NAME")
ENDS = ("inputs", "outputs", "integer_io")  # the options that change what a model exchanges


class ReadOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """How a model file becomes a graph."""

    constants: Annotated[
        str | None, Flag("Values for a .te's constants.", forms.path("FILE.npz"))
    ] = None
    # Pairs of an input's name and its shape. An empty name stands for the only input.
    input_shapes: Annotated[
        tuple[tuple[str, tuple[int, ...]], ...],
        Flag(
            "Settle an input's dynamic axes, or try another resolution.",
            forms.SHAPES,
            ("--input-shape",),
        ),
    ] = ()
    inputs: Annotated[
        tuple[str, ...], Flag("Cut the model, so that it starts at these tensors.", _TENSORS)
    ] = ()
    outputs: Annotated[
        tuple[str, ...], Flag("Cut the model, so that it ends at these tensors.", _TENSORS)
    ] = ()
    ignore_ops: Annotated[
        tuple[str, ...], Flag("Leave these operators to the CPU.", forms.words("OP"))
    ] = ()
    own_kernels: Annotated[
        tuple[str, ...],
        Flag("The firmware brings its own kernels for these operators.", forms.words("OP")),
    ] = ()
    assume_int8: Annotated[bool, Flag("Plan a float model as if it were quantised.")] = False
    assumed_compression: Annotated[
        float,
        Flag("Encoded bytes per weight, for constants without values. Default: 1.", forms.ratio(4)),
    ] = 1.0
    strict: Annotated[bool, Flag("Fail if any operator falls back to the CPU.")] = False
    exact_only: Annotated[bool, Flag("Leave to the CPU what the NPU would only approximate.")] = (
        False
    )
    allow_unproven: bool = False  # rules may use what Arm's compilers never emit
    rewrites: tuple[str, ...] = REWRITES
    integer_io: Annotated[
        bool,
        Flag("Drop the QUANTIZE after a float input and the DEQUANTIZE before a float output."),
    ] = False
    for_generated_c: bool = False  # so no interpreter keeps variables; the planner sets it
    leanness: int = 0  # a `Leanness`; the planner tries each, and a plan records its own

    @property
    def is_cut(self) -> bool:
        return bool(self.inputs or self.outputs)

    def without_rewrite(self, name: str) -> "ReadOptions":
        return replace(self, rewrites=tuple(each for each in self.rewrites if each != name))


Technique = Literal[
    "forks", "overlap", "in-place", "tiles", "depth-slices", "layouts", "reorder", "prefetch",
    "dead-channels",
]  # fmt: skip
BufferChoice = Literal["auto", "rolling", "recompute"]
CopFormat = Literal["COP1", "COP2"]
Goal = Literal["performance", "balanced", "size"]
MOST_EFFORT = 3
FORMAT = forms.one_of("format", Literal["tflite", "raw", "c"])  # the containers that are files


class Objective(Struct, frozen=True):
    """Which of the plans within the limits is wanted."""

    optimise: Annotated[
        Goal,
        Flag(
            "Pick the fastest plan within the limits (the default), the smallest within 5% of that"
            " in time and flash, or the smallest.",
            forms.one_of("goal", Goal),
            ("--optimise", "--optimize"),
        ),
    ] = "performance"


class SearchOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """Which schedules the search may consider."""

    buffer_mode: Annotated[
        BufferChoice,
        Flag(
            "Keep the rows that stripes share, or compute them again. Default: whichever pays.",
            forms.one_of("buffer mode", BufferChoice),
        ),
    ] = "auto"
    cascade: Annotated[
        bool,
        Flag(
            "Run one operator at a time.",
            spellings=("--no-cascade",),
            keywords={"cascade": forms.SWITCH},
        ),
    ] = True
    separate_io_regions: Annotated[
        bool, Flag("Keep the model's inputs and outputs apart from the plan.")
    ] = False
    cop_format: Annotated[
        CopFormat,
        Flag(
            "The driver's payload. Linux needs COP2 with --separate-io-regions. Default: COP1.",
            forms.one_of("payload format", CopFormat),
        ),
    ] = "COP1"
    keep_inputs: Annotated[bool, Flag("Never write over the model's inputs.")] = False
    effort: Annotated[
        int, Flag("Search more widely, and for longer. Default: 1.", forms.count(1, MOST_EFFORT))
    ] = 1
    without: Annotated[
        tuple[Technique, ...],
        Flag(
            f"Switch off any of: {', '.join(get_args(Technique))}.",
            forms.some_of("technique", Technique),
        ),
    ] = ()
    allow_unproven: Annotated[
        bool, Flag("Admit steps that Arm's compilers never emit, and name those used.")
    ] = False
    stream_input: Annotated[
        bool, Flag("Take the input from a callback, a few rows at a time. For generated C.")
    ] = False
    stream_output: Annotated[bool, Flag("Hand the output to a callback likewise.")] = False
    resident_weights: Annotated[
        bool, Flag("Keep weights in spare SRAM from one inference to the next. For generated C.")
    ] = False
    max_call_seconds: Annotated[
        float | None,
        Flag(
            "Let no call of the driver take longer, such as 5ms. For generated C.",
            forms.TIME,
            ("--max-call",),
            {"max_call_seconds": forms.SECONDS},
        ),
    ] = None
    # As in Vela's files, which then give wrong results if the driver has no fast memory.
    overlay_fast_memory: bool = False
    # With dedicated SRAM, it holds every tensor that it may, whether or not that saves cycles.
    fills_fast_memory: bool = False

    @property
    def packs_operands(self) -> bool:
        """Whether each call of the NPU has its inputs in one region, and its outputs in another."""
        return self.separate_io_regions and self.cop_format == "COP2"

    @property
    def flags_for_c(self) -> list[str]:
        """Those given that no interpreter can honour."""
        names = ("stream_input", "stream_output", "resident_weights")
        flags = [f"--{name.replace('_', '-')}" for name in names if getattr(self, name)]
        return flags + ["--max-call"] * (self.max_call_seconds is not None)
