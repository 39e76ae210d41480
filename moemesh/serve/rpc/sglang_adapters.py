"""The ids that the SMG gateway gives to adapters. The engine knows an adapter only by its name."""

from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

from moemesh.engine.core import EngineCore
from moemesh.errors import InputError, brief
from moemesh.redaction import without_secrets


class AdapterIds:
    """An adapter that was loaded in another way, or without an id, has its name as its id."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._loaded_by: dict[str, proto.LoadLoRAAdapterRequest] = {}  # by the adapter's name

    def remember(self, request: proto.LoadLoRAAdapterRequest) -> None:
        self._loaded_by[request.lora_name] = request

    def forget(self, name: str) -> None:
        self._loaded_by.pop(name, None)

    def loaded(self) -> list[proto.LoadedLoRAAdapter]:
        """Describes each adapter that the engine has now."""
        adapters = []
        for name in self._core.adapters:
            request = self._loaded_by.get(name, proto.LoadLoRAAdapterRequest())
            adapter = proto.LoadedLoRAAdapter(
                lora_name=name,
                lora_id=request.lora_id or name,
                lora_path=without_secrets(request.lora_path),
                pinned=request.pinned,
            )
            adapters.append(adapter)
        return adapters

    def names_by_id(self) -> dict[str, str]:
        return {adapter.lora_id: adapter.lora_name for adapter in self.loaded()}

    def name_of(self, lora_id: str) -> str:
        """An id that no adapter has is taken as a name, which the engine then checks."""
        return self.names_by_id().get(lora_id, lora_id)

    def check(self, lora_id: str, name: str) -> None:
        """Raises if the id belongs to an adapter of another name."""
        owner = self.names_by_id().get(lora_id, name)
        if owner != name:
            raise InputError(f"lora_id {brief(lora_id)} belongs to the adapter {brief(owner)}, not to {brief(name)}")
