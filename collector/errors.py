"""Errors that are the user's to fix."""

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """Shown as it is, with no traceback. The message names the cause and the cure."""


class BadValue(UserError, ValueError):
    """Text that does not parse. Whoever knows where it came from adds that to the message."""


@contextlib.contextmanager
def first_user_error() -> Iterator[None]:
    """Takes a UserError out of the groups that tasks have wrapped it in."""
    try:
        yield
    except* UserError as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


class Unauthenticated(Exception):
    """The caller did not show who it is: HTTP 401, gRPC UNAUTHENTICATED."""


class Forbidden(Exception):
    """The caller is known and may see nothing: HTTP 403, gRPC PERMISSION_DENIED."""


class AuthUnavailable(Exception):
    """The caller cannot be checked just now and should try again: HTTP 503, gRPC UNAVAILABLE."""
