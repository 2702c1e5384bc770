"""Quantised layers as ordinary TE, with TFLite's exact integer arithmetic."""

from cascader.optional import require_installed

require_installed("tvm")

from cascader.builders.model import Model  # noqa: E402

__all__ = ["Model"]
