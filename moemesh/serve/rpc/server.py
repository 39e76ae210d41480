"""Starts the gRPC server, with all of its services."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from moemesh.serve.rpc.handlers import service_handler
from moemesh.serve.rpc.moemesh_service import MOEMESH, MoemeshService
from moemesh.serve.rpc.sglang_service import SGLANG, SglangService
from moemesh.serve.rpc.standard_services import HEALTH, REFLECTION, HealthService, ReflectionService
from moemesh.serve.service import Service
from moemesh.serve.settings import MAX_MESSAGE_BYTES, Settings

_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # or a second server would take the port too, and half of the calls
    "grpc.keepalive_permit_without_calls": 1,  # gateways ping idle connections
    "grpc.http2.min_ping_interval_without_data_ms": 5000,
    "grpc.server.max_pending_requests": 2**16,  # gRPC would drop a burst that our own queue takes
    "grpc.server.max_pending_requests_hard_limit": 2**16,
}


@asynccontextmanager
async def serving_grpc(service: Service) -> AsyncIterator[int]:
    """Listens until the block ends. It gives the port."""
    names = [descriptor.full_name for descriptor in (MOEMESH, SGLANG, HEALTH, REFLECTION)]
    servicers: dict[ServiceDescriptor, object] = {
        MOEMESH: MoemeshService(service),
        SGLANG: SglangService(service),
        HEALTH: HealthService(service, names),
        REFLECTION: ReflectionService(names),
    }

    server = grpc.aio.server(options=list(_OPTIONS.items()))
    for descriptor, servicer in servicers.items():
        server.add_generic_rpc_handlers([service_handler(service, descriptor, servicer)])
    port = _add_port(server, service.settings)

    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace=1)


def _add_port(server: grpc.aio.Server, settings: Settings) -> int:
    address = settings.address(settings.grpc_port)
    tls_files = settings.tls_files()
    if tls_files is None:
        return server.add_insecure_port(address)
    certificate, key = tls_files
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    return server.add_secure_port(address, credentials)
