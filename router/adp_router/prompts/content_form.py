"""Whether a template expects a message's content as a list of parts. Engines guess it from the template's loops."""

from collections.abc import Collection

from jinja2 import nodes


def loops_over_content(tree: nodes.Template) -> bool:
    """vLLM's rule: a loop over a message's content, in place or in a macro, or over a variable named `content`."""
    loops = list(tree.find_all(nodes.For))
    lists = _aliases(tree, "messages")
    messages = {_name(loop.target) for loop in loops if _name(_stripped(loop.iter)) in lists} - {""}
    if _loops_over_content_of(tree, messages):
        return True
    in_macros: set[int] = set()
    for macro in tree.find_all(nodes.Macro):
        parameters = _content_parameters(tree, macro, messages)
        for loop in macro.find_all(nodes.For):
            if _name(loop.iter) in parameters:
                return True
            in_macros.add(id(loop))
    return any(_name(loop.iter) == "content" and id(loop) not in in_macros for loop in loops)


def suggests_parts(source: str, tree: nodes.Template) -> bool:
    """SGLang's rule: a mention of media, or a loop over the content of a variable with a usual name."""
    mentions_media = any(word in source for word in ("image", "audio", "video", "vision"))
    return mentions_media or _loops_over_content_of(tree, ("message", "msg", "m"))


def _loops_over_content_of(tree: nodes.Template, messages: Collection[str]) -> bool:
    return any(_is_content(loop.iter, messages) for loop in tree.find_all(nodes.For))


def _aliases(tree: nodes.Template, name: str) -> set[str]:
    """The variables that are set to `name`, or to a slice or filtered form of it, at any remove."""
    assignments = [(_name(node.target), _name(_stripped(node.node))) for node in tree.find_all(nodes.Assign)]
    names = {name}
    while more := {target for target, source in assignments if target and source in names} - names:
        names |= more
    return names


def _content_parameters(tree: nodes.Template, macro: nodes.Macro, messages: Collection[str]) -> set[str]:
    parameters: set[str] = set()
    for call in tree.find_all(nodes.Call):
        if _name(call.node) == macro.name:
            bound = dict(zip((parameter.name for parameter in macro.args), call.args, strict=False))
            bound.update((keyword.key, keyword.value) for keyword in call.kwargs)
            parameters.update(name for name, value in bound.items() if _is_content(value, messages))
    return parameters


def _is_content(node: nodes.Node, messages: Collection[str]) -> bool:
    match _stripped(node):
        case nodes.Getattr(node=owner, attr="content") | nodes.Getitem(node=owner, arg=nodes.Const(value="content")):
            return _name(owner) in messages
    return False


def _stripped(node: nodes.Node | None) -> nodes.Node | None:
    """What is left of an expression without its filters, tests and slices."""
    match node:
        case nodes.Filter(node=inner) | nodes.Test(node=inner) | nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _stripped(inner)
    return node


def _name(node: nodes.Node | None) -> str:
    return node.name if isinstance(node, nodes.Name) else ""
