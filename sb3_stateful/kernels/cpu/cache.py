"""A disk cache for the kernels that never serves stale or damaged code.

numba's own cache watches only the file that defines a kernel, although the kernel inlines functions and constants
from others. It also runs whatever it finds on disk.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba.core.caching import FunctionCache, IndexDataCacheFile

_HERE = Path(__file__).parent
_SOURCES = b"".join(path.read_bytes() for folder in (_HERE, _HERE.parent) for path in sorted(folder.glob("*.py")))
# The width of a panel follows the host's features, even when numba is told to compile for another processor.
_BUILD = hashlib.sha256(_SOURCES + binding.get_host_cpu_features().flatten().encode()).hexdigest()
_SEAL_SIZE = hashlib.sha256().digest_size


class KernelCache(FunctionCache):
    """An entry that is stale, damaged or unreadable costs a compile, and so does a disk that cannot be written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _SealedFiles(self._cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            if (compiled := super().load_overload(signature, context)) is not None:
                return compiled
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


@functools.cache
def _announce_compiling() -> None:
    print("sb3-stateful is compiling its CPU kernels. They are cached, so this happens once.", file=sys.stderr)


class _SealedFiles(IndexDataCacheFile):
    """One file for each signature. It starts with a hash of its contents and of all that they were compiled from."""

    def load(self, key: Any) -> Any:
        content = Path(self._path(key)).read_bytes()
        seal, payload = content[:_SEAL_SIZE], content[_SEAL_SIZE:]
        return pickle.loads(payload) if seal == self._seal(key, payload) else None

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump(data)
        with self._open_for_write(self._path(key)) as file:
            file.write(self._seal(key, payload) + payload)

    def _path(self, key: Any) -> str:
        return self._data_path(self._data_name(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:6])))

    def _seal(self, key: Any, payload: bytes) -> bytes:
        return hashlib.sha256(repr((_BUILD, self._version, self._source_stamp, key)).encode() + payload).digest()
