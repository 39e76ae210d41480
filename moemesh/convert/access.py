"""How an engine reaches files: with the revision and the `storage_options` that it was loaded with."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from moemesh.convert.model_files import DESCRIPTION_FILES, ModelFiles, is_hub_id, is_url

# The URLs of an object store name a bucket. Its options name the host.
_STORES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}


@dataclass(frozen=True)
class Access:
    model: str | os.PathLike[str] = field(repr=False)
    revision: str | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    progress: bool | None = None

    def find(
        self, source: str | os.PathLike[str], described_by: Sequence[str] = DESCRIPTION_FILES, commit: str | None = None
    ) -> ModelFiles:
        """The files of the model, of an update or of an adapter.

        Args:
            commit: the one that another process found, if the source is a hub id.
        """
        revision = self.revision if source is self.model or source == self.model else None
        if commit and is_hub_id(source):
            revision = commit
        return ModelFiles.find(source, self.progress, self._options_for(source), described_by, revision=revision)

    def _options_for(self, source: object) -> Mapping[str, Any] | None:
        """Those that came with a URL are credentials for its service, and must not go to another."""
        if is_url(self.model) and is_url(source) and _service(str(source)) != _service(str(self.model)):
            return None
        return self.storage_options


def _service(url: str) -> tuple[str, str | None]:
    """As with cookies, the port does not count."""
    scheme = url.partition("://")[0]
    if scheme in _STORES:
        return _STORES[scheme], None
    try:
        return scheme, urlsplit(url).hostname
    except ValueError:  # a malformed URL, which reading will report
        return scheme, url
