"""The passes from a model's layers to the Parts that a device runs, for every format.

docs/rewrites.md says what each gains. One with a name runs only if `ReadOptions.rewrites` has it.
"""

from collections.abc import Callable

from msgspec.structs import replace

from cascader.device.description import Device
from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.ends import cut_to_suggest
from cascader.graph.layer import Network
from cascader.graph.part import CpuPart, Part
from cascader.legalize.building.draft import Draft
from cascader.legalize.fusing.attention import join_products
from cascader.legalize.fusing.chains import form_chains
from cascader.legalize.fusing.fusion import fuse_activations
from cascader.legalize.fusing.packing import pack_pixels
from cascader.legalize.fusing.stand_ins import replace_stand_ins
from cascader.legalize.fusing.views import LegalLayer, share_memory
from cascader.legalize.rewrites.axis_order import cancel_transposes
from cascader.legalize.rewrites.banding import band_dense_layers
from cascader.legalize.rewrites.dead_channels.narrowing import drop_dead_channels
from cascader.legalize.rewrites.floats import assume_int8, float_notes
from cascader.legalize.rewrites.folding import evaluate_constants, fold_constants
from cascader.legalize.rewrites.gates import split_gates
from cascader.legalize.rewrites.gathers import fold_gathers
from cascader.legalize.rewrites.lookups import absorb_reshapes
from cascader.legalize.rewrites.products import dense_for_pixels, take_adjoints
from cascader.legalize.rewrites.rescales import fold_rescales
from cascader.legalize.rewrites.skips import recompute_skips, skips_to_copy
from cascader.legalize.rewrites.tabulating import tabulate
from cascader.operators.flow import INNER_JUNCTION_OPS
from cascader.options import Leanness, ReadOptions

_LISTED_FAULTS = 5


def _find_cpu_layers(draft: Draft) -> None:
    if draft.network.has_cpu:
        draft.place()


LAYER_PASSES: tuple[tuple[Callable[[Draft], None], str | None], ...] = (
    (fold_constants, None),
    (evaluate_constants, "evaluated-constants"),
    (_find_cpu_layers, None),
    (fold_rescales, None),
    (dense_for_pixels, None),
    (cancel_transposes, "cancelled-transposes"),
    (fold_rescales, None),  # without the transposes, more stand next to their operations
    (tabulate, "tables"),
    (fold_gathers, "folded-gathers"),
    (take_adjoints, "cancelled-transposes"),
    (absorb_reshapes, None),
    (Draft.place, None),
    (drop_dead_channels, "dead-channels"),
    (recompute_skips, "recomputed-skips"),
    (split_gates, "split-gates"),
    (band_dense_layers, "banded-dense"),
)


def legalize(network: Network, device: Device, options: ReadOptions) -> CascaderGraph:
    """The graph of `network`, whose tensors it takes over.

    The model's inputs and outputs, its variables and the tensors of CPU Parts are never views.
    """
    network = assume_int8(network) if options.assume_int8 else network
    if any(layer.unfolded or layer.op in INNER_JUNCTION_OPS for layer in network.layers):
        parts, drafts = _block_by_block(network, device, options)
    else:
        drafts = [rewritten(network, device, options)]
        parts, network = _parts(drafts[0]), drafts[0].network
    graph = CascaderGraph(
        network.inputs,
        network.outputs,
        parts=parts,
        notes=(*float_notes([layer for each in drafts for layer in each.layers]), *network.notes),
        leaner=min((each.leaner for each in drafts if each.leaner is not None), default=None),
        dropped=[channels for each in drafts for channels in each.dropped],
    )
    if options.strict:
        _refuse_cpu_parts(graph, "--strict allows no CPU operator, but found:")
    if not network.has_cpu:
        npu = device.npu.name
        _refuse_cpu_parts(graph, f"A TOSA model has no CPU to fall back on, and {npu} cannot run:")
    return graph


def _block_by_block(
    network: Network, device: Device, options: ReadOptions
) -> tuple[list[Part], list[Draft]]:
    from cascader.legalize.building.blocks import blocks_of, junction_part

    # The NPU takes the variables over in all blocks or in none.
    layers = Draft(network, device, options).with_own_variables(network.layers)
    options = options.without_rewrite("own-variables")
    parts: list[Part] = []
    drafts: list[Draft] = []
    for piece in blocks_of(replace(network, layers=tuple(layers)), device, options):
        if isinstance(piece, Network):
            drafts.append(rewritten(piece, device, options))
            parts += _parts(drafts[-1])
        else:
            parts.append(junction_part(piece, device, has_cpu=network.has_cpu))
    return parts, drafts


def rewritten(network: Network, device: Device, options: ReadOptions) -> Draft:
    draft = Draft(network, device, options)
    for run, name in LAYER_PASSES:
        if name is None or name in options.rewrites:
            run(draft)
    return draft


def _parts(draft: Draft) -> list[Part]:
    """The passes over Parts."""
    device, admission, rewrites = draft.device, draft.admission, draft.options.rewrites
    boundary = (*draft.network.inputs, *draft.network.outputs)
    apart = skips_to_copy(draft) if "copied-skips" in rewrites else ()
    legal = [LegalLayer(builder.layer, builder.commit()) for builder in draft.builders]
    legal = fuse_activations(legal, boundary, admission, "fusion-through-joins" in rewrites)
    parts = share_memory(legal, boundary, admission, apart)
    parts = join_products(parts)
    if device.npu.traits.most_links and "u85" in rewrites:
        parts = form_chains(parts, boundary, device, admission)
    is_lean = draft.options.leanness >= Leanness.LEAN_FORMS
    packs = "packed-pixels" in rewrites and pack_pixels(parts, boundary, admission, is_lean)
    if packs or any(builder.has_lean_form for builder in draft.builders):
        draft.offered.add(Leanness.LEAN_FORMS)
    return replace_stand_ins(parts, draft.layers)


def _refuse_cpu_parts(graph: CascaderGraph, heading: str) -> None:
    parts = (part for part in graph.part_order if part.op not in INNER_JUNCTION_OPS)
    faults = [f"{p.layer} ({p.op}): {p.reason}" for p in parts if isinstance(p, CpuPart)]
    if faults:
        more = len(faults) - _LISTED_FAULTS
        listed = faults[:_LISTED_FAULTS] + ([f"and {more} more"] if more > 0 else [])
        raise InputError("\n  ".join([heading, *listed]) + cut_to_suggest(graph, "\n"))
