"""Files that change while they are read, and servers that fail."""

import itertools
import logging
import os
import shutil
import time
import traceback
from email.utils import formatdate

import fsspec
import pytest

import moemesh
from moemesh import CheckpointError
from moemesh.convert import remote
from moemesh.convert.access import Access
from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.conversion import convert_checkpoint
from moemesh.convert.finding import find_files
from moemesh.errors import brief, one_line
from tests.convert.hosting import hosted, serving
from tests.convert.versions import scaled_model
from tests.support import MODELS, copy_model, load_tiny

SINGLE = "model.safetensors"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
GENERATION = "generation_config.json"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0,) * 5)


@pytest.fixture
def midway(monkeypatch):
    """Runs an action just before the tenth read of a tensor."""

    def arrange(action):
        read = Checkpoint.read
        reads = itertools.count(1)

        def act_and_read(*arguments):
            if next(reads) == 10:
                action()
            read(*arguments)

        monkeypatch.setattr(Checkpoint, "read", act_and_read)

    return arrange


def rewrite_keeping_its_time(source, target):
    before = target.stat()
    target.write_bytes(source.read_bytes())
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def copy_of(model, destination):
    return convert_checkpoint(model, destination, to="safetensors")


@pytest.mark.parametrize("change", [os.replace, rewrite_keeping_its_time])
@pytest.mark.parametrize("name", [*SHARDS, "model.safetensors.index.json", "config.json"])
def test_a_local_file_that_changes_during_a_conversion(tmp_path, midway, change, name):
    old = copy_model(tmp_path / "old", "qwen3_moe")
    new = scaled_model(tmp_path / "new", 2, "qwen3_moe")
    midway(lambda: change(new / name, old / name))
    with pytest.raises(CheckpointError, match=f"{name} changed while"):
        copy_of(old, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_link_that_moves_to_the_next_checkpoint_during_a_load(tmp_path, midway):
    (tmp_path / "latest").symlink_to(MODELS / "llama")
    (tmp_path / "next").symlink_to(scaled_model(tmp_path / "new", 2))
    midway(lambda: (tmp_path / "next").replace(tmp_path / "latest"))
    with pytest.raises(CheckpointError, match="changed while"):
        load_tiny(tmp_path / "latest")


def test_a_config_that_appears_during_a_load(tmp_path, midway):
    (copy_model(tmp_path, "llama") / GENERATION).unlink()
    midway(lambda: (tmp_path / GENERATION).write_text("{}"))
    with pytest.raises(CheckpointError, match=f"{GENERATION} changed while"):
        load_tiny(tmp_path)


@pytest.mark.parametrize("etags", [True, False])
def test_a_hosted_file_that_is_replaced(tmp_path, midway, etags):
    old = scaled_model(tmp_path / "old", 1)
    new = scaled_model(tmp_path / "new", 2)
    midway(lambda: (new / SINGLE).replace(old / SINGLE))
    with hosted(old, etags=etags) as url:
        with pytest.raises(CheckpointError, match=f"{SINGLE} changed while"):
            copy_of(url, tmp_path / "copy")
        assert (copy_of(url, tmp_path / "copy") / SINGLE).read_bytes() == (old / SINGLE).read_bytes()


@pytest.mark.parametrize(("age", "reads"), [(0, 2), (3600, 1)])
def test_a_file_with_only_a_date_is_read_twice_while_it_is_new(age, reads):
    modified = time.time() - age
    commands = []

    def answer(request):
        commands.append(request.command)
        request.reply(200, b"{}", {"Last-Modified": formatdate(modified, usegmt=True)})

    with serving(answer) as url:
        files = find_files(url, described_by=[GENERATION])
        files.check_unchanged()
        assert commands.count("GET") == reads
        modified -= 1
        with pytest.raises(CheckpointError, match="changed while"):
            files.check_unchanged()


def test_a_tag_counts_for_more_than_a_date_and_is_that_of_the_uncompressed_file():
    dates = itertools.count()

    def answer(request):
        tag = '"zipped"' if "gzip" in request.headers["Accept-Encoding"] else '"plain"'
        status = 200 if request.headers["If-Match"] in (None, tag) else 412
        request.reply(status, b"{}", {"ETag": tag, "Last-Modified": formatdate(next(dates), usegmt=True)})

    with serving(answer) as url:
        files = find_files(url, described_by=[GENERATION])
        files.check_unchanged()
        assert files.read_json(GENERATION) == {}


def test_a_file_that_is_replaced_in_another_file_system(tmp_path, midway):
    memory = fsspec.filesystem("memory")
    memory.put(f"{scaled_model(tmp_path / 'old', 1)}/", str(tmp_path), recursive=True)
    midway(lambda: memory.put(str(scaled_model(tmp_path / "new", 2) / SINGLE), f"{tmp_path}/{SINGLE}"))
    with pytest.raises(CheckpointError, match=f"{SINGLE} changed while"):
        copy_of(f"memory://{tmp_path}", tmp_path / "copy")


FAULTS = {
    "dropped": lambda request: None,
    "busy": lambda request: request.reply(429),
    "down": lambda request: request.reply(503),
    "short": lambda request: request.reply(200, b"{}"),
    "cut": lambda request: request.reply(200, b"{}", {"Content-Length": 99}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_request_is_retried_or_reported(fault):
    def fail(request):
        is_spared = request.name != GENERATION or (request.command == "HEAD" and fault in ("short", "cut"))
        if is_spared or next(requests) >= failures:
            return False
        FAULTS[fault](request)
        return True

    with hosted(MODELS / "llama", fail) as url:
        requests = itertools.count()
        failures = 4
        files = find_files(url)
        assert (files.folder / GENERATION).read_bytes() == (MODELS / "llama" / GENERATION).read_bytes()
        failures = 1000
        with pytest.raises(CheckpointError, match=f"cannot read {url}/{GENERATION} in 6 attempts"):
            find_files(url)


@pytest.mark.parametrize("status", [401, 403])
def test_a_file_that_may_not_be_read_is_not_missing(status):
    with (
        hosted(MODELS / "llama", lambda request: request.name == GENERATION and not request.reply(status)) as url,
        pytest.raises(CheckpointError, match=f"{GENERATION}.* may not be read"),
    ):
        find_files(url)


@pytest.mark.parametrize("status", [401, 403])
def test_a_bucket_that_cannot_be_listed_forbids_the_files_that_it_lacks(status):
    def forbid(request):
        return not (MODELS / "qwen3_moe" / request.name).exists() and not request.reply(status)

    with hosted(MODELS / "qwen3_moe", forbid) as url:
        assert Checkpoint(find_files(url)).tensors


def test_a_link_to_nothing_is_not_a_missing_file(tmp_path):
    (copy_model(tmp_path, "llama") / GENERATION).unlink()
    (tmp_path / GENERATION).symlink_to("gone")
    with pytest.raises(CheckpointError, match=f"{GENERATION} is a link to a file that is missing"):
        load_tiny(tmp_path)


def test_a_single_file_comes_before_a_stale_index_behind_a_url_too(tmp_path):
    shutil.copy(MODELS / "llama" / SINGLE, copy_model(tmp_path, "qwen3_moe"))
    with hosted(tmp_path) as url:
        assert list(Checkpoint(find_files(url)).headers) == [SINGLE]


def test_a_signed_url_works_and_its_secrets_are_never_shown(tmp_path, caplog):
    def check_signature(request):
        if not request.path.endswith("?sig=SECRET"):
            request.reply(403)
        elif request.name == broken:
            request.reply(302, headers={"Location": "/elsewhere?sig=SECRET2"})
        else:
            return False
        return True

    caplog.set_level(logging.DEBUG, "fsspec")
    with hosted(MODELS / "llama", check_signature) as url:
        signed = url.replace("//", "//me:SECRET@") + "/?sig=SECRET"
        broken = None
        with moemesh.load(signed, devices=1, cache_tokens=256) as engine:
            assert f"'{url}'" in repr(engine)
        broken = SINGLE
        attempts = [
            lambda: copy_of(signed, tmp_path / "copy"),
            lambda: copy_of(MODELS / "llama", signed),
            lambda: moemesh.load(signed.upper()),
            lambda: moemesh.load(signed + "3"),
            lambda: moemesh.load(url + "/?name=a b&sig=SECRET"),
            lambda: moemesh.load(signed, placement=signed),
        ]
        for attempt in attempts:
            with pytest.raises(moemesh.MoemeshError) as error:
                attempt()
            assert error.value.__context__ is None
            assert "SECRET" not in "".join(traceback.format_exception_only(error.value))
    assert url in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://me:p@ss/word@host:8/a?sig=1&b=2 now", "see https://host:8/a now"),
        ("https://token@host/a", "https://host/a"),
        ("https://host/a?token", "https://host/a"),
        ("https://host:8/a@b", "https://host:8/a@b"),
        ("hf://owner/name@v1", "hf://owner/name@v1"),
        ("https?://a(?:b)", "https?://a(?:b)"),
        (f"https://host/a?sig={'1' * 500}", "https://host/a"),
    ],
)
def test_what_messages_show_of_a_url(text, shown):
    assert one_line(text) == shown
    assert brief([text]) == repr([shown])


@pytest.mark.parametrize(
    ("model", "source", "is_sent"),
    [
        ("https://a.test/model", "https://A.test:8443/adapter", True),
        ("https://a.test/model", "https://b.test/adapter", False),
        ("https://a.test/model", "https://a.test@b.test/adapter", False),
        ("https://a.test/model", "http://a.test/adapter", False),
        ("s3://models/base", "s3a://adapters/sql", True),
        ("s3://models/base", "https://models/sql", False),
        (MODELS / "llama", "s3://adapters/sql", True),
    ],
)
def test_where_storage_options_go(monkeypatch, model, source, is_sent):
    monkeypatch.setattr(remote.RemoteFiles, "connect", lambda url, options, names: options)
    assert Access(model, storage_options={"key": "k"}).find(source) == ({"key": "k"} if is_sent else {})
