"""Carries cache entries to another machine, as a zip file."""

from __future__ import annotations

import os
import warnings
import zipfile
import zlib
from pathlib import Path

from framejit.support import cache
from framejit.support.errors import FramejitWarning

_BUILD_MEMBER = "framejit-build"


def save_cache(path: str | os.PathLike[str]) -> int:
    """Write all that this process has compiled, or loaded from the cache, to one file. Returns the entry count."""
    entries = cache.used_entries()
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target}: there is no folder {target.parent}")
    temporary = target.with_name(f"{target.name}.{os.urandom(8).hex()}")
    try:
        with zipfile.ZipFile(temporary, "x", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(_BUILD_MEMBER, cache.build())
            for name in sorted(entries):
                archive.writestr(name, entries[name])
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    return len(entries)


def load_cache(path: str | os.PathLike[str]) -> int:
    """Add a file made by `save_cache` to the cache. Returns the entry count.

    The file holds machine code: trust it as you would a shared library.
    """
    try:
        with zipfile.ZipFile(Path(path)) as archive:
            build = archive.read(_BUILD_MEMBER).decode()
            members = [member for member in archive.infolist() if cache.ENTRY_NAME.fullmatch(member.filename)]
            if sum(member.file_size for member in members) > cache.limit():
                raise ValueError(f"{path} holds more than the cache's limit; raise FRAMEJIT_CACHE_MB")
            entries = {member.filename: archive.read(member) for member in members}
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError) as error:
        raise ValueError(f"{path} is damaged, or was not made by framejit.save_cache") from error
    if build != cache.build():
        message = f"{path} is of no use here: it was made with {build}, and this is {cache.build()}"
        warnings.warn(message, FramejitWarning, stacklevel=2)
        return 0
    for name, data in entries.items():
        cache.write_entry(name, data)
    return len(entries)
