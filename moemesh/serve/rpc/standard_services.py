"""gRPC's own services for health checks and reflection."""

import asyncio
from collections.abc import AsyncIterator

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from moemesh.errors import brief
from moemesh.serve.refusals import NotFound
from moemesh.serve.service import Service

HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
HEALTH_POLL_SECONDS = 0.1


class HealthService:
    """All the services are healthy or not together, since they share one engine."""

    def __init__(self, service: Service, service_names: list[str]) -> None:
        self._service = service
        self._service_names = ["", *service_names]  # the empty name stands for the whole server

    async def Check(self, request: health_pb2.HealthCheckRequest) -> health_pb2.HealthCheckResponse:
        if request.service not in self._service_names:
            raise NotFound(f"there is no service {brief(request.service)}")
        return health_pb2.HealthCheckResponse(status=self._status_of(request.service))

    async def Watch(self, request: health_pb2.HealthCheckRequest) -> AsyncIterator[health_pb2.HealthCheckResponse]:
        """Sends the status at once, and then each time that it changes."""
        last_sent = None
        while True:
            status = self._status_of(request.service)
            if status != last_sent:
                last_sent = status
                yield health_pb2.HealthCheckResponse(status=status)
            await asyncio.sleep(HEALTH_POLL_SECONDS)

    def _status_of(self, service_name: str) -> str:
        if service_name not in self._service_names:
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if self._service.problem else "SERVING"


class ReflectionService:
    """The library's servicer, fitted to our handlers, which pass no context."""

    def __init__(self, service_names: list[str]) -> None:
        self._servicer = reflection.aio.ReflectionServicer(service_names)

    def ServerReflectionInfo(
        self, requests: AsyncIterator[reflection_pb2.ServerReflectionRequest]
    ) -> AsyncIterator[reflection_pb2.ServerReflectionResponse]:
        return self._servicer.ServerReflectionInfo(requests, None)
