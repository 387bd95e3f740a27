"""Carries cache entries to another machine, as a zip file."""

from __future__ import annotations

import os
import warnings
import zipfile
import zlib
from pathlib import Path

import torch

from framejit.compiler.cpu import target
from framejit.support import cache
from framejit.support.errors import FramejitWarning

_BUILD_MEMBER = "framejit-build"
_MACHINE_MEMBER = "framejit-machine"


def save_cache(path: str | os.PathLike[str]) -> int:
    """Write all that this process has compiled, or loaded from the cache, to one file. Returns the entry count."""
    entries = cache.used_entries()
    machine = "\n".join(_machine()).encode()
    file = Path(path)
    if not file.parent.is_dir():
        raise FileNotFoundError(f"cannot write {file}: there is no folder {file.parent}")
    temporary = file.with_name(f"{file.name}.{os.urandom(8).hex()}")
    try:
        with zipfile.ZipFile(temporary, "x", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_BUILD_MEMBER, cache.build())
            archive.writestr(_MACHINE_MEMBER, cache.sealed(_MACHINE_MEMBER, machine))
            for name in sorted(entries):
                archive.writestr(name, cache.sealed(name, entries[name]))
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
    return len(entries)


def load_cache(path: str | os.PathLike[str]) -> int:
    """Add a file made by `save_cache` to the cache. Returns the entry count.

    The file holds machine code: trust it as you would a shared library.
    """
    try:
        with zipfile.ZipFile(Path(path)) as archive:
            if (build := archive.read(_BUILD_MEMBER).decode()) != cache.build():
                _warn(f"{path} is of no use here: it was made with {build}, and this is {cache.build()}")
                return 0
            members = [member for member in archive.infolist() if cache.ENTRY_NAME.fullmatch(member.filename)]
            if sum(member.file_size for member in members) > cache.limit():
                raise ValueError(f"{path} holds more than the cache's limit; raise FRAMEJIT_CACHE_MB")
            entries = {member.filename: _read(archive, member.filename) for member in members}
            made_with = _read(archive, _MACHINE_MEMBER).decode().splitlines()
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged, or was not made by framejit.save_cache") from error
    for name, data in entries.items():
        cache.write_entry(name, data)
    target.follow_cache()
    differences = [pair for pair in zip(made_with, _machine(), strict=True) if pair[0] != pair[1]]
    if differences:
        there, here = (" and ".join(side) for side in zip(*differences, strict=True))
        _warn(f"code for the CPU will be compiled again: {path} was made with {there}, and this process has {here}")
    return len(entries)


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    if (data := cache.unsealed(name, archive.read(name))) is None:
        raise zipfile.BadZipFile(f"{name} fails its checksum")
    return data


def _machine() -> list[str]:
    """What the keys of CPU entries hold besides the build, in words."""
    return [
        f"the instruction set {target.describe(target.current_target())}",
        f"torch's kernels for {torch.backends.cpu.get_cpu_capability()}",
        "several threads" if torch.get_num_threads() > 1 else "one thread",
    ]


def _warn(message: str) -> None:
    warnings.warn(message, FramejitWarning, stacklevel=3)
