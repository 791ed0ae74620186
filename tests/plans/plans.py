"""Plans of plain functions."""

import collections

from sb3_stateful.plans.detours import Detours
from sb3_stateful.plans.islands import Islands
from sb3_stateful.plans.plan import Plan


def plan_of(function, inputs):
    return Plan(function, inputs, Detours({}, {}), Islands((), False, collections.defaultdict(float)))


def replayed(plan, *inputs):
    for target, source in zip(plan.inputs, inputs, strict=True):
        target[...] = source
    plan.replay()
    return plan.result
