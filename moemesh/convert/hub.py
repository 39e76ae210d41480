"""A model's files on the Hugging Face hub, which are downloaded to the cache of the hub's client."""

import glob
import logging
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from moemesh.convert.model_files import CONFIG_FILE, ModelFiles
from moemesh.errors import CheckpointError, brief, one_line
from moemesh.progress import bar_class
from moemesh.redaction import redact_logs

# Few models need these two, and a cache that another program or release filled may lack them.
_SELDOM_NEEDED = ("added_tokens.json", "chat_template.json")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_LOGGERS = ("huggingface_hub.file_download", "huggingface_hub.utils._http")
_HUB_TIMEOUT_SECONDS = 10

logger = logging.getLogger(__name__)


class _NotCached(CheckpointError):
    """The hub is out of reach, and its cache lacks a file."""


@dataclass(frozen=True, kw_only=True)
class HubFiles(ModelFiles):
    """One commit of a repository, in the hub client's cache."""

    hub_id: str
    progress: bool | None

    @classmethod
    def download(
        cls, hub_id: str, described_by: Collection[str], revision: str | None, progress: bool | None
    ) -> "HubFiles":
        """Downloads the small files `described_by`. Weights come later, from the same commit."""
        try:
            snapshot = _download(hub_id, described_by, revision, progress)
        except _NotCached as error:
            needed = [name for name in described_by if name not in _SELDOM_NEEDED]
            snapshot = _download(hub_id, needed, revision, progress)
            logger.warning("Going on without a file that few models need. %s", error)
        return cls(snapshot, commit=snapshot.name, hub_id=hub_id, progress=progress)

    @property
    def name(self) -> str:
        return self.hub_id

    def fetch(self, names: Collection[str]) -> None:
        if not all(self.exists(name) for name in names):
            _download(self.hub_id, names, self.commit, self.progress)

    def watch(self, names: Iterable[str]) -> None:
        """Does nothing: a commit never changes, though any process may add its other files to the cache."""

    def warn_if_stale(self) -> None:
        """Warns if the hub is out of reach, since its client then falls back on the cache without a word."""
        import huggingface_hub

        try:
            huggingface_hub.HfApi().repo_info(self.hub_id, revision=self.commit, timeout=_HUB_TIMEOUT_SECONDS)
        except Exception as error:  # as in `_download`
            message = "The hub could not be asked about %s, so its cached commit %s is read: %s"
            logger.warning(message, self.hub_id, self.commit, one_line(error))


def is_hub_id(model: object) -> bool:
    """Whether this has the form owner/name, and no local path has the same name."""
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        return False
    return not os.path.lexists(model)


def cached_folder(hub_id: str, revision: str | None) -> Path | None:
    """The folder of the commit that this revision was when it was last downloaded. It does not ask the hub."""
    import huggingface_hub

    config = huggingface_hub.try_to_load_from_cache(hub_id, CONFIG_FILE, revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _download(hub_id: str, names: Collection[str], revision: str | None, progress: bool | None) -> Path:
    """Downloads those of the files that the revision has. Returns their folder, which is named by its commit."""
    import huggingface_hub

    redact_logs(*_HUB_LOGGERS)  # the hub redirects to signed URLs
    patterns = [glob.escape(name) for name in names]
    try:
        snapshot = huggingface_hub.snapshot_download(
            hub_id, revision=revision, allow_patterns=patterns, tqdm_class=bar_class(progress)
        )
        return Path(snapshot)
    except Exception as error:  # the hub raises its own errors, and those of whichever HTTP client it uses
        reason = one_line(error)
        is_out_of_reach = huggingface_hub.constants.HF_HUB_OFFLINE or hasattr(error, "snapshot_path")

    # Raised outside the handler, so that it holds on to no error with a signed URL in it.
    error_type = _NotCached if is_out_of_reach else CheckpointError
    at_revision = f" at revision {brief(revision)}" if revision else ""
    raise error_type(
        f"{hub_id} is not a folder, and could not be fetched from the Hugging Face hub{at_revision}: {reason}"
    )
