"""Writing files so that a failure loses nothing, and reading them with a clear error."""

import contextlib
import errno
import io
import os
import pathlib
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.save_util import open_path

FORMAT_VERSION = 3
PathOrFile = str | pathlib.Path | io.BufferedIOBase

# By its suffix: what a file of ours holds, and a member that only such an archive has.
_ARCHIVES = {"zip": ("saved model", "policy.pth"), "pkl": ("replay buffer", "written.npy")}


class UnfitFileError(ValueError, RuntimeError):
    """SB3's ``load`` takes a plain ``ValueError`` for an old optimiser and hides it, but lets this one through."""


def check_format_version(version: float) -> None:
    if round(version) > FORMAT_VERSION:
        raise UnfitFileError(
            f"This file has format version {round(version)}, but this release of sb3-stateful reads versions up to "
            f"{FORMAT_VERSION}. It was saved by a newer release: upgrade sb3-stateful to open it."
        )


@contextlib.contextmanager
def atomic_write(path: PathOrFile, suffix: str) -> Iterator[Any]:
    """Yield a file that replaces ``path`` only once it is whole and on disk. An open file is used as it is.

    :param suffix: Added to a path that has none, as SB3 does.
    """
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    target = _with_suffix(path, suffix).resolve()
    if target.exists():
        _check_replaceable(target, suffix)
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


def _with_suffix(path: str | os.PathLike, suffix: str) -> pathlib.Path:
    path = pathlib.Path(path)
    return path if path.suffix or not suffix else pathlib.Path(f"{path}.{suffix}")


def _check_replaceable(target: pathlib.Path, suffix: str) -> None:
    if not target.is_file():
        raise ValueError(f"Cannot save to {target}: it is a folder or a device. Give the name of a file.")
    # A rename needs only the folder's permission, so the file's own is checked here.
    if not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "The file is read-only, so it was not replaced", str(target))
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(target) as archive:
        for other_suffix, (content, member) in _ARCHIVES.items():
            if other_suffix != suffix and member in archive.namelist():
                raise ValueError(
                    f"{target} holds a {content}, which this would replace with another kind of file. A name with a "
                    "dot in it gets no suffix, so give this file a name of its own."
                )


@contextlib.contextmanager
def reading(path: PathOrFile, suffix: str, writer: str) -> Iterator[Any]:
    """Yield the file that :func:`atomic_write` wrote for ``path``, and turn a failure to parse it into a clear error.

    A file that was already open is left open, and where it was.

    :param writer: The method that writes such a file.
    """
    file = open_path(_saved_path(path, suffix), "r", suffix=suffix)
    position = file.tell()
    try:
        file.seek(0)  # It may just have been written.
        yield file
    except (MemoryError, UnfitFileError):
        raise
    except Exception as error:  # Damaged bytes raise a dozen kinds of error in zipfile, json, NumPy and torch.
        content = _ARCHIVES[suffix][0] if suffix else "saved policy"
        raise ValueError(
            f"{path} is not a whole {content}: it is truncated, damaged or another kind of file "
            f"({error}). Give a file that model.{writer}() wrote."
        ) from error
    finally:
        file.seek(position) if file is path else file.close()


def _saved_path(path: PathOrFile, suffix: str) -> PathOrFile:
    """SB3 tries the bare name first, where a folder of logs or another file would hide the one that was saved."""
    if isinstance(path, str | os.PathLike) and (written := _with_suffix(path, suffix)).is_file():
        return written
    return path
