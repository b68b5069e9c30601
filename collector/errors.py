"""Errors that are the user's to fix."""

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """Shown as it is, with no traceback. The message names the cause and the cure."""


class BadValue(UserError, ValueError):
    """Text that does not parse. Whoever knows where it came from adds that to the message."""


@contextlib.contextmanager
def first_error(kind: type[Exception]) -> Iterator[None]:
    """Takes an error of this kind out of the groups that tasks have wrapped it in, unless they hold another kind."""
    try:
        yield
    except BaseExceptionGroup as group:  # Not except*: Debian 12's Python 3.11.2 wraps what that raises in a new group.
        if group.split(kind)[1]:
            raise
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None


def first_user_error() -> contextlib.AbstractContextManager[None]:
    return first_error(UserError)


class Unauthenticated(Exception):
    """The caller did not show who it is: HTTP 401, gRPC UNAUTHENTICATED."""


class Forbidden(Exception):
    """The caller is known and may see nothing: HTTP 403, gRPC PERMISSION_DENIED."""


class AuthUnavailable(Exception):
    """The caller cannot be checked just now and should try again: HTTP 503, gRPC UNAVAILABLE."""
