"""Plans how a neural network runs on an Arm Ethos-U NPU.

Names are imported on first use, so that `cascader --help` and `.tflite` models never pay for TVM.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cascader.version import __version__ as __version__

if TYPE_CHECKING:
    from cascader.api import calibrate as calibrate
    from cascader.api import compare as compare
    from cascader.api import compile as compile
    from cascader.api import inspect as inspect
    from cascader.api import plan as plan
    from cascader.api import probe as probe
    from cascader.api import profile as profile
    from cascader.api import verify as verify
    from cascader.application.document import ApplicationPlan as ApplicationPlan
    from cascader.commands.planning import Planner as Planner
    from cascader.commands.sweeping import sweep as sweep
    from cascader.device.config import EthosuDeviceConfig as EthosuDeviceConfig
    from cascader.errors import CascaderError as CascaderError
    from cascader.errors import InputError as InputError
    from cascader.errors import LimitError as LimitError
    from cascader.errors import VerificationError as VerificationError
    from cascader.frontends.te.graph import TEGraph as TEGraph
    from cascader.frontends.te.graph import create_cascader_graph as create_cascader_graph
    from cascader.graph.cascader_graph import CascaderGraph as CascaderGraph
    from cascader.graph.part import CpuPart as CpuPart
    from cascader.graph.part import EthosuPart as EthosuPart
    from cascader.graph.part import InlinePart as InlinePart
    from cascader.graph.part import Part as Part
    from cascader.graph.part import TESubgraph as TESubgraph
    from cascader.graph.performance import BlockConfig as BlockConfig
    from cascader.graph.performance import BufferMode as BufferMode
    from cascader.graph.performance import PerformanceInfo as PerformanceInfo
    from cascader.graph.stripes import Propagator as Propagator
    from cascader.graph.stripes import StripeConfig as StripeConfig
    from cascader.graph.tensor import Tensor as Tensor
    from cascader.matchers import register_matcher as register_matcher
    from cascader.program.plan_file import Plan as Plan

_HOMES = {
    "cascader.errors": ("CascaderError", "InputError", "LimitError", "VerificationError"),
    "cascader.device.config": ("EthosuDeviceConfig",),
    "cascader.graph.tensor": ("Tensor",),
    "cascader.graph.stripes": ("Propagator", "StripeConfig"),
    "cascader.graph.performance": ("BlockConfig", "BufferMode", "PerformanceInfo"),
    "cascader.graph.part": ("CpuPart", "EthosuPart", "InlinePart", "Part", "TESubgraph"),
    "cascader.graph.cascader_graph": ("CascaderGraph",),
    "cascader.frontends.te.graph": ("TEGraph", "create_cascader_graph"),
    "cascader.matchers": ("register_matcher",),
    "cascader.program.plan_file": ("Plan",),
    "cascader.commands.planning": ("Planner",),
    "cascader.api": (
        "verify",
        "calibrate",
        "compare",
        "compile",
        "inspect",
        "plan",
        "probe",
        "profile",
    ),
    "cascader.application.document": ("ApplicationPlan",),
    "cascader.commands.sweeping": ("sweep",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in ("kernels", "registry"):
        return import_module(f"cascader.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'cascader' has no attribute {name!r}")
    return getattr(import_module(_HOME_OF[name]), name)
