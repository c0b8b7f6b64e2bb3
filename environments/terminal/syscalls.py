"""Reads strace's output. Every string in it is in hex, so no file name can pass for part of a line."""

import re
from collections.abc import Iterator
from typing import NamedTuple

OPENS = {"open", "openat", "openat2", "creat"}
EXECS = {"execve", "execveat"}
LOOKUPS = {
    "stat",
    "lstat",
    "newfstatat",
    "statx",
    "access",
    "faccessat",
    "faccessat2",
    "readlink",
    "readlinkat",
}
RENAMES = {"rename", "renameat", "renameat2"}
LINKS = {"link", "linkat"}
REMOVALS = {"unlink", "unlinkat", "rmdir"}
CREATIONS = {"mkdir", "mkdirat", "mknod", "mknodat", "symlink", "symlinkat"}
EDITS = {"chmod", "fchmod", "fchmodat", "fchmodat2", "truncate"}
MOVES = {"chdir", "fchdir"}
FORKS = {"clone", "clone3", "fork", "vfork"}
SOCKETS = {"bind", "listen", "connect"}
SIGNALS = {"kill", "pidfd_open"}
TRACED = (
    OPENS
    | EXECS
    | LOOKUPS
    | RENAMES
    | LINKS
    | REMOVALS
    | CREATIONS
    | EDITS
    | MOVES
    | FORKS
    | SOCKETS
    | SIGNALS
)
STRACE_OPTIONS = (
    *("-f", "-q", "-y", "-xx", "-s", "0", "--seccomp-bpf", "--decode-pids=pidns", "--signal=SIGKILL"),
    "--verbose=bind,connect,?openat2,?clone3",
    "--trace=" + ",".join(f"?{name}" for name in sorted(TRACED)),
)

EXIT = "exit"
"""The name of the call that stands for a process's end. Its result is 0 for a clean one."""
LINE = re.compile(rb"(\d{1,10}) +(?:(\w+)\(|<\.\.\. (\w+) resumed>|\+\+\+ )(.*)")
UNFINISHED = re.compile(rb" <(?:unfinished|pid changed to (\d{1,10})) \.\.\.>$")
HEX = rb"[\\x0-9a-f]*"
PATH = re.compile(rb"(?:<(%b)>(?:\(deleted\))?, )?\"(%b)\"" % (HEX, HEX))
DESCRIPTOR = re.compile(rb"\d<(%b)>" % HEX)


class Call(NamedTuple):
    """A finished system call. `pid` is strace's number for the process, not the sandbox's."""

    pid: int
    name: str
    arguments: bytes
    result: bytes

    @property
    def succeeded(self) -> bool:
        return self.result[:1].isdigit()

    def paths(self, directory: bytes) -> list[bytes]:
        """Its path arguments, made absolute, for a process that is in `directory`."""
        found = [(unhex(base) or directory, unhex(path)) for base, path in PATH.findall(self.arguments)]
        return [path if path.startswith(b"/") else base.rstrip(b"/") + b"/" + path for base, path in found]


def unhex(text: bytes) -> bytes:
    try:
        return bytes.fromhex(text.replace(b"\\x", b"").decode())
    except ValueError:
        return b""


def descriptor_path(text: bytes) -> bytes:
    """What the first descriptor in arguments or a result stands for: a path, or a name like socket:[7]."""
    match = DESCRIPTOR.search(text)
    return unhex(match[1]) if match else b""


class CallReader:
    """Takes the trace in pieces of any size, and joins the halves of interrupted calls."""

    def __init__(self) -> None:
        self.unreadable = 0
        """How many lines made no sense."""
        self._rest = b""
        self._begun: dict[int, bytes] = {}

    def feed(self, data: bytes) -> Iterator[Call]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if not (match := LINE.match(line)):
                self.unreadable += (
                    b"???" not in line
                )  # strace writes that for a call whose process was killed.
                continue
            pid, begun, resumed, rest = int(match[1]), match[2], match[3], match[4]
            if not (begun or resumed):
                if rest.startswith((b"exited", b"killed")):
                    self._begun.pop(pid, None)
                    yield Call(pid, EXIT, b"", b"0" if rest.startswith(b"exited with 0 ") else b"-1")
            elif rest.endswith(b"...>") and (cut := UNFINISHED.search(rest)):
                self._begun[int(cut[1] or pid)] = rest[: cut.start()]
            else:
                arguments, _, result = (self._begun.pop(pid, b"") + rest).rpartition(b" = ")
                yield Call(pid, (begun or resumed).decode(), arguments, result)
