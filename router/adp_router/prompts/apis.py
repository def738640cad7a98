"""The APIs whose prompts the router reads."""

import enum


class Api(enum.Enum):
    """An API, by its route."""

    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    EMBEDDINGS = "/v1/embeddings"
