"""Reads .te files and graphs of TE tensors."""

from cascader.optional import require_installed

require_installed("tvm")
