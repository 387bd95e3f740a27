"""The disk cache: checksummed files of bytes, found by key. Whatever goes wrong with it costs only speed.

An entry is written under a temporary name and renamed, so no lock is needed and a killed writer spoils nothing.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from framejit.support import system
from framejit.support.errors import FramejitWarning

DEFAULT_LIMIT_MB = 1024
ENTRY_NAME = re.compile(r"[a-z]+-[0-9a-f]{40}")
_BLOCK = 4096
_CHECKSUM_BYTES = 32

# Entries that this process has read or written, by name: their file, or their bytes where no file could be written.
_used: dict[str, Path | bytes] = {}
_unstored_bytes = 0


@dataclass(frozen=True)
class CacheInfo:
    folder: Path
    entries: dict[str, int]  # how many of each kind
    size: int  # in bytes, as is the limit
    limit: int
    trusted: bool  # false if others can write to the folder, which is then left alone


def get(kind: str, key: str | bytes) -> bytes | None:
    """What was put under this key by the same build of framejit, torch and Python, or None."""
    return read_entry(_entry_name(kind, key))


def put(kind: str, key: str | bytes, data: bytes) -> None:
    """Store `data`. `kind` is a lower-case word; `key` holds everything that `data` depends on but for the build."""
    write_entry(_entry_name(kind, key), data)


def check() -> None:
    """Raise if the cache's settings are bad, and warn if its folder cannot be trusted."""
    limit()
    _entries()


def info() -> CacheInfo:
    files = _files(folder() / "entries")
    kinds = Counter(path.name.partition("-")[0] for path in files if ENTRY_NAME.fullmatch(path.name))
    size = sum(_blocks(status.st_size) for status in files.values()) * _BLOCK
    return CacheInfo(folder(), dict(kinds), size, limit(), _is_trusted(folder()))


def clear() -> int:
    """Delete every entry, and say how many there were. Other files in the folder stay."""
    entries = folder() / "entries"
    files = _files(entries)
    for path in files:
        path.unlink(missing_ok=True)
    return len(files)


def folder() -> Path:
    if chosen := os.environ.get("FRAMEJIT_CACHE_DIR"):
        if (expanded := os.path.expanduser(chosen)).startswith("~"):
            raise ValueError(f"FRAMEJIT_CACHE_DIR is {chosen!r}, but there is no such home folder")
        return _anchored(expanded)
    import platformdirs

    return platformdirs.user_cache_path("framejit")


@functools.cache
def _anchored(path: str) -> Path:
    """A relative folder stays where it was at first, also when the process changes its directory."""
    return Path(path).absolute()


def limit() -> int:
    """The most bytes that the entries may take."""
    text = os.environ.get("FRAMEJIT_CACHE_MB", "").strip() or str(DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise ValueError(f"FRAMEJIT_CACHE_MB is {text!r}; it must be a whole number of megabytes")
    return int(text) << 20


@functools.cache
def build() -> str:
    """Names all that entries depend on besides their keys. It hashes the source: an edited install has no version."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    return (
        f"framejit {source.hexdigest()[:16]}, torch {torch.__version__} ({torch.version.git_version[:8]}), "
        f"Python {sys.version_info.major}.{sys.version_info.minor}, {system.name()}"
    )


def used_entries() -> dict[str, bytes]:
    """The entries that this process has read or written, and that are still there."""
    found = {name: place if isinstance(place, bytes) else _read(place) for name, place in list(_used.items())}
    return {name: data for name, data in found.items() if data is not None}


def read_entry(name: str) -> bytes | None:
    if isinstance(kept := _used.get(name), bytes):
        return kept
    entries = _entries()
    if entries is None or (data := _read(entries / name)) is None:
        return None
    _used[name] = entries / name
    with contextlib.suppress(OSError):
        os.utime(entries / name)  # eviction goes by the time of last use
    return data


def write_entry(name: str, data: bytes) -> None:
    global _unstored_bytes
    if len(data) + _CHECKSUM_BYTES > limit():
        return
    if (entries := _entries()) is not None:
        with contextlib.suppress(OSError):
            _write(entries / name, data)
            _used[name] = entries / name
            return
    if _unstored_bytes + len(data) <= limit():
        _unstored_bytes += len(data)
        _used[name] = data


def _entry_name(kind: str, key: str | bytes) -> str:
    digest = hashlib.sha256(f"{build()}\0".encode())
    digest.update(key.encode() if isinstance(key, str) else key)
    return f"{kind}-{digest.hexdigest()[:40]}"


def sealed(name: str, data: bytes) -> bytes:
    """An entry as it is stored: a checksum, then the data."""
    return hashlib.sha256(name.encode() + data).digest() + data


def unsealed(name: str, content: bytes) -> bytes | None:
    data = content[_CHECKSUM_BYTES:]
    return data if content == sealed(name, data) else None


def _read(path: Path) -> bytes | None:
    try:
        return unsealed(path.name, path.read_bytes())
    except OSError:
        return None


def _write(path: Path, data: bytes) -> None:
    if not path.parent.is_dir():
        path.parent.parent.mkdir(_mode(), parents=True, exist_ok=True)
        path.parent.mkdir(_mode(), exist_ok=True)
    content = sealed(path.name, data)
    _make_room(path.parent, _blocks(len(content)))
    temporary = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with open(temporary, "xb", opener=_create) as file:
            file.write(content)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def _create(path: str, flags: int) -> int:
    return os.open(path, flags, _mode() & 0o666)


def _mode() -> int:
    """A cache is private, unless root builds it in a folder of its choice, as in an image that other users run."""
    return 0o755 if system.is_root() and os.environ.get("FRAMEJIT_CACHE_DIR") else 0o700


def _make_room(entries: Path, blocks: int) -> None:
    """Evict the entries used longest ago if `blocks` more would pass the limit.

    The file `tally` grows by a byte for each block written, so its length gives the size without listing the folder.
    """
    allowed = limit() // _BLOCK
    with open(entries / "tally", "ab", buffering=0, opener=_create) as tally:
        tally.write(bytes(blocks))
        if tally.tell() <= allowed:
            return
        files = _files(entries)
        total = blocks + sum(_blocks(status.st_size) for status in files.values())
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if total <= allowed * 3 // 4:  # leave slack, or every write would list the folder
                break
            path.unlink(missing_ok=True)
            total -= _blocks(files[path].st_size)
        tally.truncate(total)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _files(entries: Path) -> dict[Path, os.stat_result]:
    """Entries, and the temporary files of writers that were killed."""
    files = {}
    for path in entries.glob("*-*"):
        if ENTRY_NAME.fullmatch(path.stem):
            with contextlib.suppress(FileNotFoundError):  # another process evicted it
                files[path] = path.stat()
    return files


def _entries() -> Path | None:
    root = folder()
    if _is_trusted(root):
        return root / "entries"
    _warn_untrusted(root)
    return None


def _is_trusted(root: Path) -> bool:
    """Entries hold machine code, so whoever can write them can run anything as this user."""
    for path in (root, root / "entries"):
        try:
            status = path.stat()
        except OSError:
            continue
        if system.others_can_write(status):
            return False
    return True


@functools.cache
def _warn_untrusted(root: Path) -> None:
    message = f"framejit is not using its cache: other users can write to {root}. Make it yours, with mode 700."
    warnings.warn(message, FramejitWarning, stacklevel=1)
