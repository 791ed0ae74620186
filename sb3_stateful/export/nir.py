"""Exporting a spiking actor as a graph in the Neuromorphic Intermediate Representation."""

import io

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful._options import import_extra, warn_of_no_effect
from sb3_stateful._values import flag, is_none
from sb3_stateful.networks.actor import Model, Normalization, actor_of


def export_nir(
    model: Model,
    path: PathOrFile,
    *,
    agent: str | None = None,
    target: str | None = None,
    whole: bool | None = None,
    vec_normalize: Normalization = None,
) -> None:
    """Write a spiking actor as a NIR graph. An option that NIR would change is refused by name.

    :param model: A model with a spiking actor, or its policy.
    :param path: Where to write. A path without a suffix gets ``.nir``.
    :param agent: For a team, whose actor to write.
    :param target: ``"snntorch"``, ``"norse"`` or ``"sinabs"``, for a graph that this simulator runs as we do. Without
        it, the graph follows NIR's own equations.
    :param whole: Whether the graph goes from the raw observation to the action values, as by default for a ``target``.
        If not, it goes from the encoder's output to the last spikes.
    :param vec_normalize: With ``whole``, the ``VecNormalize`` whose statistics go inside the file, or ``False`` for
        none. By default they are those that the model was trained under.
    """
    nir = import_extra("nir", "nir")
    from sb3_stateful.export.nir_graph import graph_of  # These need that extra.
    from sb3_stateful.export.nir_targets import TARGETS

    if not is_none(target) and str(target).lower() not in TARGETS:
        raise ValueError(f"target must be None or one of {list(TARGETS)}, but got {target!r}.")
    simulator = TARGETS.get(str(target).lower())
    whole = simulator is not None if is_none(whole) else flag("whole", whole)
    if vec_normalize and not whole:
        warn_of_no_effect("vec_normalize", "without whole=True the graph starts after the encoder")
    content = io.BytesIO()
    nir.write(content, graph_of(actor_of(model, agent, vec_normalize if whole else False), whole, simulator))
    with atomic_write(path, "nir") as file:
        file.write(content.getvalue())
