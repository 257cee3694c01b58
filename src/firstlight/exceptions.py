"""Errors that a user can act on. Each says what is wrong, the evidence, and the fix."""

_LONGEST_LINE = 1500


def _one_line(text: str) -> str:
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in _shortened(text))
    return _shortened(text)


def _shortened(text: str) -> str:
    kept = _LONGEST_LINE // 2 - 3
    return text if len(text) <= _LONGEST_LINE else f"{text[:kept]} ... {text[-kept:]}"


class FirstlightError(Exception):
    """`kind` is the failure's id in docs/troubleshooting.md, where it has one."""

    exit_status = 1
    details = ""  # tracebacks and the like, for the report file
    _quotes_input = False  # from files or arguments. Each part then stays one printable line, whatever those hold

    def __init__(
        self, message: str, *, note: str | None = None, hint: str | None = None, kind: str | None = None
    ) -> None:
        if self._quotes_input:
            message, note, hint = _one_line(message), note and _one_line(note), hint and _one_line(hint)
        super().__init__(message)
        self.message = message
        self.note = note
        self.hint = hint
        self.kind = kind

    def __str__(self) -> str:
        labelled = (("", self.message), ("note: ", self.note), ("hint: ", self.hint))
        return "\n".join(label + text for label, text in labelled if text)


class OptionError(FirstlightError, ValueError):
    """An option of `firstlight serve` or `LLM` cannot be honoured."""

    exit_status = 2
    _quotes_input = True

    def __init__(
        self, message: str, *, note: str | None = None, hint: str | None = None, kind: str | None = "bad-argument"
    ) -> None:
        super().__init__(message, note=note, hint=hint, kind=kind)


class ModelError(FirstlightError):
    """The model is missing, damaged or not supported."""

    exit_status = 3
    _quotes_input = True


class ResourceError(FirstlightError, ValueError):
    """The machine cannot give what is needed: memory, disk space, a folder to write in, or the port."""

    exit_status = 4


class ValidationError(FirstlightError, ValueError):
    """A request is refused before it is queued. `param` names the field at fault."""

    def __init__(
        self, message: str, *, param: str | None = None, note: str | None = None, hint: str | None = None
    ) -> None:
        super().__init__(message, note=note, hint=hint)
        self.param = param


class EngineError(FirstlightError, RuntimeError):
    """The engine could not start, or could not finish a request that it had accepted."""

    exit_status = 6


class InstallationError(EngineError):
    """What is installed does not work here: torch cannot be imported, or the kernels asked for fail."""

    exit_status = 5


VLLMValidationError = ValidationError
