"""Reads a single-stage Dockerfile into steps to replay without Docker. The rest is refused by name."""

import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from lineal.methods.errors import InputError

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
IGNORED = {"CMD", "EXPOSE", "LABEL", "MAINTAINER", "VOLUME", "STOPSIGNAL", "HEALTHCHECK"}
HEREDOC = re.compile(r"""(?<![<\w])<<(-?)(["']?)([A-Za-z_]\w*)\2""")
VARIABLE = re.compile(r"\\(\$)|'[^']*'|\$(\w+)|\$\{(\w+)(?::?([-+])([^}]*))?\}")
LONGEST_VALUE = 100_000


@dataclass(frozen=True, slots=True)
class Run:
    line: int
    argv: tuple[str, ...]
    directory: str
    environment: tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Copy:
    """Without `sources` it writes `text` to `target`, or, with no text either, makes that directory."""

    line: int
    sources: tuple[str, ...]
    target: str
    mode: int | None = None
    text: str | None = None
    unpack: bool = False


@dataclass(slots=True)
class Dockerfile:
    """`directory` and `environment` are those in force at its end."""

    base: str = ""
    steps: list[Run | Copy] = field(default_factory=list)
    directory: str = "/"
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": PATH})


def parse_dockerfile(text: str, name: str = "Dockerfile") -> Dockerfile:
    """`name` is how errors refer to the file."""
    reader = _Reader()
    try:
        for reader.line, keyword, rest, bodies in _instructions(text):
            reader.read(keyword, rest, bodies)
    except ValueError as error:
        raise InputError(f"{name}, line {reader.line}: {error}.") from None
    if not reader.result.base:
        raise InputError(f"{name} has no FROM line.")
    return reader.result


def _instructions(text: str) -> Iterator[tuple[int, str, str, list[str] | None]]:
    """Each instruction with its heredocs, which are None where one never ends."""
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        parts = [line.rstrip()]
        while parts[-1].endswith("\\"):
            parts[-1] = parts[-1][:-1]
            parts.append(next((more.rstrip() for _, more in lines if more.strip()[:1] not in ("", "#")), ""))
        keyword, rest, *_ = [*"".join(parts).split(None, 1), "", ""]
        bodies: list[str] | None = []
        for dash, _, end in HEREDOC.findall(rest) if keyword.upper() in ("RUN", "COPY", "ADD") else ():
            body = _heredoc(lines, end, bool(dash))
            bodies = None if body is None or bodies is None else [*bodies, body]
        yield number, keyword.upper(), rest, bodies


def _heredoc(lines: Iterator[tuple[int, str]], end: str, strip_tabs: bool) -> str | None:
    body: list[str] = []
    for _, raw in lines:
        line = raw.lstrip("\t") if strip_tabs else raw
        if line == end:
            return "".join(body)
        body.append(line + "\n")
    return None


def _json_words(text: str) -> list[str] | None:
    try:
        words = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else None


def _options(text: str) -> tuple[dict[str, str], str]:
    options = {}
    while match := re.match(r"--([\w-]+)(?:=(\S*))?\s+", text):
        options[match[1]] = match[2] or ""
        text = text[match.end() :]
    return options, text


