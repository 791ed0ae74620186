"""A model's zip, in SB3's layout: entries of JSON or pickles in ``data``, and a ``.pth`` for each ``state_dict``."""

import base64
import contextlib
import functools
import json
import pickle
import reprlib
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from stable_baselines3.common.save_util import is_json_serializable

from sb3_stateful import _pickling, _unpickling
from sb3_stateful._files import PathOrFile, UnfitFileError, check_format_version, reading
from sb3_stateful.compat import format1
from sb3_stateful.compat.upgrade import STALE, SavedModel, split
from sb3_stateful.training import schedules

_PICKLE = ":serialized:"


def as_entries(values: Mapping[str, Any]) -> dict[str, Any]:
    def pickled(value: Any) -> dict[str, str]:
        text = base64.b64encode(_pickling.dumps(value)).decode()
        return {":type:": str(type(value)), ":repr:": reprlib.repr(value), _PICKLE: text}

    return {name: value if is_json_serializable(value) else pickled(value) for name, value in values.items()}


def entries_of(path: PathOrFile) -> dict[str, Any]:
    """With nothing unpickled."""
    with reading(path, "zip", "save") as file, zipfile.ZipFile(file) as archive:
        return dict(json.loads(archive.read("data")))


class Reader:
    """
    :param custom_objects: They replace entries, which are then not read.
    :param given: The caller's options. Each stands in for an entry that cannot be read.
    """

    def __init__(
        self, path: PathOrFile, custom_objects: Mapping[str, Any], given: Mapping[str, Any], trusted: bool
    ) -> None:
        self._path = path
        self._custom_objects = custom_objects
        self._given = given
        self._trusted = trusted
        restricted = functools.partial(_unpickling.loads, given=(dict(given), dict(custom_objects)))
        self._loads: Callable[[bytes], Any] = format1.loads if trusted else restricted

    def model(self, cls: Any, print_info: bool = False) -> SavedModel:
        """Raise before an entry is unpickled, unless the file is whole and the algorithm ``cls`` can open it."""
        text = entries_of(self._path)
        parameters = self._tensors(print_info)
        variables = parameters.pop("pytorch_variables", None) or parameters.pop("tensors", None) or {}
        algorithm = cls.algorithm_name
        if (owner := text.get("_algorithm") or format1.algorithm_of(text)) != algorithm:
            remedy = "Load it with the class that saved it" if owner is None else f"Open it with {owner}.load()"
            raise ValueError(
                f"{self._path} holds a model of another algorithm, which {algorithm} cannot open. {remedy}."
            )
        if "_config" in text:
            config = self._values(text.pop("_config"))
            for name in config.keys() & schedules.SCHEDULED:
                config[name] = schedules.from_data(config[name], self._trusted)
            del text["_algorithm"]
            data = self._values(text)
            return SavedModel(data, config, data.pop("_parts"), parameters, variables)
        data = self._values({name: entry for name, entry in text.items() if name not in STALE}, has_code=True)
        if "_algorithm" not in text:
            data = format1.upgrade(data, text)
            data |= {name: value for name, value in self._custom_objects.items() if name in data}
        return split(data, cls.Config.model_fields, parameters, variables)

    def _tensors(self, print_info: bool) -> dict[str, Any]:
        """On the CPU, so that the device never holds the weights twice."""
        with reading(self._path, "zip", "save") as file, zipfile.ZipFile(file) as archive:
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            if print_info and "system_info.txt" in archive.namelist():
                print("== SAVED MODEL SYSTEM INFO ==", archive.read("system_info.txt").decode(), sep="\n")
            tensors = {}
            for name in (name for name in archive.namelist() if name.endswith(".pth")):
                try:
                    with archive.open(name) as member:
                        tensors[name.removesuffix(".pth")] = torch.load(member, "cpu", weights_only=not self._trusted)
                except pickle.UnpicklingError as error:
                    if self._trusted:
                        raise
                    raise _unpickling.untrusted(f"{name} in {self._path}", "it holds more than tensors") from error
            check_format_version(float(tensors["policy"].get("format_version", 1)))
        return tensors

    def _values(self, entries: Mapping[str, Any], has_code: bool = False) -> dict[str, Any]:
        """:param has_code: Whether the format stored a schedule as code."""
        values = {}
        for name, entry in entries.items():
            if name in self._custom_objects:
                values[name] = self._custom_objects[name]
            elif not (isinstance(entry, dict) and _PICKLE in entry):
                values[name] = entry
            elif has_code and name in schedules.SCHEDULED:
                values[name] = schedules.from_code(base64.b64decode(entry[_PICKLE]), self._loads)
            elif name in self._given:
                values[name] = self._given[name]
                with contextlib.suppress(UnfitFileError):
                    values[name] = self._unpickled(name, entry)
            else:
                values[name] = self._unpickled(name, entry)
        return values

    def _unpickled(self, name: str, entry: Mapping[str, str]) -> Any:
        place = f"The entry {name!r} of {self._path}"
        try:
            return self._loads(base64.b64decode(entry[_PICKLE]))
        except _unpickling.Refused as reason:
            raise _unpickling.untrusted(place, reason) from None
        except Exception as error:  # What was renamed since, or is another Python's code, fails in many ways.
            raise UnfitFileError(
                f"{place} cannot be read: {error!r}. Give what is to replace it, as custom_objects={{{name!r}: ...}}."
            ) from error
