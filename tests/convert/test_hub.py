import os

import pytest
from huggingface_hub import constants

import moemesh
from moemesh import CheckpointError, InputError
from moemesh.cli import main
from moemesh.convert.finding import find_files
from moemesh.convert.listing import Listing
from tests.convert.hosting import hub
from tests.convert.versions import final_norm, scaled_model
from tests.support import MODELS, read_tensors

OLD = "a" * 40
NEW = "b" * 40
NORM = read_tensors(MODELS / "llama")["model.norm.weight"]


@pytest.fixture
def branches(tmp_path, monkeypatch):
    """The commits that each branch has at its next look-ups. It stays at the last."""
    branches = {"main": [NEW], "tuned": [OLD]}

    def resolve(revision):
        history = branches.get(revision, [None])
        return history.pop(0) if len(history) > 1 else history[0]

    with hub({OLD: MODELS / "llama", NEW: scaled_model(tmp_path / "new", 2)}, resolve) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield branches


def load(**arguments):
    return moemesh.load("owner/name", devices=1, cache_tokens=256, lora_rank=0, **arguments)


def test_a_single_file_without_a_draft_head_is_refused_before_its_download(branches, tmp_path):
    with pytest.raises(moemesh.CheckpointError, match="draft_model: owner/name holds no draft head"):
        moemesh.load(MODELS / "llama", devices=1, speculate="mtp", draft_model="owner/name")
    files = find_files("owner/name")
    assert Listing(files).tensors_before_download().keys() == read_tensors(MODELS / "llama").keys()
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_a_branch_is_resolved_once_for_a_load_and_again_for_an_update(branches, monkeypatch, caplog):
    branches["tuned"] = [OLD, NEW]
    branches["main"] = [OLD]
    with load(revision="tuned") as engine:
        assert (final_norm(engine) == NORM).all()
        engine.update_weights("owner/name")
        assert (final_norm(engine) == 2 * NORM).all()
        assert "cached commit" not in caplog.text
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        engine.update_weights("owner/name")
        assert f"cached commit {NEW}" in caplog.text

    for revision, factor in (OLD, 1), ("tuned", 2):
        with load(revision=revision) as engine:
            assert (final_norm(engine) == factor * NORM).all()


def test_offline_a_cache_may_lack_only_files_that_few_models_need(branches, tmp_path, monkeypatch, caplog):
    (tmp_path / "new" / "added_tokens.json").write_text("{}")
    cached = find_files("owner/name").folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (cached / "added_tokens.json").resolve().unlink()
    assert find_files("owner/name").commit == NEW
    assert "added_tokens.json" in caplog.text
    (cached / "generation_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"generation_config\.json"):
        find_files("owner/name")


def test_convert_takes_a_revision(branches, tmp_path):
    assert main(["convert", "owner/name", str(tmp_path / "copy"), "--to", "safetensors", "--revision", "tuned"]) == 0
    assert (read_tensors(tmp_path / "copy")["model.norm.weight"] == NORM).all()


def test_a_revision_that_is_not_there(branches):
    with pytest.raises(CheckpointError, match="at revision 'v9'") as error:
        load(revision="v9")
    assert error.value.__context__ is None


@pytest.mark.parametrize("model", [MODELS / "llama", os.fspath(MODELS / "llama"), "memory://llama"])
def test_only_a_hub_id_has_revisions(model):
    with pytest.raises(InputError, match="needs a hub id"):
        moemesh.load(model, revision="main")