class _Reader:
    def __init__(self) -> None:
        self.result = Dockerfile()
        self.line = 0
        self.arguments: dict[str, str] = {}
        self.shell = ["/bin/sh", "-c"]

    def read(self, keyword: str, rest: str, bodies: list[str] | None) -> None:
        if bodies is None:
            raise ValueError("a heredoc never ends")
        if not rest:
            raise ValueError(f"{keyword[:40]!r} needs an argument")
        if not self.result.base and keyword not in ("FROM", "ARG"):
            raise ValueError(f"{keyword[:40]!r} comes before FROM")
        match keyword:
            case "FROM":
                self._start(rest)
            case "RUN":
                self._run(rest, bodies)
            case "COPY" | "ADD":
                self._copy(keyword, rest, bodies)
            case "WORKDIR":
                self._enter(" ".join(self._words(rest)))
            case "ENV":
                self.result.environment.update(self._pairs(rest))
            case "ARG":
                parts = (word.partition("=") for word in self._words(rest))
                self.arguments.update({name: value for name, equals, value in parts if equals})
            case "SHELL" if shell := _json_words(rest):
                self.shell = shell
            case "USER" if rest.split(":")[0] in ("root", "0"):
                pass
            case "USER":
                raise ValueError("USER is not supported, since the sandbox has one user, root")
            case "ENTRYPOINT":
                raise ValueError("ENTRYPOINT is not supported, since nothing runs before the first step")
            case _ if keyword not in IGNORED:
                raise ValueError(f"{keyword[:40]!r} is not a supported instruction in this form")

    def _start(self, rest: str) -> None:
        if self.result.base:
            raise ValueError("multi-stage builds are not supported")
        self.result.base = next(iter(self._words(_options(rest)[1])), "")
        if "python" in self.result.base:  # As those images do.
            self.result.environment["LANG"] = "C.UTF-8"
        if "/t-bench/" in self.result.base:  # These images set their own WORKDIR.
            self._enter("/app")

    def _enter(self, directory: str) -> None:
        self.result.directory = self._absolute(directory)
        self.result.steps.append(Copy(self.line, (), self.result.directory))

    def _run(self, rest: str, bodies: list[str]) -> None:
        options, script = _options(rest)
        if "mount" in options and "type=cache" not in options["mount"]:
            raise ValueError("RUN --mount is supported for type=cache alone")
        if HEREDOC.fullmatch(script):
            script = bodies[0]
        elif bodies:
            ends = [end for _, _, end in HEREDOC.findall(rest)]
            script += "\n" + "".join(f"{body}{end}\n" for body, end in zip(bodies, ends, strict=True))
        shell = [*script.split("\n")[0][2:].split(), "-c"] if script.startswith("#!") else self.shell
        environment = tuple({**self.arguments, **self.result.environment}.items())
        argv = _json_words(script) or [*shell, script]
        self.result.steps.append(Run(self.line, tuple(argv), self.result.directory, environment))

    def _copy(self, keyword: str, rest: str, bodies: list[str]) -> None:
        options, text = _options(rest)
        if unknown := sorted(options.keys() - {"chown", "chmod", "link"}):
            raise ValueError(f"{keyword} --{unknown[0]} is not supported")
        if not re.fullmatch("[0-7]{3,4}", options.get("chmod", "644")):
            raise ValueError("--chmod needs an octal mode, such as 755")
        mode = int(options["chmod"], 8) if "chmod" in options else None
        *sources, last = _json_words(text) or self._words(text) or [""]
        if not sources:
            raise ValueError(f"{keyword} needs a source and a target")
        if any("://" in source or source.startswith("git@") for source in sources):
            raise ValueError(f"{keyword} from a URL is not supported: fetch it with RUN")
        into = last.endswith("/") or posixpath.basename(last) in (".", "..") or len(sources) > 1
        target = self._absolute(last) + "/" * into
        if not bodies:
            self.result.steps.append(Copy(self.line, tuple(sources), target, mode, unpack=keyword == "ADD"))
        elif into:
            raise ValueError(f"{keyword} of a heredoc needs one source, and a file's name as its target")
        else:
            literal = HEREDOC.findall(rest)[0][1]
            body = bodies[0] if literal else self._expand(bodies[0])
            self.result.steps.append(Copy(self.line, (), target, mode, body))

    def _pairs(self, text: str) -> list[tuple[str, str]]:
        name, *value = text.split(None, 1)
        if "=" not in name and value:
            return [(name, " ".join(self._words(value[0])))]
        words = self._words(text)
        if not all("=" in word[1:] and word[0] != "=" for word in words):
            raise ValueError("ENV needs NAME=VALUE")
        return [(word.partition("=")[0], word.partition("=")[2]) for word in words]

    def _absolute(self, path: str) -> str:
        return "/" + posixpath.normpath(posixpath.join(self.result.directory, path)).lstrip("/")

    def _words(self, text: str) -> list[str]:
        # A value's own spaces must not split it, so they hide as a private character meanwhile.
        return [word.replace("\ue000", " ") for word in shlex.split(self._expand(text, space="\ue000"))]

    def _expand(self, text: str, space: str = " ") -> str:
        def value(match: re.Match[str]) -> str:
            if not (name := match[2] or match[3]):
                return match[1] or match[0]
            found = self.result.environment.get(name, self.arguments.get(name, ""))
            chosen = {"-": found or match[5], "+": found and match[5]}.get(match[4], found)
            return str(chosen).replace(" ", space)

        if len(expanded := VARIABLE.sub(value, text)) > LONGEST_VALUE:
            raise ValueError(f"the line is longer than {LONGEST_VALUE} characters")
        return expanded
