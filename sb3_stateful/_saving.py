"""Saved files: the format version, atomic writes, and clear errors for files that cannot be read."""

import contextlib
import io
import os
import pathlib
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from stable_baselines3.common.save_util import open_path
from torch import nn

FORMAT_VERSION = 1
PathOrFile = str | pathlib.Path | io.BufferedIOBase


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This file has format version {version}, but this release of sb3-stateful reads versions up to "
            f"{FORMAT_VERSION}. It was saved by a newer release: upgrade sb3-stateful to open it."
        )


def stamp_format_version(policy: nn.Module) -> None:
    """Put the version in the policy's ``state_dict``, where stock algorithms save and load it too."""
    policy.register_buffer("format_version", torch.tensor(FORMAT_VERSION))
    policy.register_load_state_dict_pre_hook(_refuse_newer_format)


def _refuse_newer_format(_policy: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    check_format_version(int(state_dict.get(f"{prefix}format_version", FORMAT_VERSION)))


@contextlib.contextmanager
def atomic_write(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Yield a file that replaces ``path`` only once it is whole and on disk. An open file is used as it is.

    :param suffix: Added to a path that has none, as SB3 does.
    """
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = pathlib.Path(path)
    target = (target if target.suffix else pathlib.Path(f"{target}.{suffix}")).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_model_archive(path: PathOrFile) -> None:
    """Raise a ``ValueError`` unless ``path`` is a whole SB3 model in a format that this release reads."""
    file: Any = open_path(path, "r", suffix="zip")
    position = file.tell()
    try:
        with zipfile.ZipFile(file) as archive:
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            if not {"data", "policy.pth"} <= set(archive.namelist()):
                raise ValueError(f"{path} is a zip file, but not a model written by model.save().")
            with archive.open("policy.pth") as member:
                weights = torch.load(member, map_location="cpu", weights_only=True)
    except zipfile.BadZipFile as error:
        raise ValueError(
            f"{path} is not a whole saved model: it is truncated, damaged or another kind of file ({error})."
        ) from error
    finally:
        file.seek(position) if file is path else file.close()
    check_format_version(int(weights.get("format_version", FORMAT_VERSION)))
