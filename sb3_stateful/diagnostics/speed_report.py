"""Where the last ``learn`` spent its time."""

from typing import Any

from sb3_stateful.algorithms.base import StatefulAlgorithm
from sb3_stateful.training.timing import SpeedReport


def speed_report(model: Any) -> SpeedReport:
    """Where the model's last ``learn`` spent its time, which parts ran compiled, and why any did not.

    Print the result, or read its ``n_steps`` and its dicts ``seconds``, ``compiled``, ``in_torch`` and ``reasons``.
    ``in_torch`` has the seconds of each part of your own that ran in torch between compiled ones. A GPU works while the
    host goes on, so there a part's time may show in the next one that waits.

    :param model: A model of any of this package's algorithms.
    """
    if not isinstance(model, StatefulAlgorithm):
        raise ValueError(f"speed_report takes a model of one of this package's algorithms, but got {model!r}.")
    if not hasattr(model.collector.timing, "report"):
        raise ValueError("This model has not finished a call of learn() since it was built or loaded. Call it first.")
    return model.collector.timing.report
