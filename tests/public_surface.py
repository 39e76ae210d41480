"""Lists the public surface as facts, one to a line. `python -m tests.public_surface` adds new ones to the record."""

import argparse
import asyncio
import dataclasses
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

import moemesh
import moemesh.plot
import moemesh.sharding
from moemesh import cli
from moemesh.cli.flags import number_or_name
from moemesh.cli.parsing.readers import TOOL_PARSERS
from moemesh.cli.parsing.rows import Refused
from moemesh.cli.parsing.table import TABLE
from moemesh.engine.requests.options import CHAT_OPTION_NAMES, OPTION_NAMES
from moemesh.engine.views import Glance
from moemesh.model.decoder import Decoder
from moemesh.serve.http import routes
from moemesh.serve.metrics import Metrics
from moemesh.serve.proto import moemesh_pb2
from moemesh.serve.request_log import Call
from moemesh.serve.rpc.sglang_service import SglangService
from moemesh.serve.settings import Settings
from moemesh.text.tokenizer import Tokenizer

RECORD = Path(__file__).parent / "fixtures" / "public_surface.txt"
PROTOCOL_METHODS = ("__enter__", "__exit__", "__call__", "__iter__", "__len__")
MADE_BY_LOAD = (moemesh.Engine, Tokenizer)  # so their constructors are private
DOCUMENTED_MODEL_ATTRIBUTES = {"hidden_size", "vocab_size", "moe_shape", "adapter"}  # of `engine.model`


def recorded():
    return set(RECORD.read_text().splitlines())


def current():
    return {*python_facts(), *option_facts(), *flag_facts(), *route_facts(), *metric_facts(), *proto_facts()}


def python_facts():
    for module in (moemesh, moemesh.sharding, moemesh.plot):
        for name in module.__all__:
            value = getattr(module, name)
            if value is moemesh.Model:
                yield from model_facts()
                continue
            describe = class_facts if inspect.isclass(value) else function_facts
            yield from describe(f"{module.__name__}.{name}", value)
    yield from class_facts("moemesh.Engine.tokenizer", Tokenizer)


def model_facts():
    """Its layers, and the methods that a step calls, may change."""
    yield "moemesh.Model"
    attributes = {*instance_attributes(Decoder), *instance_attributes(moemesh.Model), *dir(moemesh.Model)}
    yield from (f"moemesh.Engine.model.{attribute}" for attribute in attributes & DOCUMENTED_MODEL_ATTRIBUTES)
    yield from function_facts("moemesh.Model.__call__", moemesh.Model.__call__)
    yield from function_facts("moemesh.Model.log_probs", moemesh.Model.log_probs)


def instance_attributes(cls):
    """The public names that the class's own code assigns on `self`. Reading the source saves loading a model."""
    return set(re.findall(r"^ +self\.([a-z]\w*)(?:: [^=\n]+)? = ", inspect.getsource(cls), re.MULTILINE))


def class_facts(name, cls):
    yield name
    yield from (f"{name}.{attribute}" for attribute in instance_attributes(cls))
    if dataclasses.is_dataclass(cls) or issubclass(cls, Exception) or cls is moemesh.Placement:
        yield f"{name} is pickled as {cls.__module__}.{cls.__qualname__}"
    if issubclass(cls, Exception):
        yield from (f"{name} is a {base.__name__}" for base in cls.__mro__[1:-1])
        return
    if cls not in MADE_BY_LOAD:
        yield from function_facts(name, cls)
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    for member in dir(cls):
        if member.startswith("_") and member not in PROTOCOL_METHODS:
            continue
        yield f"{name}.{member}"
        if inspect.isroutine(getattr(cls, member)) and member not in PROTOCOL_METHODS:
            yield from function_facts(f"{name}.{member}", getattr(cls, member))


def function_facts(name, function):
    yield name
    parameters = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    yield f"{name}() needs {', '.join(required) or 'nothing'}"
    for position, parameter in enumerate(parameters):
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name}() takes {parameter.name} at position {position}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            default = "" if parameter.default is parameter.empty else repr(parameter.default)
            yield f"{name}() takes {parameter.name}={default}"


