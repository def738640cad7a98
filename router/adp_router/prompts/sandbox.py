"""Jinja as the engines set it up for chat templates."""

import json
from collections.abc import Iterable
from datetime import datetime
from itertools import islice
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from adp_router.prompts.bodies import UnreadableError
from adp_router.prompts.threads import stop_if_abandoned

_MAX_INDENTED_CHARS = 2**22  # indenting multiplies a value's size by its depth
_STEP_PARTS = 64
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_FACTS = {"first": "index0 == 0", "index": "index0 + 1"} | {
    name: name for name in ("index0", "last", "length", "revindex", "revindex0")
}


class _Generator(CodeGenerator):
    """Writes `message.role`, `message['role']` and `loop.first` as plain lookups: they are most of a render's calls."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:  # noqa: N802 - Jinja's name
        self.write("(")
        if isinstance(node.node, nodes.Name):
            name = frame.symbols.ref(node.node.name)
            if node.node.name == "loop" and node.attr in _LOOP_FACTS:
                self.write(f"{name}.{_LOOP_FACTS[node.attr]} if type({name}) is LoopContext else ")
            elif node.attr not in _DICT_ATTRIBUTES:
                self._try_key(name, node.attr)
        super().visit_Getattr(node, frame)
        self.write(")")

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:  # noqa: N802
        self.write("(")
        if isinstance(node.node, nodes.Name) and isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
            self._try_key(frame.symbols.ref(node.node.name), node.arg.value)
        super().visit_Getitem(node, frame)
        self.write(")")

    def _try_key(self, name: str, key: str) -> None:
        """The sandbox's own lookup follows, for all other cases."""
        self.write(f"{name}[{key!r}] if type({name}) is dict and {key!r} in {name} else ")


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Generator

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answers `call.function.name` as the sandbox would, without its checks."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def join_within(parts: Iterable[str], max_chars: int) -> str:
    """Gives up once the text is longer than `max_chars`, or nobody waits for it."""
    steps, rest = [], iter(parts)
    while step := list(islice(rest, _STEP_PARTS)):
        stop_if_abandoned()
        max_chars -= sum(map(len, step))
        if max_chars < 0:
            raise UnreadableError("the template makes too long a text")
        steps.append("".join(step))
    return "".join(steps)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - the base class declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return encoder.encode(value) if indent is None else join_within(encoder.iterencode(value), _MAX_INDENTED_CHARS)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
