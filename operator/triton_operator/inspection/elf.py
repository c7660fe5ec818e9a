"""Checks a custom backend's library without loading it."""

from dataclasses import dataclass
from pathlib import Path

from triton_operator.errors import Reason, StallingError

_PREFIX = "TRITONBACKEND_"
_REQUIRED = "ModelInstanceExecute"
_HOOKS = (
    "Initialize", "Finalize", "GetBackendAttribute", "ModelInitialize", "ModelFinalize",
    "ModelInstanceInitialize", "ModelInstanceFinalize", "ModelInstanceReady", _REQUIRED,
)  # fmt: skip
_MAX_SYMBOLS = 500_000


@dataclass(frozen=True)
class Library:
    architecture: str
    hooks: tuple[str, ...]


def read_library(path: Path, shown: str) -> Library:
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    def invalid(problem: str) -> StallingError:
        return StallingError(
            Reason.INVALID_ARTIFACT,
            f"{shown} {problem}. Upload a Linux library, built with -shared -fPIC, that exports "
            f'{_PREFIX}{_REQUIRED} as extern "C".',
        )

    with path.open("rb") as file:
        try:
            elf = ELFFile(file)
            shared, architecture = elf["e_type"] == "ET_DYN", elf["e_machine"]
            table = next(elf.iter_sections("SHT_DYNSYM"), None)
            exported = set()
            if isinstance(table, SymbolTableSection):
                symbols = map(table.get_symbol, range(min(table.num_symbols(), _MAX_SYMBOLS)))
                exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
        except Exception as error:  # a damaged file fails anywhere in the parser
            raise invalid("is not an ELF file, or is truncated") from error
    if not shared:
        raise invalid("is not a shared object")
    if _PREFIX + _REQUIRED not in exported:
        raise invalid(f"does not export {_PREFIX}{_REQUIRED}")
    hooks = tuple(hook for hook in _HOOKS if _PREFIX + hook in exported)
    return Library(str(architecture).removeprefix("EM_").lower(), hooks)
