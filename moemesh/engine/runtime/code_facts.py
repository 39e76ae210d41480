"""What a function's bytecode says: the names that it may read, and the modules that it imports as it runs."""

import dis
import functools
import hashlib
from types import CodeType
from typing import NamedTuple

_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


class Import(NamedTuple):
    module: str  # as it is written, with the dots of a relative one
    names: tuple[str, ...]  # those after `from module import`


class CodeFacts(NamedTuple):
    """Each field covers the functions that are defined inside too."""

    digest: str  # it does not depend on the file's path or on line numbers
    names: frozenset[str]  # of globals and of attributes
    strings: frozenset[str]
    imports: tuple[Import, ...]


@functools.lru_cache(maxsize=8192)
def code_facts(code: CodeType) -> CodeFacts:
    names = set(code.co_names)
    strings: set[str] = set()
    imports = _imports(code)
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = code_facts(constant)
            names |= inner.names
            strings |= inner.strings
            imports += inner.imports
            constants.append(inner.digest)
        elif isinstance(constant, frozenset):  # whose order differs between processes
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
        if isinstance(constant, str):
            strings.add(constant)

    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames)
    body = (code.co_code, code.co_exceptiontable, code.co_names, code.co_freevars, constants)
    digest = hashlib.sha256(repr((code.co_qualname, signature, body)).encode()).hexdigest()
    return CodeFacts(digest, frozenset(names), frozenset(strings), imports)


def _imports(code: CodeType) -> tuple[Import, ...]:
    if _IMPORT_NAME not in code.co_code[::2]:  # `dis` is slow
        return ()
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    imports = []
    for place, instruction in enumerate(instructions):
        if instruction.opcode == _IMPORT_NAME:
            dots, names = instructions[place - 2 : place]  # the two constants that are loaded just before
            imports.append(Import("." * dots.argval + instruction.argval, names.argval or ()))
    return tuple(imports)
