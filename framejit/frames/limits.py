"""How many versions one site may have."""

from __future__ import annotations

from framejit.frames.sites import Site

MOST_VERSIONS = 1000  # that can be asked for
_UNUSED_VERSIONS = 16
_USUAL_VERSIONS = 128
_COMPILES_PER_VERSION = (
    4  # versions for objects that have been freed count for less, but a stream of those must end too
)


def is_full(site: Site, max_versions: int | None) -> bool:
    """Unless the user sets a limit, it depends on how many versions have been of use to a later call.

    A server's kinds of request come again. A value that is new on every call never does, and is soon given up.
    """
    versions = site.cache.entries
    if max_versions is None:
        reused = sum(program.hits > 0 for program, _ in versions)
        max_versions = min(_UNUSED_VERSIONS + 3 * reused, _USUAL_VERSIONS)
    return len(versions) >= max_versions or site.compiles >= _COMPILES_PER_VERSION * max(max_versions, _UNUSED_VERSIONS)
