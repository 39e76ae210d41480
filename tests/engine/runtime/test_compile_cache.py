import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moemesh.engine.runtime import compile_cache
from moemesh.engine.runtime.compile_cache import ProgramCache
from tests.support import run_python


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
    monkeypatch.setattr(compile_cache, "MAX_ENTRIES", 100)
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


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda entry: entry[:-1], lambda entry: bytes(len(entry)), lambda entry: b"P" + entry[1:]],
    ids=["empty", "truncated", "zeroed", "changed"],
)
def test_a_damaged_program_is_absent_until_it_is_written_again(tmp_path, damage):
    cache = ProgramCache(tmp_path)
    cache.put("key", b"program")
    (tmp_path / "key").write_bytes(damage((tmp_path / "key").read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"program")
    assert cache.get("key") == b"program"


def test_the_folder_may_be_removed_while_it_is_in_use(tmp_path):
    cache = ProgramCache(tmp_path / "removed")
    cache.put("key", b"program")
    assert cache.get("key") == b"program"


def test_a_start_that_finds_its_programs_never_lists_the_folder(tmp_path, monkeypatch):
    ProgramCache(tmp_path).put("key", b"program")
    monkeypatch.delattr(os, "scandir")
    assert ProgramCache(tmp_path).get("key") == b"program"


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["MOEMESH_CACHE", "JAX_COMPILATION_CACHE_DIR"])
def test_jax_compiles_a_truncated_program_once_more(tmp_path, setting):
    script = """
import pathlib, sys, jax, numpy
from moemesh.engine.runtime.compile_cache import enable_compilation_cache
enable_compilation_cache()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def is_found():
    events.clear()
    jax.clear_caches()
    assert jax.jit(lambda x: x + 1)(numpy.int32(1)) == 2
    return "/jax/compilation_cache/cache_hits" in events

print(is_found(), is_found())
for path in filter(pathlib.Path.is_file, pathlib.Path(sys.argv[1]).rglob("*")):
    path.write_bytes(path.read_bytes()[:100])
print(is_found(), is_found())
"""
    result = run_python("-c", script, tmp_path, **{setting: str(tmp_path)})
    assert result.stdout == "False True\n" * 2, result.stderr
    if setting == "MOEMESH_CACHE":
        assert "Error reading" not in result.stderr
