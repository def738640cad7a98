"""The error with which the router answers a request itself."""


class RefusedError(Exception):
    """The router answers a request itself. `code` is for programs, and the text for people."""

    def __init__(self, status: int, code: str, message: str, retry_after_s: int = 1) -> None:
        super().__init__(status, code, message, retry_after_s)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s
