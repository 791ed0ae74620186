"""Exporting one step of an actor as an ONNX model or a ``torch.export`` program."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful._options import import_extra
from sb3_stateful.envs.normalization import trained_statistics
from sb3_stateful.export.check import Run, check_against_predict, random_inputs
from sb3_stateful.export.statistics import Normalization, check_normalization, is_team, normalizer_of
from sb3_stateful.export.step import OUTPUT_NAMES, Step
from sb3_stateful.networks.actor import Actor, Model, actor_of, frozen_copy


def export_onnx(
    model: Model, path: PathOrFile, *, vec_normalize: Normalization = None, agent: str | None = None
) -> None:
    """Write one step of the deterministic actor, for any batch size, as one ONNX file.

    Its inputs are ``obs`` (one per key for a Dict), ``episode_start`` (bool ``[B]``), ``state`` (float32
    ``[B, S]``) and, if the model uses masks that are not in the observation, ``action_mask`` (bool).
    Its outputs are ``action`` and ``next_state``. Nothing is written unless the file agrees with ``predict``.

    :param model: A model, or its policy.
    :param path: Where to write. A path without a suffix gets ``.onnx``.
    :param vec_normalize: The ``VecNormalize`` whose statistics go inside the file, which then takes raw
        observations. Without one it takes what ``predict`` takes; ``False`` says that this is meant.
        A team's or an off-policy model's own statistics go in unless this is ``False``.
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
    serialize: Callable[[torch.export.ExportedProgram, Step], tuple[bytes, Run]],
) -> None:
    check_normalization(vec_normalize)
    step = Step(*_copy_of_actor(model, agent, vec_normalize))
    if vec_normalize is None and not is_team(model):
        _warn_if_trained_normalized(model)
    content, run = serialize(step.traced(random_inputs(step, 7, np.random.default_rng(0))), step)
    untouched_by_tracing, _ = _copy_of_actor(model, agent, vec_normalize)
    check_against_predict(run, step, untouched_by_tracing)
    with atomic_write(path, suffix) as file:
        file.write(content)


def _copy_of_actor(model: Model, agent: Any, vec_normalize: Normalization) -> tuple[Actor, VecNormalize | None]:
    """The actor, and the wrapper whose statistics are still to be applied to its observations."""
    if is_team(model):  # A team's statistics are over the joint observation, so only its policy can share them out.
        return frozen_copy(model).as_actor(agent, normalizer_of(model, vec_normalize, model.observation_space)), None
    return actor_of(frozen_copy(model), agent), vec_normalize or None


def _warn_if_trained_normalized(model: Model) -> None:
    if trained_statistics(model) is not None:
        warnings.warn(
            "This model was trained under VecNormalize, whose statistics the file will not hold. Pass "
            "vec_normalize=<that wrapper> to include them, or vec_normalize=False to do without.",
            stacklevel=4,
        )


def _as_onnx(program: torch.export.ExportedProgram, step: Step) -> tuple[bytes, Run]:
    import onnxruntime

    with _without_exporter_chatter():
        converted = torch.onnx.export(
            program, input_names=step.input_names, output_names=OUTPUT_NAMES, opset_version=18, verbose=False
        )
    assert converted is not None
    graph = converted.model.graph
    for value in [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        if value.name in step.input_names:  # A value is named for its operation, and a Dict's key may be "view".
            value.name = f"{value.name}/result"
    proto = converted.model_proto
    del proto.graph.value_info[:]  # Runtimes infer these shapes, which use the exporter's name for the batch.
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for part in (proto.graph, *proto.graph.node):
        del part.metadata_props[:]  # These notes for debugging the exporter often outweigh the weights.
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda inputs: session.run(OUTPUT_NAMES, dict(zip(step.input_names, inputs, strict=True)))


@contextlib.contextmanager
def _without_exporter_chatter() -> Iterator[None]:
    """The ONNX exporter reports its own deprecations, operators that it has no use for, and steps that it skips."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings(action="ignore", category=FutureWarning):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _as_torch(program: torch.export.ExportedProgram, step: Step) -> tuple[bytes, Run]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds local paths and source code.
    file = io.BytesIO()
    torch.export.save(program, file)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in module(*map(torch.tensor, inputs))]

    return file.getvalue(), run
