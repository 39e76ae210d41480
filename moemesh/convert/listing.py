"""The lists of a checkpoint's tensors: its index, its files' headers, or the manifest of a converted checkpoint."""

from collections.abc import Mapping
from functools import cached_property

from moemesh.convert.hub import HubFiles
from moemesh.convert.manifest import Manifest, is_converted
from moemesh.convert.model_files import CONFIG_FILE, INDEX_FILE, ModelFiles
from moemesh.convert.safetensors import Header, Tensor, read_header
from moemesh.errors import CheckpointError, brief
from moemesh.files import check_inside

SINGLE_FILE = "model.safetensors"


class Listing:
    """Reads each list when it is first needed, and keeps it, since an index can have half a million names.

    It downloads nothing, so `load` can ask it about the tensors before it knows that the model fits.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._headers: dict[str, Header] = {}  # by file

    def known_tensors(self) -> Mapping[str, Tensor | None] | None:
        """The tensors, from whichever list is at hand. An index gives only their names.

        Returns None if no list is, as for a single file that is still on the hub.
        """
        files = self._files
        if is_converted(files):
            return self.manifest.published_tensors

        file = SINGLE_FILE if self.file_named_in_config is None else self.file_named_in_config
        files.watch([file])
        if file != INDEX_FILE and files.exists(file):
            return self.header(file).tensors
        if file in (SINGLE_FILE, INDEX_FILE) and files.exists(INDEX_FILE):
            return dict.fromkeys(self.weight_map)
        return None

    def tensors_before_download(self) -> Mapping[str, Tensor | None] | None:
        """As `known_tensors`, but the hub is asked for the names in a single file. None if it does not say."""
        known = self.known_tensors()
        if known is not None or not isinstance(self._files, HubFiles):
            return known
        return self.tensors_in(self.file_named_in_config or SINGLE_FILE)

    def tensors_in(self, file: str) -> Mapping[str, Tensor | None] | None:
        """Those of one file, or only their names if it is still on the hub. None if there is no such file."""
        files = self._files
        if files.exists(file):
            files.watch([file])
            return self.header(file).tensors
        if not isinstance(files, HubFiles):
            return None

        import huggingface_hub

        try:
            header = huggingface_hub.HfApi().parse_safetensors_file_metadata(files.hub_id, file, revision=files.commit)
        except Exception:  # the download reports whatever is wrong
            return None
        return dict.fromkeys(header.tensors)

    @cached_property
    def file_named_in_config(self) -> str | None:
        """A config can name the file that transformers reads, whatever others lie beside it."""
        name = self._files.read_json(CONFIG_FILE, optional=True).get("transformers_weights")
        if name is None:
            return None

        label = self._files.label(CONFIG_FILE)
        is_safetensors = isinstance(name, str) and name.endswith(".safetensors")
        if name != INDEX_FILE and not is_safetensors:
            raise CheckpointError(
                f"{label}: transformers_weights must be {INDEX_FILE} or safetensors, not {brief(name)}"
            )
        check_inside([name], label)
        return name

    @cached_property
    def weight_map(self) -> dict[str, str]:
        """The file that holds each tensor, as the index has it."""
        weight_map = self._files.read_json(INDEX_FILE).get("weight_map")
        label = self._files.label(INDEX_FILE)
        if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
            raise CheckpointError(f"{label} needs a weight_map from tensor names to file names")
        check_inside(set(weight_map.values()), label)
        return weight_map

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self._files)

    def header(self, file: str) -> Header:
        """The header of a safetensors file that has been fetched."""
        if file not in self._headers:
            self._headers[file] = read_header(self._files, file)
        return self._headers[file]
