"""A test that any core can be put through."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sb3_stateful.cores.base import Core, State, Unrolled, start_state, unroll_with_hooks
from sb3_stateful.cores.derived import derived_weights

_TOLERANCE = 1e-4
_STEPS = 9
_BATCH_SIZE = 5
_RESET_STEP = 4
_RESET_ENV = 1


class _Inputs(NamedTuple):
    x: Tensor
    state: State
    starts: Tensor


def check_core(core: Core, seed: int = 0) -> None:
    """Verify a core on random input, and raise an ``AssertionError`` that names the broken invariant.

    1. ``unroll`` equals the reference loop in outputs, final state and gradients.
    2. Unrolling in two parts equals unrolling once.
    3. Neither values nor gradients cross an episode start or pass between environments.
    4. A call changes neither its arguments nor the module, and repeats exactly.

    "Equal" is a relative error under 1e-4. The check runs on a copy, on the core's own device.

    :param core: The core to check.
    :param seed: Seeds the input. Try another if a spiking core fails because a voltage rounds to the
        other side of its threshold, which is rare.
    """
    if not isinstance(core, Core):
        raise TypeError(f"check_core takes an instance of a Core subclass, but got {core!r}.")
    # The check runs on a copy, because an impure core would come out of it changed. Purity and isolation go
    # first because a core that breaks them also fails the comparisons, for a reason that those would misname.
    core = _copied(core)
    with torch.enable_grad():
        inputs = _draw_inputs(core, torch.Generator().manual_seed(seed))
        _check_purity(core, inputs)
        _check_isolation(core, inputs)
        _check_split(core, inputs)
        _check_reference(core, inputs)


def _fail(invariant: int, detail: str) -> AssertionError:
    title = (
        "unroll equals the reference loop",
        "unrolling in two parts equals unrolling once",
        "nothing crosses an episode start or passes between environments",
        "a call is pure: it changes neither its arguments nor the module, and repeats exactly",
    )[invariant - 1]
    return AssertionError(f"Invariant {invariant} is broken ({title}): {detail}.")


def _copied(core: Core) -> Core:
    try:
        return copy.deepcopy(core)
    except RuntimeError as error:
        raise _fail(4, "the module cannot be copied, as when it keeps a tensor from an earlier call") from error


def _draw_inputs(core: Core, generator: torch.Generator) -> _Inputs:
    like = next(iter(core.state_dict().values()), torch.empty(0))
    initial = core.initial_state(_BATCH_SIZE)
    if not isinstance(initial, tuple) or any(not p.is_floating_point() or len(p) != _BATCH_SIZE for p in initial):
        raise AssertionError("initial_state(batch_size) must return a tuple of float tensors, batch axis first.")
    dtype = like.dtype if like.is_floating_point() else torch.float32
    warm_up, x = torch.randn(2, _STEPS, _BATCH_SIZE, core.input_size, generator=generator).to(like.device, dtype)
    starts = torch.zeros(_STEPS, _BATCH_SIZE, dtype=torch.bool)
    # A warm-up gives a state that the core can reach, and that differs from the initial one.
    with torch.no_grad():
        state = Core.unroll(_copied(core), warm_up, start_state(core, _BATCH_SIZE, like.device), starts).state
    starts[_RESET_STEP, _RESET_ENV] = starts[0, 2] = starts[-1, 2] = starts[2, 3] = starts[3, 3] = True
    return _Inputs(x, state, starts)


def _leaves(inputs: _Inputs) -> _Inputs:
    x, *state = (tensor.detach().clone().requires_grad_() for tensor in (inputs.x, *inputs.state))
    return _Inputs(x, tuple(state), inputs.starts)


def _gradients(results: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of one fixed random weighting of ``results``."""
    generator = torch.Generator().manual_seed(0)
    loss = torch.stack([(r * torch.randn(r.shape, generator=generator).to(r)).sum() for r in results]).sum()
    if not loss.requires_grad:
        return [torch.zeros_like(source) for source in sources]
    return list(torch.autograd.grad(loss, sources, materialize_grads=True))


def _results(core: Core, unroll: Callable[..., Unrolled], inputs: _Inputs) -> dict[str, Tensor]:
    x, state, starts = _leaves(inputs)
    output, final, _ = unroll(x, state, starts)
    sources = {"x": x} | {f"state[{i}]": part for i, part in enumerate(state)}
    sources |= {name: parameter for name, parameter in core.named_parameters() if parameter.requires_grad}
    gradients = _gradients([output, *final], list(sources.values()))
    results = {"the output": output} | {f"the final state[{i}]": part for i, part in enumerate(final)}
    return results | {f"the gradient of {name}": grad for name, grad in zip(sources, gradients, strict=True)}


