"""Saved files: the format version, atomic writes, and clear errors for files that cannot be read."""

import contextlib
import io
import json
import os
import pathlib
import shutil
import sys
import uuid
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from stable_baselines3.common.save_util import open_path
from torch import nn

FORMAT_VERSION = 1
PathOrFile = str | pathlib.Path | io.BufferedIOBase

_EXECUTION_OPTIONS = ("fused", "foreach", "capturable")


class NewerFormatError(ValueError, RuntimeError):
    """SB3's ``load`` takes a plain ``ValueError`` for an old optimiser and hides it, but lets this one through."""


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"This file has format version {version}, but this release of sb3-stateful reads versions up to "
            f"{FORMAT_VERSION}. It was saved by a newer release: upgrade sb3-stateful to open it."
        )


def stamp_format_version(policy: nn.Module) -> None:
    """Put the version in the policy's ``state_dict``, where stock algorithms save and load it too."""
    policy.register_buffer("format_version", torch.tensor(FORMAT_VERSION))
    policy.register_load_state_dict_pre_hook(_refuse_newer_format)


def _refuse_newer_format(_policy: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    check_format_version(int(state_dict.get(f"{prefix}format_version", FORMAT_VERSION)))


def pickle_by_public_name(module_name: str) -> None:
    """Make saved files name each class in a module's ``__all__`` by that module, so that internals may move."""
    module = sys.modules[module_name]
    for name in module.__all__:
        if isinstance(public := getattr(module, name), type):
            public.__module__ = module_name


def with_local_execution(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """An optimiser's ``state_dict``, with the options that suit a device taken from ``optimizer`` instead."""
    local = {name: value for name, value in optimizer.param_groups[0].items() if name in _EXECUTION_OPTIONS}
    groups = [group | local | {"lr": float(group["lr"])} for group in saved["param_groups"]]
    return saved | {"param_groups": groups}


@contextlib.contextmanager
def atomic_write(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Yield a file that replaces ``path`` only once it is whole and on disk. An open file is used as it is.

    :param suffix: Added to a path that has none, as SB3 does.
    """
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = pathlib.Path(path)
    target = (target if target.suffix or not suffix else pathlib.Path(f"{target}.{suffix}")).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot save to {target}: it is a folder or a device. Give the name of a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("w+b") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Yield the file that SB3 would read. One that was already open is left open, and where it was."""
    file = open_path(path, "r", suffix=suffix)
    position = file.tell()
    try:
        yield file
    finally:
        file.seek(position) if file is path else file.close()


def check_model_archive(path: PathOrFile, algorithm: str = "", attribute: str = "policy_class") -> None:
    """Raise a ``ValueError`` unless ``path`` is a whole SB3 model in a format that this release reads.

    :param algorithm: The name of the algorithm that is loading it.
    :param attribute: One that this algorithm saves and others do not.
    """
    with opened(path, "zip") as file:
        try:
            attributes, version = _read_archive(file)
        except MemoryError:
            raise
        except Exception as error:  # damaged bytes raise a dozen kinds of error in zipfile, json and torch
            raise ValueError(
                f"{path} is not a whole saved model: it is truncated, damaged or another kind of file ({error}). "
                "Give a zip file that model.save() wrote."
            ) from error
    check_format_version(version)
    if attribute not in attributes:
        raise ValueError(
            f"{path} holds a model of another algorithm, which {algorithm or 'this one'} cannot open. "
            "Load it with the class that saved it."
        )


def _read_archive(file: Any) -> tuple[set[str], int]:
    """The names of the saved attributes, and the format version. No saved object is unpickled."""
    with zipfile.ZipFile(file) as archive:
        if (damaged := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        attributes = set(json.loads(archive.read("data")))
        with archive.open("policy.pth") as member:
            weights = torch.load(member, map_location="cpu", weights_only=True)
    return attributes, int(weights.get("format_version", FORMAT_VERSION))
