"""The failure that an operator is told about."""


class StartupError(Exception):
    """The server can't start. The message is one line: the cause, and what to do about it."""


def first_cause(failure: BaseException) -> BaseException:
    """From inside whatever groups nurseries have wrapped it in."""
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    return failure
