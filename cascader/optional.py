"""The packages that have no build for some machines, and that only some work needs."""

from importlib import import_module

from cascader.errors import InputError

_PURPOSES = {
    "tvm": ("TVM", "apache-tvm", "`.te` models and the kernels need it"),
    "ai_edge_litert": ("LiteRT", "ai-edge-litert", "a `.tflite` is written with its schema"),
}


class NotInstalledError(InputError, ImportError):
    """The work needs a package that is not installed."""


def require_installed(module: str) -> None:
    try:
        import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        title, package, purpose = _PURPOSES[module]
        raise NotInstalledError(
            f"{title} is not installed, and {purpose}. It comes with Cascader wherever {package} "
            "has a build: Linux, Windows on x86-64, and Macs with Apple silicon."
        ) from None
