"""The exceptions that abort a trace. Users read each message as the end of the sentence "it ..."."""


class UnsupportedError(BaseException):
    """The method does something that a graph cannot reproduce.

    It propagates through user code, so it derives from `BaseException` to bypass `except Exception`.
    """

    submodule_id: int | None = None  # `id` of the innermost submodule that was called on a single tensor


class InputMismatchError(UnsupportedError):
    """The method does not accept the traced input shapes. Other shapes may succeed."""


class AlreadyFusedError(UnsupportedError):
    """The method calls `cin_layer` itself."""
