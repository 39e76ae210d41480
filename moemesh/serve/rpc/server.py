"""The gRPC server: its services, and what happens around every call."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2

from moemesh.errors import InputError, brief
from moemesh.serve.access import authenticate
from moemesh.serve.proto import moemesh_pb2
from moemesh.serve.refusals import NotFound, Unauthenticated, describe
from moemesh.serve.rpc.admin import needs_admin
from moemesh.serve.rpc.messages import kind_of
from moemesh.serve.rpc.moemesh_service import MoemeshService
from moemesh.serve.rpc.sglang_service import SglangService
from moemesh.serve.service import Service
from moemesh.serve.settings import MAX_MESSAGE_BYTES

HEALTH_POLL_SECONDS = 0.1
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
_SGLANG = sglang_scheduler_pb2.DESCRIPTOR.services_by_name["SglangScheduler"]
_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.so_reuseport": 0,  # or a second server would take the port too, and half of the calls
    "grpc.keepalive_permit_without_calls": 1,  # gateways ping idle connections
    "grpc.http2.min_ping_interval_without_data_ms": 5000,
    "grpc.server.max_pending_requests": 2**16,  # gRPC would drop a burst that our own queue takes
    "grpc.server.max_pending_requests_hard_limit": 2**16,
}


class _Health:
    def __init__(self, service: Service, names: list[str]) -> None:
        self._service = service
        self._names = ["", *names]

    async def Check(self, request: Any) -> Any:
        if request.service not in self._names:
            raise NotFound(f"there is no service {brief(request.service)}")
        return health_pb2.HealthCheckResponse(status="NOT_SERVING" if self._service.problem else "SERVING")

    async def Watch(self, request: Any) -> AsyncIterator[Any]:
        last = None
        unknown = health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        while True:
            if (now := await self.Check(request) if request.service in self._names else unknown) != last:
                yield (last := now)
            await asyncio.sleep(HEALTH_POLL_SECONDS)


class _Reflection:
    def __init__(self, names: list[str]) -> None:
        self._servicer = reflection.aio.ReflectionServicer(names)

    def ServerReflectionInfo(self, requests: Any) -> Any:
        return self._servicer.ServerReflectionInfo(requests, None)


@asynccontextmanager
async def serving_grpc(service: Service) -> AsyncIterator[int]:
    """Gives the port."""
    servicers: dict[Any, Any] = {
        moemesh_pb2.DESCRIPTOR.services_by_name["Moemesh"]: MoemeshService(service),
        _SGLANG: SglangService(service),
    }
    names = [descriptor.full_name for descriptor in (*servicers, _HEALTH, _REFLECTION)]
    servicers |= {_HEALTH: _Health(service, names), _REFLECTION: _Reflection(names)}
    server = grpc.aio.server(options=list(_OPTIONS.items()))
    settings = service.settings
    for descriptor, servicer in servicers.items():
        methods = [method for method in descriptor.methods if hasattr(servicer, method.name)]
        handlers = {method.name: _handler(service, method, getattr(servicer, method.name)) for method in methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(descriptor.full_name, handlers)])
    address = settings.address(settings.grpc_port)
    if files := settings.tls_files():
        credentials = grpc.ssl_server_credentials([(files[1].read_bytes(), files[0].read_bytes())])
        port = server.add_secure_port(address, credentials)
    else:
        port = server.add_insecure_port(address)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(grace=1)


def _handler(service: Service, method: Any, answer: Callable[[Any], Any]) -> Any:
    """`answer` takes the request alone, and raises our errors. gRPC cancels it when its client leaves."""
    request_type = GetMessageClass(method.input_type)

    async def handle(message: Any, context: Any) -> Any:
        code = "CANCELLED"
        try:
            request = message if method.client_streaming else _parse(request_type, message)
            if method.containing_service is not _HEALTH:
                _authenticate(service, method, request, dict(context.invocation_metadata()).get("authorization"))
            result = answer(request)
            if method.server_streaming:
                async with aclosing(result) as responses:
                    async for response in responses:
                        await service.jobs.wait_for_client(context.write(response))
            result = None if method.server_streaming else await result
            code = "OK"
            return result
        except (grpc.aio.InternalError, grpc.aio.UsageError):  # a write to a client that has left
            return None
        except Exception as error:
            status, details = describe(error)
            await context.abort(grpc.StatusCode[code := status.grpc], details)
        finally:
            service.metrics.requests.labels(method.full_name, code).inc()

    parse = request_type.FromString if method.client_streaming else None
    return getattr(grpc, f"{kind_of(method)}_rpc_method_handler")(
        handle, parse, lambda response: response.SerializeToString()
    )


def _authenticate(service: Service, method: Any, request: Any, authorization: str | None) -> None:
    try:
        authenticate(service.settings, authorization, is_admin=needs_admin(method.name, request))
    except Unauthenticated as error:
        if authorization is None and method.containing_service is _SGLANG:
            advice = "the SMG gateway sends none, so give the key to the gateway instead"
            raise Unauthenticated(f"{error}; {advice}") from None
        raise


def _parse(request_type: Any, message: bytes) -> Any:
    try:
        return request_type.FromString(message)
    except DecodeError:
        raise InputError(f"the request is not a valid {request_type.DESCRIPTOR.full_name}") from None