def option_facts():
    yield from (f"option {name}" for name in OPTION_NAMES)
    yield from (f"chat option {name}" for name in CHAT_OPTION_NAMES)
    yield from (f"server setting {field.name}={field.default!r}" for field in dataclasses.fields(Settings))


def flag_facts(parser=None):
    parser = parser or cli.build_parser()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flag_facts(command)
                if "--config" in command.vocabulary.flags:
                    yield f"$ {command.prog} takes the peers' flags"
            yield from peer_flag_facts()
            continue
        types = ("int", "str") if action.type is number_or_name else (getattr(action.type, "__name__", "str"),)
        values = ["nothing"] if action.nargs == 0 else [name + (action.nargs or "") for name in types]
        repeats = ", repeatedly" if isinstance(action, argparse._AppendAction) else ""
        for flag in action.option_strings or [action.dest.upper()]:
            yield from (f"$ {parser.prog} {flag} takes {value}{repeats}" for value in values)
            yield from (f"$ {parser.prog} {flag} {choice}" for choice in action.choices or ())
            if action.nargs == "?" and action.option_strings:
                yield f"$ {parser.prog} {flag} alone means {action.const!r}"
            if action.default not in (None, False, argparse.SUPPRESS):
                yield f"$ {parser.prog} {flag} defaults to {action.default!r}"


def peer_flag_facts():
    """Those that are refused are no promise. One that has no effect may gain one."""
    for row in TABLE:
        if not isinstance(row, Refused):
            yield from (f"peer's flag {flag} takes {takes.name.lower()}" for flag, takes in row.flags.items())
    yield from (f"peer's flag --tool-call-parser {name}" for names in TOOL_PARSERS.values() for name in names)


def route_facts():
    for route in routes.ROUTES:
        yield from (f"HTTP {method} {route.path}" for method in route.methods)
        yield from (f"HTTP {route.path} takes {name}" for name in route.fields)
    yield from (f"rpc SglangScheduler.{name}" for name in vars(SglangService) if name[0].isupper())


def metric_facts():
    ones = {field.name: 1 for field in dataclasses.fields(moemesh.Stats)}
    stats = moemesh.Stats(**ones | {"utilization": {10: 1.0}})
    glance = Glance(stats=stats, adapter_ranks={}, lora_rank=0)
    core = SimpleNamespace(has_stopped=False, glance=lambda: glance, adapter_cache=SimpleNamespace(arriving=list))
    metrics = Metrics(core, "model")
    metrics.observe_call(Call("id", "/health", 200))
    for family in text_string_to_metric_families(asyncio.run(metrics.render()).decode()):
        if not family.name.startswith("process_") and not family.name.endswith("_created"):  # the library adds those
            yield f"metric {family.name} is a {family.type}"
            yield from (f"metric {family.name} has the label {label}" for label in family.samples[0].labels)


def proto_facts():
    for service in moemesh_pb2.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            stream = "stream " if method.server_streaming else ""
            yield f"rpc {method.full_name}({method.input_type.name}) returns {stream}{method.output_type.name}"
    for message in moemesh_pb2.DESCRIPTOR.message_types_by_name.values():
        yield from message_facts(message)
    for enum in moemesh_pb2.DESCRIPTOR.enum_types_by_name.values():
        yield from (f"proto {enum.full_name}.{value.name} = {value.number}" for value in enum.values)


def message_facts(message):
    for field in message.fields:
        label = "repeated" if field.is_repeated else "optional" if field.has_presence else "single"
        kind = field.message_type.name if field.message_type else f"type {field.type}"
        yield f"proto {field.full_name} = {field.number}: {label} {kind}"
    for nested in message.nested_types:
        yield from message_facts(nested)


if __name__ == "__main__":
    RECORD.write_text("".join(f"{fact}\n" for fact in sorted(recorded() | current())))
