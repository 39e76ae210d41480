import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moemesh.engine import program_cache
from moemesh.engine.program_cache import ProgramCache


def test_the_programs_used_longest_ago_make_room(tmp_path):
    cache = ProgramCache(tmp_path, limit=1000)
    (tmp_path / "autotuning").mkdir()
    for age, key in enumerate("abcd"):
        cache.put(key, key.encode() * 200)
        os.utime(tmp_path / key, (age, age))
    assert cache.get("a") == b"a" * 200
    ProgramCache(tmp_path, limit=1000).put("e", bytes(400))  # as a later start would
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "autotuning", "d", "e"]
    assert cache.get("b") is None


def test_small_programs_are_bounded_in_number_and_few_writes_read_the_folder(tmp_path, monkeypatch):
    scandir = os.scandir
    scans = []
    monkeypatch.setattr(program_cache, "MAX_ENTRIES", 100)
    monkeypatch.setattr(os, "scandir", lambda folder: scans.append(folder) or scandir(folder))
    cache = ProgramCache(tmp_path)
    for key in range(300):
        cache.put(str(key), b"x")
    assert 0 < len(scans) <= 21  # at the first write, and then for each tenth of the limit
    assert 90 <= len(list(tmp_path.iterdir())) <= 100


def test_a_reader_never_sees_part_of_a_program(tmp_path):
    program = bytes(2**22)

    def write_and_read(_):
        cache = ProgramCache(tmp_path)
        cache.put("key", program)
        return len(cache.get("key"))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {len(program)}


def test_a_write_that_fails_leaves_nothing(tmp_path, monkeypatch):
    write = Path.write_bytes

    def fill_the_disk(path, content):
        write(path, content[:3])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        ProgramCache(tmp_path).put("key", b"program")
    assert not list(tmp_path.iterdir())
