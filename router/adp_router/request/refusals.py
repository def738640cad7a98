"""The errors that both the proxy and the endpoint picker give, as they read a request or wait for its reply."""

from adp_router.messages.errors import RefusedError


def invalid_head() -> RefusedError:
    return RefusedError(400, "invalid_request", "The request is not valid HTTP, or has too large a head.")


def unknown_encoding() -> RefusedError:
    return RefusedError(415, "invalid_request", "Send the body plain, or encoded as gzip or deflate.")


def invalid_body() -> RefusedError:
    return RefusedError(400, "invalid_body", "The request's body is not framed or encoded as it says.")


def too_large(max_bytes: int) -> RefusedError:
    return RefusedError(413, "request_too_large", f"The request's body is longer than the limit of {max_bytes} bytes.")


def stalled_body() -> RefusedError:
    return RefusedError(408, "request_timeout", "The request's body stopped coming.")


def late_engine() -> RefusedError:
    return RefusedError(504, "upstream_timeout", "The engine did not answer in time.")


def shutting_down() -> RefusedError:
    return RefusedError(503, "shutting_down", "The router is stopping. Try again.")


def internal_error() -> RefusedError:
    return RefusedError(500, "internal_error", "The router failed. Its log says how.")
