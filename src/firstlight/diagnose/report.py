"""What a fatal error leaves behind: its kind and fix from the catalogue, and a full report in a file."""

import os
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from firstlight.config.catalogue import KNOWN, secrets_among
from firstlight.config.declare import flag
from firstlight.config.text_files import user_path
from firstlight.exceptions import FirstlightError, OptionError, ResourceError
from firstlight.log import logger, printable, quote
from firstlight.redaction import HIDDEN, redact
from firstlight.startup import Startup

TERMINATION_LOG = Path("/dev/termination-log")  # Kubernetes shows it in the pod's status
_TERMINATION_BYTES = 4096  # it keeps only the last so many


def diagnosed(error: FirstlightError, output: str = "", *, kind_id: str | None = None) -> FirstlightError:
    """Gives the error the kind and the fix that the catalogue has for this output, if it has any."""
    from firstlight.diagnose.catalogue import kinds
    from firstlight.diagnose.explain import explain_text

    kind = kinds().get(kind_id or explain_text(output).kind)
    if kind is not None and kind.own_fix:
        error.kind, error.hint = kind.id, kind.own_fix
    return error


def as_fatal(error: Exception) -> FirstlightError:
    if isinstance(error, FirstlightError):
        return error
    details = "".join(traceback.format_exception(error))
    fatal = FirstlightError(
        f"firstlight failed with an unexpected {type(error).__name__}",
        note=str(error).strip().partition("\n")[0][:300],
        hint="attach the full report to an issue",
    )
    fatal.details = details
    return diagnosed(fatal, details)


class Report:
    """Gathers what is known of a run, in case it fails."""

    def __init__(self) -> None:
        self.options: Mapping[str, Any] = {}  # as given, by name
        self.startup: Startup | None = None
        self.path: Path | None = None

    def aim_at(self, name: str | None) -> None:
        """Refuses a file that cannot be written now, rather than lose the report later."""
        if not name:
            return
        path = user_path(name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
                self.path = path
        except OSError as error:
            raise ResourceError(
                f"cannot write the report file {quote(name)}: {error.strerror}",
                hint="pass `--report-file` a file in a folder that you can write in",
                kind="cache-not-writable",
            ) from None

    def redact(self, text: str) -> str:
        return "\n".join(map(printable, redact(text, secrets_among(self.options)).splitlines()))

    def save(self, error: FirstlightError, *, anywhere: bool = False) -> Path | None:
        """Writes the file that was asked for. With `anywhere`, also the termination log, or else a default file."""
        if not (anywhere or self.path):
            return None
        text, paths = self._text(error), [self.path] if self.path else []
        if anywhere and TERMINATION_LOG.exists():
            with suppress(OSError):
                TERMINATION_LOG.write_bytes(text.encode()[:_TERMINATION_BYTES].decode(errors="ignore").encode())
        if anywhere and not isinstance(error, OptionError):  # whose three lines say all
            state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
            paths.append(Path(state, "firstlight", "last-failure.txt"))
        for path in paths:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
            except OSError as problem:
                if path == self.path:
                    logger.warning("cannot write the report file %s: %s", path, problem.strerror)
            else:
                return path
        return None

    def _text(self, error: FirstlightError) -> str:
        from firstlight.diagnose.machine import environment_report

        shown = {name: HIDDEN if name in KNOWN and KNOWN[name].secret else quote(v) for name, v in self.options.items()}
        run = [f"failed at {datetime.now(UTC).isoformat(timespec='seconds')}"]
        if self.startup is not None:
            run += [f"phase: {self.startup.phase}", f"before it: {self.startup.describe_times() or 'nothing'}"]
        sections = {
            "Run": "\n".join(run),
            "Options": "\n".join(f"{flag(name)} {value}" for name, value in shown.items()),
            "Details": error.details.strip(),
            "Environment": environment_report(programs=False),
        }
        body = "".join(f"\n## {title}\n{text}\n" for title, text in sections.items() if text)
        return self.redact(f"firstlight: {describe_exit(error)}\nerror: {error}\n{body}") + "\n"


def describe_exit(error: FirstlightError) -> str:
    """`explain` knows our failures by these words."""
    return f"stopping with status {error.exit_status}" + (f" ({error.kind})" if error.kind else "")
