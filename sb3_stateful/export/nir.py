"""Exporting a spiking actor as a graph in the Neuromorphic Intermediate Representation."""

import io

from sb3_stateful._files import PathOrFile, atomic_write
from sb3_stateful._options import import_extra, warn_of_no_effect
from sb3_stateful._values import flag
from sb3_stateful.networks.actor import Model, Normalization, actor_of


def export_nir(
    model: Model,
    path: PathOrFile,
    *,
    agent: str | None = None,
    whole: bool = False,
    vec_normalize: Normalization = None,
) -> None:
    """Write a spiking actor as a NIR graph. An option that NIR would change is refused by name.

    :param model: A model with a spiking actor, or its policy.
    :param path: Where to write. A path without a suffix gets ``.nir``.
    :param agent: For a team, whose actor to write.
    :param whole: Whether the graph goes from the raw observation to the action values, with any recurrent synapses as a
        cycle. If not, it goes from the encoder's output to the last spikes, and the layers must be feed-forward.
    :param vec_normalize: With ``whole``, the ``VecNormalize`` whose statistics go inside the file, or ``False`` for
        none. By default they are those that the model was trained under.
    """
    nir = import_extra("nir", "nir")
    from sb3_stateful.export.nir_graph import graph_of  # It needs that extra.

    whole = flag("whole", whole)
    if vec_normalize and not whole:
        warn_of_no_effect("vec_normalize", "without whole=True the graph starts after the encoder")
    content = io.BytesIO()
    nir.write(content, graph_of(actor_of(model, agent, vec_normalize if whole else False), whole))
    with atomic_write(path, "nir") as file:
        file.write(content.getvalue())
