"""Confines the calling process with Landlock, dropped capabilities and a seccomp allow-list. Linux only."""

import ctypes
import errno
import fcntl
import os
import signal
import termios
from collections.abc import Collection, Sequence
from pathlib import Path

import pyseccomp as seccomp
from py_landlock import AccessFs, Landlock

from gridarena.evaluator.devices import list_device_files
from gridarena.evaluator.sandbox.filesystem import subtract_paths

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_NAME = 15
_CAPABILITY_VERSION = 0x20080522
_CLONE_FILES, _CLONE_THREAD, _CLONE_NAMESPACES = 0x400, 0x10000, 0x7E020000
_O_TMPFILE = os.O_TMPFILE & ~os.O_DIRECTORY
_SCRATCH_ACCESS = (
    AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.REFER
    | AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR
)  # fmt: skip

_BASE_SYSCALLS = """
    read readv pread64 write writev lseek close dup dup2 dup3 getdents64 getcwd chdir
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat
    brk mmap munmap mremap mprotect madvise membarrier
    futex set_robust_list set_tid_address rseq sched_yield sched_getaffinity getcpu exit exit_group
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    poll ppoll select pselect6
    pwrite64 ftruncate unlink unlinkat rmdir rename renameat
    getpid gettid getuid geteuid getgid getegid getrandom uname sysinfo
"""
_CUDA_SYSCALLS = """
    ioctl memfd_create eventfd2 pipe2 get_mempolicy sched_get_priority_max sched_get_priority_min
"""


def restrict_files(
    readable: Sequence[Path], *, gpu: bool, writable: Path | None = None, excluded: Collection[Path] = ()
) -> None:
    """Landlock applies to the calling thread and its future children, so no other thread may exist yet.

    The files in `excluded` cannot be read, but their names can be listed: imports list their parent directory.
    """
    if len(list(Path("/proc/self/task").iterdir())) != 1:
        raise RuntimeError("a thread was started before the run was confined")
    rules = Landlock(strict=False)
    for path in filter(Path.is_dir, readable):
        rules.add_path_rule(path, access=AccessFs.READ_DIR)
    for path in subtract_paths(readable, excluded) if excluded else readable:
        rules.add_path_rule(path, access=AccessFs.READ_FILE)
    if writable:
        rules.add_path_rule(writable, access=_SCRATCH_ACCESS)
    read_write = AccessFs.READ_FILE | AccessFs.WRITE_FILE
    rules.add_path_rule(os.devnull, access=read_write)
    if gpu:
        for path in list_device_files():
            rules.add_path_rule(path, access=read_write | AccessFs.IOCTL_DEV)
        # The driver names its threads here, and fails if it cannot.
        rules.add_path_rule("/proc/self/task", access=read_write | AccessFs.TRUNCATE)
    rules.apply()
    if _libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()):
        raise OSError(ctypes.get_errno(), "the capabilities cannot be dropped")


def restrict_syscalls(*, gpu: bool) -> None:
    """Apply the filter to every thread. A system call that is not listed fails with EPERM."""
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    rules.set_attr(seccomp.Attr.CTL_TSYNC, 1)

    def allow(call: str, *conditions: seccomp.Arg) -> None:
        rules.add_rule(seccomp.ALLOW, call, *conditions)

    def match_equal(argument: int, value: int) -> seccomp.Arg:
        return seccomp.Arg(argument, seccomp.EQ, value)

    def match_masked(argument: int, mask: int, value: int) -> seccomp.Arg:
        return seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value)

    for call in _BASE_SYSCALLS.split() + (_CUDA_SYSCALLS.split() if gpu else []):
        allow(call)
    # Before Linux 6.2 Landlock misses a truncating open that asks only to read.
    allow("openat", match_masked(2, os.O_TRUNC | _O_TMPFILE, 0))
    for mode in (os.O_WRONLY, os.O_RDWR):
        allow("openat", match_masked(2, os.O_ACCMODE | _O_TMPFILE, mode))
    # The supervisor must find all that is stored: no file without a name, and no directory that it cannot list.
    allow("mkdir", match_masked(1, 0o700, 0o700))
    allow("mkdirat", match_masked(2, 0o700, 0o700))
    for call in ("fsync", "fdatasync", "msync"):  # Nothing outlives the run, and a flush would delay other processes.
        rules.add_rule(seccomp.ERRNO(0), call)
    # SQLite's locks succeed without effect: a run is one process, and a real lock could block other processes.
    for command in (fcntl.F_SETLK, fcntl.F_SETLKW):
        rules.add_rule(seccomp.ERRNO(0), "fcntl", match_equal(1, command))
    allow("fcntl", match_equal(1, fcntl.F_GETLK))
    # Threads but no processes. The flags of clone3 cannot be filtered, and on ENOSYS libc falls back to clone.
    thread_flags = _CLONE_THREAD | _CLONE_FILES
    allow("clone", match_masked(0, thread_flags | _CLONE_NAMESPACES, thread_flags))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    # Only to itself, and never SIGKILL, which therefore means that something outside ended the run.
    for signal_number in (0, signal.SIGABRT, signal.SIGINT, signal.SIGTERM):
        allow("kill", match_equal(0, os.getpid()), match_equal(1, signal_number))
        allow("tgkill", match_equal(0, os.getpid()), match_equal(2, signal_number))
    # F_SETOWN or FIOSETOWN with O_ASYNC would signal another process without kill.
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC):
        allow("fcntl", match_equal(1, command))
    allow("fcntl", match_equal(1, fcntl.F_SETFL), match_masked(2, os.O_ASYNC, 0))
    if not gpu:
        for request in (termios.FIOCLEX, termios.FIONCLEX, termios.TCGETS):
            allow("ioctl", match_equal(1, request))
    allow("prlimit64", match_equal(0, 0), match_equal(2, 0))
    allow("prctl", match_equal(0, _PR_SET_NAME))
    rules.load()
