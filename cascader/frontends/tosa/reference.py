"""Runs a model in the TOSA reference model, which the extra `tosa` installs."""

from collections.abc import Sequence

from cascader.frontends.front_end import NoReference, Tensors
from cascader.frontends.tosa.editing import with_names
from cascader.frontends.tosa.model import OUTPUTS_SLOT, TosaModel

NAME = "the TOSA reference model"


def run_reference(model: TosaModel, wanted: Sequence[int], inputs: Tensors) -> Tensors:
    """The values of the tensors `wanted`, which need not be the model's outputs."""
    try:
        import tosa_reference_model as reference
    except ImportError:
        raise NoReference(
            f"{NAME} is not installed: in Cascader's folder, pip install '.[tosa]'"
        ) from None
    if any(model.tensors[index].type == "int48" for index in (*model.inputs, *model.outputs)):
        raise NoReference(f"{NAME} cannot take or give a tensor of 48 bits")
    wanted = [index for index in wanted if model.tensors[index].type != "int48"]
    data = with_names(model.data, OUTPUTS_SLOT, [model.tensors[index].name for index in wanted])
    results, status = reference.run(data, [inputs[index] for index in model.inputs])
    if status == reference.GraphStatus.TOSA_UNPREDICTABLE:
        raise NoReference(f"{NAME} calls the result unpredictable: the model itself overflows")
    if status != reference.GraphStatus.TOSA_VALID:
        raise NoReference(f"{NAME} finds the file in error")
    return dict(zip(wanted, results, strict=True))
