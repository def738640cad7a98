"""A model's tokenizer and chat templates, from a folder or the hub."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, CompiledTokenizer, Tokenizer, pre_tokenizers

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerError(Exception):
    """A tokenizer or template cannot be loaded. The text is for an operator: the problem, then the fix."""


class TemplateError(TokenizerError):
    """It is the template that cannot be loaded."""


class ModelFiles:
    """The small files of a model. `source` is a folder, or a hub name with an optional `@revision`."""

    def __init__(self, source: str) -> None:
        self._source = source
        folder = Path(source).expanduser()
        self._folder = folder if folder.is_dir() else None
        if self._folder is None and (source.startswith(("/", ".", "~")) or folder.is_file()):
            raise TokenizerError(f"{source} is not a folder; name the folder that holds tokenizer.json")
        self._tokenizer_path = self._find_tokenizer()
        self._config = self._read_json("tokenizer_config.json")

    def tokenizer(self, as_transformers: bool = True) -> CompiledTokenizer:
        try:
            tokenizer = Tokenizer.from_file(self._tokenizer_path)
            if as_transformers and self._config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast"):
                _drop_digit_splitting(tokenizer)
            compiled = tokenizer.compile()
            # Engines also add the tokens that only the configuration lists.
            listed = {int(id_): token for id_, token in self._config.get("added_tokens_decoder", {}).items()}
            lacking = [listed[id_] for id_ in sorted(listed.keys() - compiled.added_tokens.keys())]
            if not lacking:
                return compiled
            tokenizer.add_tokens([_added_token(token) for token in lacking])
            return tokenizer.compile()
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            problem = f"the tokenizer of {self._source} cannot be loaded ({_first_line(error)})"
            raise TokenizerError(f"{problem}; use the files that the engine uses, or set tokenizer: engine") from error

    def special_tokens(self) -> dict[str, str]:
        """What a template knows as `bos_token`, `eos_token` and so on."""
        older = {} if "added_tokens_decoder" in self._config else self._read_json("special_tokens_map.json")
        extra = self._config.get("extra_special_tokens")
        tokens = {}
        for name, token in {**self._config, **older, **(extra if isinstance(extra, dict) else {})}.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
        return tokens

    def templates(self) -> dict[str, str]:
        """The sources of the model's templates by name, of which `default` and `tool_use` matter."""
        if (default := self._find("chat_template.jinja")) is not None:
            paths = {"default": default, "tool_use": self._find("additional_chat_templates/tool_use.jinja")}
            return {name: read_text(path) for name, path in paths.items() if path is not None}
        found = self._read_json("chat_template.json").get("chat_template") or self._config.get("chat_template") or {}
        match found:
            case str():
                return {"default": found}
            case list() if all(isinstance(entry, dict) for entry in found):
                found = {entry.get("name"): entry.get("template") for entry in found}
        if isinstance(found, dict) and all(isinstance(source, str) for source in found.values()):
            return found
        raise TokenizerError(f"the chat_template of {self._source} is not a template; set the pool's chat_template")

    def _find_tokenizer(self) -> Path:
        try:
            return self._fetch("tokenizer.json")
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            problem = f"cannot get tokenizer.json of {self._source} ({_first_line(error)})"
            fix = "check the name, set HF_TOKEN for a gated model, give a folder that has it, or set tokenizer: engine"
            raise TokenizerError(f"{problem}; {fix}") from error

    def _find(self, name: str) -> Path | None:
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        try:
            return self._fetch(name)
        except Exception as error:
            if isinstance(error, LocalEntryNotFoundError):  # the hub did not answer, or a mirror did in its own way
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if status == 404 or self._is_absent_from_cache(name):
                    return None
            elif isinstance(error, FileNotFoundError | EntryNotFoundError):
                return None
            problem = f"cannot get {name} of {self._source} ({_first_line(error)})"
            raise TokenizerError(f"{problem}; try again, or give a folder with the model's files") from error

    def _is_absent_from_cache(self, name: str) -> bool:
        """Whether the cache knows that the model has no such file. Offline, it stands for the hub, as for an engine."""
        from huggingface_hub import constants, try_to_load_from_cache

        repository, _, revision = self._source.partition("@")
        is_noted = try_to_load_from_cache(repository, name, revision=revision or None) is not None
        return is_noted or (constants.HF_HUB_OFFLINE and name != "tokenizer_config.json")

    def _fetch(self, name: str) -> Path:
        if self._folder is not None:
            return (self._folder / name).resolve(strict=True)
        from huggingface_hub import hf_hub_download  # slow to import

        repository, _, revision = self._source.partition("@")
        return Path(hf_hub_download(repository, name, revision=revision or None))

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self._find(name)
        try:
            document = {} if path is None else json.loads(read_text(path))
        except ValueError:
            document = None
        if not isinstance(document, dict):
            raise TokenizerError(f"{name} of {self._source} is not a JSON object; use the file that the engine uses")
        return document


def read_text(path: Path, failure: type[TokenizerError] = TokenizerError) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise failure(f"cannot read {path} ({_first_line(error)}); name a readable UTF-8 file") from error


def _drop_digit_splitting(tokenizer: Tokenizer) -> None:
    """Transformers 5 builds a GPT-2 tokenizer anew, without the step that SmolLM2's file, for one, puts first."""
    steps = tokenizer.pre_tokenizer
    if isinstance(steps, pre_tokenizers.Sequence) and len(steps) == 2 and isinstance(steps[0], pre_tokenizers.Digits):
        tokenizer.pre_tokenizer = steps[1]


def _added_token(entry: dict[str, Any]) -> AddedToken:
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
