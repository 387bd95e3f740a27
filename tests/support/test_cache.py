import errno
import multiprocessing
import os
import stat
import tempfile
import time
import zipfile
from pathlib import Path

import pytest

from framejit.cache_archive import load_cache, save_cache
from framejit.compiler.cpu import target
from framejit.support import cache, system
from framejit.support.errors import FramejitWarning

# The workers touch only files, so the threads that earlier tests have started don't matter.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
processes = multiprocessing.get_context("fork")


@pytest.fixture
def new_process(monkeypatch):
    """Forget what this process has used, and move to a cache folder."""
    monkeypatch.setattr(target, "_tuning", lambda machine, host: (host.cpu, 1 << 20))  # which would be one more entry

    def start(folder):
        monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(folder))
        monkeypatch.setattr(cache, "_used", {})
        return folder

    yield start
    target.follow_cache()


@pytest.fixture(autouse=True)
def folder(tmp_path, new_process):
    return new_process(tmp_path / "my caché")


def entry_files(folder):
    return sorted((folder / "entries").glob("*-*"))


def test_round_trip_in_a_private_folder(folder, monkeypatch):
    monkeypatch.setattr(system, "is_root", lambda: False)
    assert cache.get("code", "key") is None
    cache.put("code", "key", b"data")
    assert cache.get("code", b"key") == b"data"
    assert cache.get("shape", "key") is None
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.rglob("*"))} == {0}


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(folder, damage):
    cache.put("code", "key", b"data")
    (path,) = entry_files(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("code", "key") is None
    cache.put("code", "key", b"data")
    assert cache.get("code", "key") == b"data"


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.put("code", "one", b"1")
    cache.put("code", "two", b"2")
    first, second = entry_files(folder)
    first.replace(second)
    assert (cache.get("code", "one"), cache.get("code", "two")) == (None, None)


def test_another_builds_entry_is_a_miss(monkeypatch):
    cache.put("code", "key", b"data")
    monkeypatch.setattr(cache, "build", lambda: "another")
    assert cache.get("code", "key") is None


def test_eviction_keeps_to_the_limit_and_spares_what_is_used(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CACHE_MB", "1")
    for number in range(40):
        cache.put("code", str(number), bytes(100_000))
        time.sleep(0.005)  # file times are coarse
        assert cache.get("code", "0") is not None
        assert cache.info().size <= 1 << 20
    assert cache.get("code", "1") is None and cache.get("code", "39") is not None
    cache.put("code", "too large", bytes(2 << 20))
    assert cache.get("code", "too large") is None and cache.get("code", "39") is not None


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CACHE_MB", "lots")
    with pytest.raises(ValueError, match="FRAMEJIT_CACHE_MB is 'lots'"):
        cache.info()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_only_speed(folder, monkeypatch, tmp_path, code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    cache.put("code", "old", b"old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        patch.setattr(os, "utime", fail)
        cache.put("code", "new", b"new")
        assert (cache.get("code", "old"), cache.get("code", "new")) == (b"old", b"new")
    assert len(entry_files(folder)) == 1
    assert save_cache(tmp_path / "archive") == 2


def test_roots_default_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "is_root", lambda: True)
    monkeypatch.delenv("FRAMEJIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.put("code", "key", b"data")
    assert stat.S_IMODE((tmp_path / "framejit").stat().st_mode) == 0o700


def read_as_nobody():
    os.setuid(65534)
    cache.put("code", "new", b"new")
    assert (cache.get("code", "key"), cache.get("code", "new")) == (b"data", b"new")


@pytest.mark.skipif(not system.is_root(), reason="only root can become another user")
def test_other_users_read_a_cache_that_root_built(new_process):
    with tempfile.TemporaryDirectory() as image:
        os.chmod(image, 0o755)
        folder, mask = new_process(Path(image) / "cache"), os.umask(0o022)
        cache.put("code", "key", b"data")
        os.umask(mask)
        user = processes.Process(target=read_as_nobody)
        user.start()
        user.join()
        assert user.exitcode == 0 and len(entry_files(folder)) == 1


def test_a_relative_folder_stays_put_when_the_directory_changes(tmp_path, monkeypatch, new_process):
    monkeypatch.chdir(tmp_path)
    new_process("relative")
    cache.put("code", "key", b"data")
    (tmp_path / "further").mkdir()
    monkeypatch.chdir("further")
    assert save_cache("archive") == 1 and cache.get("code", "key") == b"data"


def test_a_file_in_place_of_the_folder(folder):
    folder.write_text("mine")
    cache.put("code", "key", b"data")
    assert (cache.info().entries, cache.clear(), folder.read_text()) == ({}, 0, "mine")


@pytest.mark.parametrize(("part", "mode"), [(".", 0o777), ("entries", 0o770)])
def test_a_folder_that_others_can_write_is_left_alone(folder, part, mode):
    cache.put("code", "key", b"data")
    (folder / part).chmod(mode)
    with pytest.warns(FramejitWarning, match="other users can write"):
        assert cache.get("code", "key") is None
    cache.put("code", "other", b"data")
    assert len(entry_files(folder)) == 1 and not cache.info().trusted


def test_info_and_clear_concern_only_entries(folder):
    for kind, key in [("code", "a"), ("code", "b"), ("shape", "a")]:
        cache.put(kind, key, b"data")
    notes = [folder / "my-notes", folder / "entries" / "my-notes"]
    for path in notes:
        path.write_text("mine")
    assert cache.info().entries == {"code": 2, "shape": 1}
    assert cache.clear() == 3
    assert cache.info().size == 0 and all(path.exists() for path in notes)


def content(number):
    return bytes([number]) * 60_000


def churn(rounds):
    for step in range(rounds):
        cache.put("code", str(step % 30), content(step % 30))
        assert cache.get("code", str(step * 7 % 30)) in (None, content(step * 7 % 30))


def test_many_processes_and_killed_writers_leave_it_sound(monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CACHE_MB", "1")
    workers = [processes.Process(target=churn, args=(60,)) for _ in range(8)]
    victims = [processes.Process(target=churn, args=(10**9,)) for _ in range(3)]
    for process in workers + victims:
        process.start()
    for worker in workers:
        worker.join()
    for victim in victims:
        victim.kill()
        victim.join()
    assert [process.exitcode for process in workers + victims] == [0] * 8 + [-9] * 3
    churn(30)
    assert cache.get("code", "29") == content(29) and cache.info().size <= 1 << 20


def test_an_archive_carries_what_this_process_used(folder, tmp_path, new_process):
    cache.put("code", "loaded", b"1")
    cache.put("code", "another program's", b"2")
    new_process(folder)
    cache.get("code", "loaded")
    cache.put("code", "compiled", b"3")
    assert save_cache(tmp_path / "archive") == 2
    new_process(tmp_path / "elsewhere")
    assert load_cache(tmp_path / "archive") == 2
    assert [cache.get("code", key) for key in ("loaded", "another program's", "compiled")] == [b"1", None, b"3"]


def test_another_builds_archive_is_skipped_with_a_warning(tmp_path, monkeypatch):
    cache.put("code", "key", b"data")
    save_cache(tmp_path / "archive")
    monkeypatch.setattr(cache, "build", lambda: "another")
    with pytest.warns(FramejitWarning, match="this is another"):
        assert load_cache(tmp_path / "archive") == 0


def test_a_damaged_archive_is_refused_whole(tmp_path, new_process):
    cache.put("code", "key", os.urandom(1000))
    archive = tmp_path / "archive"
    save_cache(archive)
    whole = archive.read_bytes()
    new_process(tmp_path / "elsewhere")
    for damaged in (b"", whole[:-30], whole[:600] + bytes(8) + whole[608:]):
        archive.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged"):
            load_cache(archive)
    assert cache.info().entries == {}


def test_an_archive_with_a_truncated_entry_spoils_nothing(tmp_path):
    cache.put("code", "key", b"data")
    save_cache(tmp_path / "whole")
    with zipfile.ZipFile(tmp_path / "whole") as whole, zipfile.ZipFile(tmp_path / "cut", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: -1 if name.startswith("code") else None])
    with pytest.raises(ValueError, match="is damaged"):
        load_cache(tmp_path / "cut")
    assert cache.get("code", "key") == b"data"


def test_an_archive_for_another_instruction_set_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "avx512")
    save_cache(tmp_path / "archive")
    monkeypatch.setenv("FRAMEJIT_CPU_ISA", "avx2")
    with pytest.warns(FramejitWarning, match="made with the instruction set avx512.* has the instruction set avx2"):
        load_cache(tmp_path / "archive")


def test_an_archive_writes_only_entries(folder, tmp_path):
    save_cache(tmp_path / "archive")
    with zipfile.ZipFile(tmp_path / "archive", "a") as archive:
        archive.writestr("../stray", b"data")
    assert load_cache(tmp_path / "archive") == 0 and not (folder / "stray").exists()
