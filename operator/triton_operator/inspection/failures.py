"""How a model's failure is put into words."""

from triton_operator.errors import Reason, StallingError, shortened

SKIP_RUN = "To serve it without running it here, give its tensors in a config and add Run to spec.skipChecks."
_OUT_OF_MEMORY = ("can't allocate memory", "bad_alloc", "Failed to allocate memory", "Cannot allocate memory")


class Rejected(Exception):
    """The model raised an error on these inputs."""


class CannotCheck(StallingError):
    """The operator lacks something to run the model with, which Triton may well have."""


class OverLimit(StallingError):
    """The model needs more time or memory than the sandbox has. That is to be expected only of a large one."""

    def __init__(self, problem: str) -> None:
        super().__init__(Reason.INSPECTION_FAILED, f"{problem} {SKIP_RUN}")
        self.problem = problem


def failed(message: str) -> StallingError:
    return StallingError(Reason.INSPECTION_FAILED, message)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)


def cause(error: BaseException) -> str:
    """One line of an error. TorchScript puts the cause last, below a traceback of its own."""
    if is_out_of_memory(error):
        raise MemoryError from error  # not the model's verdict on its input, so never explained as one
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return shortened(lines[-1] if "TorchScript interpreter" in lines[0] else " ".join(lines), 600).rstrip(".")
