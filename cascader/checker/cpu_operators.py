"""Computes what a compiled model leaves to the CPU, with the runtime that gave the reference."""

import math

import numpy as np

from cascader.containers.compiled import CompiledModel
from cascader.errors import VerificationError
from cascader.frontends.front_end import NoReference, Reference, Tensors
from cascader.frontends.tflite.reference import RUNTIMES
from cascader.isolation import Child, ChildFailed


class CpuOperators:
    """Tensors are known by their indices in the compiled model.

    A runtime runs all the CPU's operators at once. It is told to expect the reference's values of
    the NPU, and so runs again only after the NPU has given it something else. Without a reference
    it gives no results. Functions in generated C are taken to give the reference's.
    """

    def __init__(self, compiled: CompiledModel, is_stateful: bool) -> None:
        self._compiled, self._is_stateful = compiled, is_stateful
        self._child: Child | None = None
        self._assumed: Tensors = {}
        self._values: Tensors = {}
        self._inner: Child | None = None  # for the operators of loops and conditions

    @property
    def can_run_inner(self) -> bool:
        return self._inner is not None

    def expect(self, reference: Reference, twins: Tensors) -> None:
        """Begin an inference, given the values that `reference` has for the model's tensors."""
        compiled = self._compiled
        if compiled.calls_functions:
            self._values = twins
            return
        streams = [n for n, each in enumerate(compiled.operators) if each.on_npu or each.called]
        runtime = next((kind for kind in RUNTIMES if kind.name == reference.name), None)
        if runtime and not self._child:
            data = compiled.data
            if compiled.callees:
                from cascader.checker.inner_operators import InnerOperators

                inner = InnerOperators(compiled, runtime)
                data, self._inner = inner.first_subgraph(), Child(inner.run, reference.allowance)
            self._child = Child(runtime(data, streams).run, reference.allowance)
        given = {*compiled.inputs, *(i for n in streams for i in compiled.operators[n].outputs)}
        shapes = {index: compiled.tensors[index].shape for index in given & twins.keys()}
        self._assumed = {
            index: twins[index].reshape(shape)
            for index, shape in shapes.items()
            if twins[index].size == math.prod(shape)
        }
        try:
            self._values = self._call(self._assumed, keep=False)
        except NoReference as error:
            cause = f"the compiled model's CPU operators do not run, since {error}"
            # Zeros that stand in may be to blame, or Vela's commands in another subgraph.
            if self._assumed.keys() != given or not compiled.is_sealed:
                raise NoReference(cause) from None
            raise VerificationError(f"The original model runs, but {cause}.") from None

    def preview(self, given: Tensors) -> Tensors:
        """The operators' results, given the inputs and what the NPU has written so far."""
        if self._child and not all(
            np.array_equal(given[i], self._assumed.get(i, ())) for i in given
        ):
            self._assumed = {**self._assumed, **given}
            self._values = self._call(self._assumed, keep=False)
        return self._values

    def run_inner(self, number: int, given: Tensors) -> Tensors:
        """The results of one operator of a callee."""
        return _answer(self._inner, number, given)

    def finish(self, given: Tensors) -> None:
        """End the inference, after which variables keep their values."""
        if self._is_stateful:
            self._call(given, keep=True)

    def close(self) -> None:
        for child in filter(None, (self._child, self._inner)):
            child.close()
        self._child, self._inner, self._values = None, None, {}

    def _call(self, given: Tensors, keep: bool) -> Tensors:
        return _answer(self._child, given, keep)


def _answer(child: Child | None, *arguments: object) -> Tensors:
    if not child:
        return {}
    try:
        child.start(*arguments)
        values: Tensors = child.result()
    except ChildFailed as error:
        raise NoReference(f"the run of the CPU's operators {error}") from None
    return values
