"""A body as JSON or as a form, and the model that it names."""

from typing import Any

from adp_router.messages.errors import RefusedError
from adp_router.prompts.apis import Api
from adp_router.request import bodies
from adp_router.request.context import RequestContext
from adp_router.request.forms import Form, form_type, read_form
from adp_router.request.members import join_members

Fields = dict[str, Any]


def fields_of(api: Api | None, body: bytes) -> Fields | None:
    """None unless it is a JSON object. Raises `RefusedError` only where its prompt has to be read."""
    try:
        value = bodies.parse(body)
    except RefusedError:
        if api is not None:
            raise
        return None
    return value if isinstance(value, dict) else None


async def contents_of(context: RequestContext, body: bytes, *, is_needed: bool) -> tuple[Fields | None, Form | None]:
    """A malformed form is left for the engine to judge, unless the router needs it. Raises `RefusedError`."""
    if context.api is not None or (kind := form_type(context.raw_headers, body)) is None:
        return fields_of(context.api, body), None
    try:
        return None, await read_form(kind, body)
    except ValueError as error:
        if is_needed:
            raise RefusedError(400, "invalid_body", f"The request's form cannot be read: {error}.") from None
        return None, None


def model_in(fields: Fields | None, form: Form | None) -> str | None:
    return (bodies.text_of(fields or {}, "model") if form is None else form.model.decode(errors="replace")) or None


def renamed(body: bytes, fields: Fields | None, form: Form | None, model: str) -> bytes:
    """Changes `fields` to match. All other values keep their bytes and their order. Raises `RefusedError`."""
    if form is not None:
        return form.renamed(body, model)
    if fields is None or (members := bodies.raw_fields(body)) is None:
        raise RefusedError(400, "invalid_json", "The request's body has too many fields for its alias to be replaced.")
    fields["model"] = model
    return join_members(members | {"model": model})
