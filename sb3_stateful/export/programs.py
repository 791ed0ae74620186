"""Exporting one step of an actor as an ONNX model or a ``torch.export`` program."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch.export import ExportedProgram

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful._options import import_extra
from sb3_stateful.export.check import Run, check_against_predict, random_inputs
from sb3_stateful.export.step import Step
from sb3_stateful.export.tracing import trace
from sb3_stateful.networks.actor import Model, Normalization, actor_of


def export_onnx(
    model: Model, path: PathOrFile, *, vec_normalize: Normalization = None, agent: str | None = None
) -> None:
    """Write one step of the deterministic actor, for any batch size, as one ONNX file.

    Its inputs are ``obs`` (one per key for a Dict), ``episode_start`` (bool ``[B]``), ``state`` (float32
    ``[B, S]``) and, if the model uses masks that are not in the observation, ``action_mask`` (bool).
    Its outputs are ``action`` and ``next_state``. An action with parts has names such as ``action/job`` and
    ``action_mask/job`` instead. Nothing is written unless the file agrees with ``predict``.

    :param model: A model, or its policy together with ``vec_normalize``.
    :param path: Where to write. A path without a suffix gets ``.onnx``.
    :param vec_normalize: The ``VecNormalize`` whose statistics go inside the file, which then takes raw observations,
        or ``False`` for none. By default they are those that the model was trained under.
    :param agent: For a team, whose actor to write.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    _export(model, path, vec_normalize, agent, "onnx", _as_onnx)


def export_torch(
    model: Model, path: PathOrFile, *, vec_normalize: Normalization = None, agent: str | None = None
) -> None:
    """Write what :func:`export_onnx` does as a program that ``torch.export.load(path).module()`` opens.

    :param path: Where to write. A path without a suffix gets ``.pt2``.
    """
    _export(model, path, vec_normalize, agent, "pt2", _as_torch)


def _export(
    model: Model,
    path: PathOrFile,
    vec_normalize: Normalization,
    agent: str | None,
    suffix: str,
    serialize: Callable[[ExportedProgram, Step], tuple[bytes, Run]],
) -> None:
    step = Step(actor_of(model, agent, vec_normalize))
    try:
        program = trace(step, tuple(random_inputs(step, 7, np.random.default_rng(0)).values()))
    except Exception as error:
        raise ValueError(
            f"torch.export could not trace this actor, whose core is {type(step.actor.core).__name__}. A core or a "
            "features extractor must be made of torch operations that do not depend on a tensor's values "
            "(`if x > 0`, `.item()`, `.numpy()`). The error above says where."
        ) from error
    content, run = serialize(program, step)
    untouched_by_tracing = Step(actor_of(model, agent, vec_normalize))
    check_against_predict(run, untouched_by_tracing)
    with atomic_write(path, suffix) as file:
        file.write(content)


def _as_onnx(program: ExportedProgram, step: Step) -> tuple[bytes, Run]:
    import onnxruntime

    input_names = step.input_names

    # The exporter reports its own deprecations, operators that it has no use for, and steps that it skips.
    with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore", category=FutureWarning):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        converted = torch.onnx.export(
            program, input_names=input_names, output_names=step.output_names, opset_version=18, verbose=False
        )
    assert converted is not None
    graph = converted.model.graph
    for value in [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        if value.name in input_names:  # A value is named for its operation, and a Dict's key may be "view".
            value.name = f"{value.name}/result"
    proto = converted.model_proto
    del proto.graph.value_info[:]  # Runtimes infer these shapes, which use the exporter's name for the batch.
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for part in (proto.graph, *proto.graph.node):
        del part.metadata_props[:]  # These notes for debugging the exporter often outweigh the weights.
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda *inputs: session.run(None, dict(zip(input_names, map(np.asarray, inputs), strict=True)))


def _as_torch(program: ExportedProgram, step: Step) -> tuple[bytes, Run]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds local paths and source code.
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()