def _differs(a: Tensor, b: Tensor) -> bool:
    return a.shape != b.shape or not (a - b).norm() <= _TOLERANCE * b.norm() + 1e-7


def _compare(invariant: int, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for name in sorted(actual.keys() | expected.keys(), key=lambda name: "gradient" in name):
        if name not in actual or name not in expected or _differs(actual[name], expected[name]):
            raise _fail(invariant, f"{name} differs")


def module_contents(module: nn.Module) -> dict[str, Any]:
    """Copies of the tensors and plain values that the module and its children hold."""
    contents: dict[str, Any] = {}
    seen = set()

    def visit(path: str, value: Any) -> None:
        items: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, Tensor):
            contents[path] = (value.detach().cpu().numpy().tobytes(), value.grad_fn)
        elif isinstance(value, bool | int | float | str):
            contents[path] = repr(value)
        elif isinstance(value, nn.Module) and value not in seen:
            seen.add(value)
            items = (vars(value) | value._parameters | value._buffers | value._modules).items()
            skipped = ("_parameters", "_buffers", "_modules", *derived_weights(value))
            items = [item for item in items if item[0] not in skipped]
        elif isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            visit(f"{path}.{key}", item)

    visit("self", module)
    return contents


def _check_purity(core: Core, inputs: _Inputs) -> None:
    before = module_contents(core)
    calls = []
    for _ in range(2):
        x, starts, *state = given = [tensor.clone() for tensor in (inputs.x, inputs.starts, *inputs.state)]
        output, final, _ = core.unroll(x, tuple(state), starts)
        if output.shape != (*x.shape[:2], core.output_size):
            raise AssertionError(f"output_size is {core.output_size}, but the output is {list(output.shape)}.")
        if not output.isfinite().all():
            raise AssertionError("The output is not finite for an ordinary input.")
        calls.append((output, *final))
        # The reference loop hands step() copies of the state, which would hide a write to it.
        with torch.no_grad():
            core.step(x[0], tuple(state))
        if not all(map(torch.equal, given, (inputs.x, inputs.starts, *inputs.state))):
            raise _fail(4, "an argument was changed in place")
    after = module_contents(core)
    if changed := sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name)):
        raise _fail(4, f"{changed[0]} was changed")
    if not all(map(torch.equal, *calls)):
        raise _fail(4, "the same call gave two results")


def _check_isolation(core: Core, inputs: _Inputs) -> None:
    def episode(unrolled: Unrolled) -> list[Tensor]:
        return [unrolled.output[_RESET_STEP:, _RESET_ENV], *(part[_RESET_ENV] for part in unrolled.state)]

    x, state, starts = _leaves(inputs)
    original = episode(core.unroll(x, state, starts))
    earlier, elsewhere = torch.zeros(2, _STEPS, _BATCH_SIZE, 1, dtype=torch.bool, device=x.device)
    earlier[:_RESET_STEP, _RESET_ENV] = True
    elsewhere[:, :_RESET_ENV] = elsewhere[:, _RESET_ENV + 1 :] = True
    x_gradient, *state_gradients = _gradients(original, [x, *state])
    for outside, source in ((earlier, "the episode before"), (elsewhere, "another environment")):
        with torch.no_grad():
            moved = episode(core.unroll(torch.where(outside, 1 - 3 * x, x), state, starts))
        if any(map(_differs, moved, original)):
            raise _fail(3, f"an episode's results depend on the input of {source}")
        if (x_gradient * outside).any():
            raise _fail(3, f"an episode's gradient reaches the input of {source}")
    if any(gradient.any() for gradient in state_gradients):
        raise _fail(3, "an episode's gradient reaches the state from before it started")


def _check_split(core: Core, inputs: _Inputs) -> None:
    whole = _results(core, core.unroll, inputs)
    for cut in (1, _RESET_STEP, _STEPS - 1):

        def in_two_parts(x: Tensor, state: State, starts: Tensor, cut: int = cut) -> Unrolled:
            head = core.unroll(x[:cut], state, starts[:cut])
            tail = core.unroll(x[cut:], head.state, starts[cut:])
            return Unrolled(torch.cat([head.output, tail.output]), tail.state, {})

        _compare(2, _results(core, in_two_parts, inputs), whole)


def _check_reference(core: Core, inputs: _Inputs) -> None:
    reference = _results(core, partial(unroll_with_hooks, core, Core.unroll), inputs)
    _compare(1, _results(core, core.unroll, inputs), reference)
