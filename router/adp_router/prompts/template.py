"""A model's chat template, and what engines infer from it before they use it."""

from collections.abc import Mapping

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from adp_router.prompts.bodies import Json, UnreadableError
from adp_router.prompts.content_form import loops_over_content, suggests_parts
from adp_router.prompts.files import TemplateError
from adp_router.prompts.sandbox import Sandbox, join_within
from adp_router.prompts.threads import running

_END_OF_FINAL = "ADP_END_OF_FINAL_MESSAGE"
_PROBE = "ADP_PROBE"
_MAX_RENDERED_CHARS = 2**26
THINKING_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_SANDBOX = Sandbox()


class Template:
    """`variables` are what it always sees: the special tokens, and the pool's `chat_template_kwargs`."""

    def __init__(self, source: str, variables: Json) -> None:
        try:
            tree = _SANDBOX.parse(source)
            self._compiled = _SANDBOX.from_string(source)
            self.loops_over_content = loops_over_content(tree)
            self.takes_parts_in_sglang = suggests_parts(source, tree)
        except TemplateSyntaxError as error:
            raise _invalid(f"is not valid at line {error.lineno} ({error.message})") from error
        except SyntaxError as error:  # Jinja leaves some mistakes for Python's compiler to find
            raise _invalid(f"is not valid ({error.msg})") from error
        except (RecursionError, MemoryError) as error:
            raise _invalid("is nested too deeply") from error
        self.source = source
        self.reads_reasoning = _reads(tree, "reasoning_content")
        self.reads_call_ids = _reads(tree, "tool_call_id")
        self.knows_developer = '"developer"' in source or "'developer'" in source
        unset = {"tools": None, "documents": None, "add_generation_prompt": False}
        self._variables = {**_SANDBOX.globals, **unset, **variables}
        self.refuses_strings = self.loops_over_content and _PROBE not in (self.try_render(["user"], {}, _PROBE) or "")

    def render(self, messages: list[Json], variables: Json) -> str:
        # `new_context` would copy all the variables, and list the globals.
        compiled = self._compiled
        context = Context(_SANDBOX, {**self._variables, **variables, "messages": messages}, None, compiled.blocks)
        parts = compiled.root_render_func(context)
        return "".join(parts) if running.future is None else join_within(parts, _MAX_RENDERED_CHARS)

    def render_open(self, messages: list[Json], variables: Json) -> str:
        """Render up to the end of the last message's text, for the model to go on from there."""
        # The space shows whether the template trims the text.
        ending = _END_OF_FINAL + " "
        content = messages[-1]["content"]
        if isinstance(content, str):
            content += ending
        else:
            at = max(at for at, part in enumerate(content) if "text" in part)
            content = [*content[:at], {**content[at], "text": content[at]["text"] + ending}, *content[at + 1 :]]
        rendered = self.render([*messages[:-1], {**messages[-1], "content": content}], variables)
        text, found, rest = rendered.rpartition(_END_OF_FINAL)
        if not found:
            raise UnreadableError("the template drops the message that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()

    def try_render(self, roles: list[str], variables: Json, content: str | list[Json] | None = None) -> str | None:
        """A made-up chat with these roles, or None if the template refuses it."""
        content = content or ([{"type": "text", "text": _PROBE}] if self.loops_over_content else _PROBE)
        messages = [{"role": role, "content": content} for role in roles]
        try:
            return self.render(messages, {"add_generation_prompt": True, **variables})
        except Exception:  # noqa: BLE001 - a template is a program, and can fail in any way
            return None


class Templates:
    """A model's template, and the one that it may have for requests with tools."""

    def __init__(self, sources: Mapping[str, str], variables: Json) -> None:
        self.default = Template(sources["default"], variables)
        self.for_tools = Template(sources["tool_use"], variables) if "tool_use" in sources else self.default
        # Text that shows which tokens come between turns.
        self.sample = self.default.try_render(["user", "assistant"] * 2 + ["user"], {}) or self.default.source
        inline, inline_with_tools = (_with_inline_system(one.source) for one in (self.default, self.for_tools))
        self.takes_inline_system = inline is not None and inline_with_tools is not None
        self.prints_inline_system = _PROBE in (inline or "")
        self.honours_no_effort = _honours_no_effort(self.default)

    def pick(self, tools: object) -> Template:
        return self.default if tools is None else self.for_tools


def _invalid(problem: str) -> TemplateError:
    return TemplateError(f"the chat template {problem}; set the pool's chat_template to the one that the engine uses")


def _reads(tree: nodes.Template, key: str) -> bool:
    named = (node.attr == key for node in tree.find_all(nodes.Getattr))
    return any(named) or any(node.value == key for node in tree.find_all(nodes.Const))


def _with_inline_system(source: str) -> str | None:
    """Both engines' test. It gives the template no special tokens or helpers, so one that needs them fails it too."""
    bare = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    turns = (("system", "t"), ("user", "t"), ("system", _PROBE), ("user", "t"))
    messages = [{"role": role, "content": text} for role, text in turns]
    try:
        return bare.from_string(source).render(messages=messages, add_generation_prompt=False)
    except Exception:  # noqa: BLE001 - a template is a program, and can fail in any way
        return None


def _honours_no_effort(template: Template) -> bool:
    """Whether the reasoning effort `none` is accepted, and renders unlike every other."""
    none, *others = (
        template.try_render(["user"], {"reasoning_effort": effort, "enable_thinking": effort != "none"})
        for effort in ("none", *THINKING_EFFORTS)
    )
    return none is not None and none not in others
