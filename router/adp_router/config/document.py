"""One YAML file: its data with `${NAME}` filled in, and the line of every key."""

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, StreamMark, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from adp_policies.settings import Location

_VARIABLE = re.compile(r"\$(\$?)\{([^}]*)\}")
_QUOTED_NAME = re.compile(r"""\b(alias|handle|tag) ['"].*""")  # an unquoted secret may start with * or !
_NO_BREAK_SPACE = re.compile(r"^[^#\n]*\xa0", re.MULTILINE)
_MAX_VALUES = 1_000_000  # aliases can make a small file stand for a huge tree


Stamps = dict[Path, tuple[int, ...] | None]


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """Changes with the file, also when a symbolic link is turned to another."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size


@dataclass(frozen=True)
class Problem:
    file: str
    line: int | None
    location: Location
    advice: str

    def __str__(self) -> str:
        # With the space after a colon missing, YAML takes the value for a part of the key. It may be a secret.
        parts = (f"[{part}]" if isinstance(part, int) else re.sub(":.+", ":...", f".{part}") for part in self.location)
        key = "".join(parts).lstrip(".")
        where = self.file if self.line is None else f"{self.file}:{self.line}"
        what, _, fix = self.advice.partition("; ")
        return f"{where}: {key + ': ' if key else ''}{what}" + (f"\n  fix: {fix}" if fix else "")


class ConfigError(Exception):
    """The configuration cannot be used. Its text is meant for the operator."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))


class _Constructor(SafeConstructor):
    """Gives a line to the errors of single values, such as 2026-13-45, and keeps the value out of them."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            if not isinstance(node, ScalarNode):
                raise
            raise ConstructorError(problem="a value is not of its type", problem_mark=node.start_mark) from None


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.composer.warn_double_anchors = False  # YAML allows them, and the warning would print their lines
    return yaml


def _hint_about(text: str) -> str:
    """For the end of any advice. Text copied from a web page may have spaces that YAML takes for letters."""
    if (found := _NO_BREAK_SPACE.search(text)) is None:
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f" (line {line} has a no-break space, which may have to be a plain one)"


class Document:
    """Settings and where they came from: a file, or the command line."""

    def __init__(self, name: str, data: Any, folder: Path, root: Node | None = None, hint: str = "") -> None:
        self.name = name
        self.data = data
        self.folder = folder
        self.stamps: Stamps = {}
        """Of the file itself and those that loading it has followed, from just before they were read."""
        self._root = root
        self._hint = hint

    @classmethod
    def read(cls, path: Path) -> "Document":
        def refuse(line: int | None, advice: str) -> ConfigError:
            return ConfigError(Problem(str(path), line, (), advice))

        try:
            stamp = stamp_of(path)
            raw = path.read_bytes()
            text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
            root = _yaml().compose(text) or MappingNode(None, [], StreamMark(str(path), 0, 0, 0))
            document = cls(str(path), _yaml().load(text), path.parent, root, _hint_about(text))
            document.stamps[path] = stamp
            document._fill_variables()
        except OSError as error:
            raise refuse(None, f"cannot be read ({error.strerror}); check the path") from None
        except UnicodeDecodeError as error:
            raise refuse(raw.count(b"\n", 0, error.start) + 1, "this is not UTF-8; save the file as UTF-8") from None
        except DuplicateKeyError as error:
            key = str(error.problem).partition(" with value")[0].removeprefix("found ")  # values may be secrets
            raise refuse(error.problem_mark.line + 1, f"{key}; keep only one") from None
        except MarkedYAMLError as error:
            fix = 'check brackets and indentation (spaces, not tabs), and put values such as "${NAME}" in quotes'
            reason = _QUOTED_NAME.sub(r"\1", str(error.problem))
            raise refuse(
                error.problem_mark.line + 1, f"this is not valid YAML: {reason}; {fix}{_hint_about(text)}"
            ) from None
        except ReaderError as error:
            raise refuse(text.count("\n", 0, error.position) + 1, "there is a control character; remove it") from None
        except RecursionError:
            raise refuse(None, "it nests too deeply, or its aliases expand too far; use fewer aliases") from None
        except (YAMLError, ValueError, TypeError, AssertionError):
            raise refuse(None, "this is not valid YAML; put unusual keys and values in quotes") from None
        return document

    def follow(self, path: Path) -> None:
        self.stamps[path] = stamp_of(path)

    def problem(self, location: Location, advice: str) -> Problem:
        return Problem(self.name, self._line(location), location, advice + self._hint)

    def _line(self, location: Location) -> int | None:
        """The line of the key, or of the nearest key above it that is written out."""
        node = self._root
        if node is None:
            return None
        line: int = node.start_mark.line
        for part in location:
            found = _child(node, part)
            if found is None:
                break
            line, node = found[0].start_mark.line, found[1]
        return line + 1

    def _fill_variables(self) -> None:
        problems: list[Problem] = []
        values_left = _MAX_VALUES

        def variable(match: re.Match[str], location: Location) -> str:
            if match[1]:
                return match[0][1:]
            if not re.fullmatch(r"[\w.-]+", match[2]):  # a default such as ${NAME:-value} may be a secret
                problems.append(self.problem(location, "this is not a plain variable; write it like ${NAME}"))
                return ""
            if match[2] not in os.environ:
                problems.append(self.problem(location, f"the environment has no {match[2]}; set that variable"))
            return os.environ.get(match[2], "")

        def fill(value: Any, location: Location) -> Any:
            nonlocal values_left
            values_left -= 1
            if values_left < 0:
                raise RecursionError
            if isinstance(value, dict):
                return {key: fill(item, (*location, key)) for key, item in value.items()}
            if isinstance(value, list):
                return [fill(item, (*location, at)) for at, item in enumerate(value)]
            return _VARIABLE.sub(lambda match: variable(match, location), value) if isinstance(value, str) else value

        self.data = fill(self.data, ())
        if problems:
            raise ConfigError(*problems)


def _child(node: Node, part: int | str) -> tuple[Node, Node] | None:
    """The key's node and the value's, looking through `<<` merges too."""
    if isinstance(node, SequenceNode) and isinstance(part, int) and part < len(node.value):
        return node.value[part], node.value[part]
    if not isinstance(node, MappingNode):
        return None
    merged: list[Node] = []
    for key, value in node.value:
        if key.value == str(part):
            return key, value
        if key.value == "<<":
            merged += value.value if isinstance(value, SequenceNode) else [value]
    return next(filter(None, (_child(base, part) for base in merged)), None)
