"""Models behind URLs, from an S3 server on loopback. It serves plain HTTP too."""

import threading
from types import SimpleNamespace

import pytest
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import moemesh
from moemesh import CheckpointError, InputError
from moemesh.convert import remote
from moemesh.convert.finding import find_files
from tests.support import FIXTURES, MODELS, assert_matches_reference, copy_model, read_tensors, write_tensors

SETTINGS = {"devices": 4, "tp": 2, "dtype": "float32", "cache_tokens": 2048, "max_sequences": 8}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Counts the bytes of weights that it sends, and cuts short the replies whose numbers are in `dropped`."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0))
    moto = DomainDispatcherApplication(create_backend_app)
    store = SimpleNamespace(sent=[], dropped=())

    def application(request, start_response):
        body = b"".join(moto(request, start_response))
        if request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith(".safetensors"):
            store.sent.append(len(body))
            if len(store.sent) in store.dropped:
                yield body[: len(body) // 2]
                request["werkzeug.socket"].shutdown(2)
                return
        yield body

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    store.url = f"http://127.0.0.1:{server.server_port}"
    store.options = {"endpoint_url": store.url, "key": "test", "secret": "test"}
    store.folder = copy_model(tmp_path, "qwen3_moe", tokenizer="byte_level")
    tensors = read_tensors(store.folder)
    store.needed = sum(tensor.nbytes for tensor in tensors.values())
    write_tensors(store.folder, tensors | {"vision_tower.weight": tensors["model.embed_tokens.weight"].repeat(99, 0)})
    bucket = s3fs.S3FileSystem(**store.options, s3_additional_kwargs={"ACL": "public-read"})
    bucket.mkdirs("models", exist_ok=True)
    bucket.put(f"{store.folder}/", "models/tiny", recursive=True)
    bucket.put(f"{FIXTURES}/formats/checkpoint-v1/", "models/converted", recursive=True)
    yield store
    server.shutdown()


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_only_the_ranges_needed_are_sent_and_a_dropped_connection_is_survived(store, protocol):
    store.dropped = (9,)
    url = "s3://models/tiny" if protocol == "s3" else f"{store.url}/models/tiny/"
    options = store.options if protocol == "s3" else None
    with moemesh.load(url, storage_options=options, **SETTINGS) as engine:
        assert_matches_reference(engine, "qwen3_moe")
        assert engine.tokenizer.decode(engine.tokenizer.encode("Hello")) == "Hello"
    header = int.from_bytes((store.folder / "model.safetensors").read_bytes()[:8], "little")
    assert store.needed < sum(store.sent) - store.sent[8] < 1.05 * store.needed + header


def test_a_converted_checkpoint(store):
    with moemesh.load("s3://models/converted", storage_options=store.options, **SETTINGS) as engine:
        assert_matches_reference(engine, "llama")


def test_an_object_that_is_replaced_after_its_bucket_was_listed(store):
    files = find_files("s3://models/tiny", storage_options=store.options)
    files.file_system.ls("models/tiny")
    other = s3fs.S3FileSystem(**store.options, skip_instance_cache=True)
    other.pipe("models/tiny/config.json", other.cat("models/tiny/config.json")[::-1])
    with pytest.raises(CheckpointError, match=r"config\.json changed while"):
        files.check_unchanged()


def test_retries_are_bounded(store):
    store.dropped = range(1, 100)
    with pytest.raises(CheckpointError, match="in 3 attempts"):
        moemesh.load(f"{store.url}/models/tiny")
    assert len(store.sent) == 3


def test_a_model_that_is_not_there(store):
    with pytest.raises(CheckpointError, match=r"s3://models/other/config\.json is missing"):
        moemesh.load("s3://models/other", storage_options=store.options)
    with pytest.raises(InputError, match="nosuch://"):
        moemesh.load(f"nosuch://{MODELS}")
