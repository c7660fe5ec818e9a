"""Takes away a process's access to everything but the runtime, one model and a scratch folder."""

import ctypes
import os
import site
import struct
import sys
import sysconfig
from enum import StrEnum
from functools import cache
from pathlib import Path

from triton_operator.sandbox import seccomp

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(1, 6))
_MAKE_DIR, _MAKE_FILE, _TRUNCATE, _IOCTL_DEVICE = 1 << 7, 1 << 8, 1 << 14, 1 << 15
_READ = _READ_FILE | _READ_DIR
_WRITE = _READ | _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _TRUNCATE
_DEVICE = _READ_FILE | _WRITE_FILE | _TRUNCATE | _IOCTL_DEVICE
# How many kinds of file access each version of Landlock knows. Version 4 adds TCP, and 6 scopes.
_FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15}
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522

_SYSTEM = (
    "/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/dev/urandom",
    "/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu", "/sys/devices/system/node",
)  # fmt: skip
_GPU_SYSTEM = ("/proc/driver/nvidia", "/proc/devices", "/sys/devices", "/sys/module", "/usr/local/nvidia")

_libc = ctypes.CDLL(None, use_errno=True)


class SandboxMode(StrEnum):
    """The values of --sandbox."""

    AUTO = "auto"
    """Confines as far as the kernel can, and warns where it has no Landlock."""
    REQUIRED = "required"
    OFF = "off"


def landlock_available() -> bool:
    return _landlock_version() > 0


def confine(readable: Path, writable: Path, use_landlock: bool) -> None:
    """Restricts this process for good to the Python runtime and these two folders, and to a few system calls.

    Only the calling thread and the threads that it starts are bound, so call this right after a fork.
    """
    if not seccomp.supported():
        return
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _check(_libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))
    gpus = [Path("/dev", name) for name in os.listdir("/dev") if name.startswith("nvidia")]
    if use_landlock:
        rights = {
            **dict.fromkeys((*runtime_paths(), *map(Path, _GPU_SYSTEM if gpus else ()), readable), _READ),
            **dict.fromkeys((Path(os.devnull), *gpus), _DEVICE),
            writable: _WRITE,
        }
        _restrict_paths(rights)
    seccomp.restrict_system_calls(gpu=bool(gpus))


@cache
def runtime_paths() -> list[Path]:
    """Lists the folders of Python and its libraries. The rest of sys.path is left out, as it may hold a checkout."""
    paths = [
        *_SYSTEM,
        f"{sys.base_prefix}/lib",
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")),
        *site.getsitepackages(),
        *(entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))),
    ]
    return [Path(path) for path in dict.fromkeys(paths) if os.path.exists(path)]


def _landlock_version() -> int:
    if not seccomp.supported():
        return 0
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)))


def _restrict_paths(rights: dict[Path, int]) -> None:
    version = _landlock_version()
    handled = (1 << _FILE_RIGHTS.get(version, 16)) - 1
    attributes = struct.pack("QQQ", handled, 0b11 if version >= 4 else 0, 0b11 if version >= 6 else 0)
    ruleset = _check(_libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0))
    for path, allowed in rights.items():
        if os.path.exists(path):
            # The descriptor stays open, because a rule on /proc lasts only while the kernel keeps that inode.
            descriptor = os.open(path, os.O_PATH)
            possible = handled if path.is_dir() else handled & _DEVICE
            rule = struct.pack("=Qi", allowed & possible, descriptor)
            _check(_libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0))
    _check(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _check(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot confine the process: {os.strerror(code)}")
    return result
