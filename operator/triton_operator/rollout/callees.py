"""Recognises a failure on Triton that is only the absence of a model which the failing one calls or reads."""

import posixpath
import re

from triton_operator.api.spec import is_model_name
from triton_operator.errors import ModelError, Reason, TransientError, shortened

# As the Python backend and the server word it.
_ABSENT = re.compile(r"Model '([^']+)' is not ready|Request for unknown model: '([^']+)'")
_VERDICTS = (Reason.LOAD_FAILED, Reason.TRIAL_FAILED, Reason.TEST_FAILED)


def absent_callee(error: ModelError, caller: str) -> str | None:
    names = [match[1] or match[2] for match in _ABSENT.finditer(error.message)]
    # The traceback shows where this server has its repository.
    if own := re.search(rf"(/[^\s']*)/{re.escape(caller)}/[0-9]+/[^\s']+\.py", error.message):
        paths = map(posixpath.normpath, re.findall(r"No such file or directory: '([^']+)'", error.message))
        names += [found[1] for path in paths if (found := re.match(rf"{re.escape(own[1])}/([^/]+)/", path))]
    absent = next((name for name in names if name != caller and is_model_name(name)), None)
    return absent if error.reason in _VERDICTS else None


def waiting_for(callee: str, error: ModelError) -> TransientError:
    return TransientError(
        Reason.DEPENDENCY_NOT_READY,
        f"The model needs {callee!r}, and waits for it. Apply a TritonModel for it, or see why it is not Ready. "
        f"{shortened(error.message, 1000)}",
    )
