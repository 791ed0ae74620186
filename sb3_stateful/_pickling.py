"""Pickling that names a user's classes and functions. Files call the functions here, so their names must stay."""

import io
import pickle
from types import FunctionType, MethodType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """cloudpickle stores as code whatever cannot be imported. This puts its name before that code."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, MethodType) and is_of_a_layer(value):
            return getattr, (value.__self__, value.__name__)
        if isinstance(value, FunctionType) and value.__module__ == "snntorch.surrogate" and value.__closure__:
            cells = zip(value.__code__.co_freevars, value.__closure__, strict=True)
            return surrogate, (value.__qualname__.partition(".")[0], {name: cell.cell_contents for name, cell in cells})
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, type | FunctionType):
            return reduced
        return named, (value.__module__, value.__qualname__, id(value), cloudpickle.dumps(value))


def dumps(value: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def named(module: str, name: str, identity: int, code: bytes) -> Any:
    """Only a trusted file reaches this. For any other, the name is looked up and the code stays unread."""
    return pickle.loads(code)


def surrogate(name: str, settings: dict[str, Any]) -> Any:
    """snntorch's surrogate gradients are closures over the arguments of the function that made them."""
    import snntorch.surrogate

    make = vars(snntorch.surrogate)[name]
    if not isinstance(make, FunctionType) or make.__module__ != "snntorch.surrogate":
        raise pickle.UnpicklingError(f"snntorch has no surrogate gradient {name!r}")
    return make(*settings.values()) if len(settings) == 1 else make(**settings)


def is_of_a_layer(method: MethodType) -> bool:
    """Whether it is one that snntorch's neurons or torch's lazy layers keep, such as a surrogate's ``apply``."""
    is_apply = method.__name__ == "apply" and isinstance(method.__self__, type)
    return (method.__self__ if is_apply else method).__module__.startswith(("snntorch.", "torch.nn.modules.lazy"))
