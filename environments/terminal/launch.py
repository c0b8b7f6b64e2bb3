"""The command lines that build a sandbox. From the outside in:

1. `unshare` makes user, mount and pid namespaces. Their first process mounts the overlay and waits on a
   pipe from Lineal. When that pipe closes, for whatever reason, the kernel ends everything inside.
2. `strace`, which nothing further in can see.
3. A bubblewrap with its own pids and network. Its first process, the supervisor, starts programs when asked.
4. For each such program (the policy's shell, the verifier, a RUN line), a bubblewrap in a user namespace of
   its own. They share files, ports and pids, but cannot reach into each other or the supervisor via /proc.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lineal.environments.terminal.syscalls import STRACE_OPTIONS
from lineal.methods.depgpo.settings import SandboxSettings

HOST_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
UNPRIVILEGED = 65533
"""Root runs the sandbox as this unallocated user: parts of /proc obey the real root in any namespace."""
ROOT = "/sandbox"
"""Where the supervisor sees the sandbox's files."""
VERIFIER = "/verifier"
"""Where it keeps the verifier's private `tests` and `logs`."""
TOP_LINKS = ("bin", "sbin", "lib", "lib32", "lib64")
UNSHARE = (
    "unshare",
    "--user",
    "--map-root-user",
    "--mount",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
)
UNSAFE = re.compile(rb"[^ -&(-\[\]-~]")


@dataclass(frozen=True, slots=True)
class Image:
    """A root filesystem: `layers`, topmost first, are folders of `store`. `borrowed` paths are the host's."""

    store: Path
    layers: tuple[str, ...]
    borrowed: tuple[str, ...] = ()


def sandbox_user() -> int:
    return os.geteuid() or UNPRIVILEGED


def quote(*words: str) -> str:
    """Words for bash, in printable ASCII on one line."""
    escaped = (UNSAFE.sub(lambda match: b"\\x%02x" % match[0][0], shell_bytes(word)) for word in words)
    return " ".join(f"$'{word.decode()}'" for word in escaped)


def shell_bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def closing(descriptors: Iterable[int]) -> str:
    return " ".join(f"{number}>&-" for number in descriptors)


def launcher(
    image: Image, settings: SandboxSettings, control: int, trace: int | None, build: str | None, network: bool
) -> list[str]:
    """Run in the image's store: relative paths need no right to the folders above, and hold no spaces.

    Changes go to memory, or for a `build` to that folder of the store.
    """
    changes = (
        f"upperdir={build}/upper,workdir={build}/work,volatile" if build else "upperdir=/tmp/u,workdir=/tmp/w"
    )
    tracer = ["strace", *STRACE_OPTIONS, "-o", f"/proc/self/fd/{trace}"] if trace else []
    room = f"size={settings.disk_mb}m,nr_inodes={1024 + settings.disk_mb * 256}"
    script = f"""
        set -e; umask 022
        mount -nct tmpfs -o {room} lineal /tmp
        mkdir /tmp/u /tmp/w /tmp/root
        mount -nct overlay -o userxattr,lowerdir={":".join(image.layers)},{changes} lineal /tmp/root
        cd /
        {quote(*tracer, *_supervisor(image, settings, network))} <&{control} >&{control} &
        exec {control}>&-
        read -r"""
    return [*UNSHARE, "bash", "--norc", "-c", script]


def _supervisor(image: Image, settings: SandboxSettings, network: bool) -> list[str]:
    argv = ["bwrap", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox", "--as-pid-1"]
    argv += ["--unshare-cgroup-try", "--new-session", "--ro-bind", "/usr", "/usr", "--dir", "/tmp"]
    for path in (f"/{name}" for name in TOP_LINKS):
        argv += (
            ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
        )
    argv += [
        "--bind",
        "/tmp/root",
        ROOT,
        "--proc",
        f"{ROOT}/proc",
        "--bind",
        "/tmp/root/logs",
        f"{ROOT}/logs",
    ]
    argv += ["--proc", "/proc", "--dev", f"{ROOT}/dev", "--symlink", f"{ROOT}/dev", "/dev"]
    # Mount points cannot be renamed or removed, so the policy cannot put its own in the verifier's way.
    for path in (f"{ROOT}/dev/shm", f"{ROOT}/tests", f"{ROOT}/logs/verifier"):
        argv += ["--size", str(min(settings.disk_mb, 64) << 20), "--tmpfs", path]
    argv += ["--remount-ro", f"{ROOT}/dev", "--remount-ro", f"{ROOT}/tests"]
    argv += [
        "--size",
        str(1 << 30),
        "--tmpfs",
        VERIFIER,
        "--dir",
        f"{VERIFIER}/tests",
        "--dir",
        f"{VERIFIER}/logs",
    ]
    for path in (*image.borrowed, *(("/etc/resolv.conf", "/etc/hosts") if network else ())):
        argv += ["--ro-bind-try", path, ROOT + path]
    return [*argv, *(() if network else ("--unshare-net",)), "bash", "--norc", "-s"]


def confined(argv: Sequence[str], environment: Mapping[str, str], mounts: Sequence[str] = ()) -> str:
    """The supervisor's line that runs a program inside. It reads the system-call filter from descriptor 9."""
    line = ["bwrap", "--unshare-user", "--uid", "0", "--gid", "0", "--disable-userns", "--new-session"]
    # These two let root pass file modes, as in Docker. They hold only for the sandbox's own files.
    line += ["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE", "--cap-add", "CAP_FOWNER"]
    line += ["--seccomp", "9", "--dev-bind", ROOT, "/", *mounts, "--chdir", "/", "--clearenv"]
    for name, value in environment.items():
        line += ["--setenv", name, value]
    return quote(*line, "--", *argv)


def limits(settings: SandboxSettings) -> str:
    """A bash command. A process cannot raise these again."""
    return f"ulimit -c 0 -u {settings.processes} -d {settings.memory_mb << 10} -f {settings.disk_mb << 10}"
