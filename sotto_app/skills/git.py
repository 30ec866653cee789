"""Reading skills from a git repository, and writing a patch for one.

A fetch goes into a new bare repository, with no configuration and no checkout. So no hook, filter
or submodule runs.
"""

import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import urlsplit

from sotto_app.skills.bundle import LINK_MESSAGE, Bundle, SourceFile, read_listed_files
from sotto_app.skills.skill import MAX_PATH_BYTES, Limits, format_size

POLL_SECONDS = 0.05

_SCP_STYLE = re.compile(r"(?P<user>\w[\w.-]*)@(?P<host>\w[\w.-]*):(?!//)[^\s-]\S*")
_DEFAULT_PORTS = {"https": 443, "ssh": 22, "file": 0}
_PASSED_VARIABLES = ("PATH", "GIT_SSL_CAINFO")
_FAULTS = {"120000": LINK_MESSAGE, "160000": "Submodules are not fetched."}


class GitError(Exception):
    """A repository could not be read. The message says why, and holds no secret."""


@dataclass(frozen=True, slots=True)
class Location:
    scheme: str
    host: str
    port: int


@dataclass(frozen=True, slots=True)
class Remote:
    url: str
    ref: str
    folder: str
    address: str  # The IP address that its host was checked at, so that git connects to no other.
    known_hosts: Path
    token: str = field(default="", repr=False)  # For ssh, a private key.


@dataclass(frozen=True, slots=True)
class Snapshot:
    commit: str
    bundle: Bundle  # Its paths start at the repository's root.
    skill_files: dict[str, bytes]  # Each skill's SKILL.md as it was committed, by name.


def parse_url(url: str) -> Location:
    """Raise ValueError with a message that does not quote the URL, since it may hold a secret."""
    if url.isprintable() and (short := _SCP_STYLE.fullmatch(url)):
        return Location("ssh", short["host"], 22)
    wrong = "Enter a URL such as https://host/team/skills.git or git@host:team/skills.git."
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
    except (ValueError, KeyError):
        raise ValueError(wrong) from None
    if parts.password or parts.query or (parts.username and parts.scheme != "ssh"):
        raise ValueError("Keep credentials out of the URL. Enter them as the token.")
    host = r"(\w[\w.-]*@)?(\w[\w.-]*|\[[\da-fA-F:]+\])(:\d+)?"
    if parts.scheme == "file":
        host = ""
    if not url.isprintable() or not re.match(f"{parts.scheme}://{host}/", url, re.ASCII):
        raise ValueError(wrong)
    return Location(parts.scheme, parts.hostname or "", port)


def fetch_skills(
    remote: Remote, limits: Limits, seconds: float, on_wait: Callable[[], None]
) -> Snapshot:
    """Read the skills at a branch or tag, or raise GitError. `on_wait` may raise to stop it."""
    with tempfile.TemporaryDirectory(prefix="sotto-git-") as folder:
        git = _Git(Path(folder))
        git.run("init", "--bare", "--template=", "--quiet")
        git.fetch(remote, limits.total_bytes, time.monotonic() + seconds, on_wait)
        commit = git.run("rev-parse", "--verify", "FETCH_HEAD^{commit}").decode().strip()
        listing = git.list_tree(commit, remote.folder, limits)
        with git.start("cat-file", "--batch", stdin=subprocess.PIPE) as reader:
            files = {each.path: each for each in _describe_files(listing, reader, on_wait)}
            name = PurePosixPath(remote.url).name.removesuffix(".git")
            bundle = read_listed_files(files.values(), limits, name)
            if not any(path.lower().endswith("skill.md") for path in files):
                bundle = replace(bundle, problems=[])
            written = {n: files[path].read() for n, path in bundle.paths.items() if path in files}
    return Snapshot(commit, bundle, written)


def make_patch(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> bytes:
    """Return what `git apply` needs to turn one set of files into another. Both are by path."""
    with tempfile.TemporaryDirectory(prefix="sotto-git-") as folder:
        git, trees = _Git(Path(folder)), []
        git.run("init", "--bare", "--template=", "--quiet")
        changed = [path for path in {*before, *after} if before.get(path) != after.get(path)]
        for files in (before, after):
            git.run("read-tree", "--empty")
            for path in files.keys() & changed:
                blob = git.run("hash-object", "-w", "--stdin", data=files[path]).decode().strip()
                git.run("update-index", "--add", "--cacheinfo", "100644", blob, path)
            trees.append(git.run("write-tree").decode().strip())
        return git.run("diff", "--binary", *trees)


class _Git:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._environment = {n: os.environ[n] for n in _PASSED_VARIABLES if n in os.environ} | {
            "HOME": str(folder),
            "GIT_DIR": str(folder / "repository"),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_LITERAL_PATHSPECS": "1",
        }

    def start(self, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
        given: dict[str, Any] = {"env": self._environment, "cwd": self._folder}
        given |= {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        given |= {"stderr": subprocess.DEVNULL, "start_new_session": True}
        try:
            return subprocess.Popen(["git", *arguments], **given | options)
        except FileNotFoundError:
            raise GitError("There is no program 'git'. Install it where Sotto runs.") from None

    def run(self, *arguments: str, data: bytes = b"") -> bytes:
        with self.start(*arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate(data)
        if process.returncode:
            raise GitError(_describe_failure(errors, ""))
        return output

    def fetch(
        self, remote: Remote, max_bytes: int, deadline: float, on_wait: Callable[[], None]
    ) -> None:
        options = ["--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--no-auto-gc"]
        environment = self._environment | self._configure(remote)
        with (self._folder / "errors").open("w+b") as errors:
            command = ["fetch", *options, "--", remote.url, remote.ref or "HEAD"]
            with self.start(*command, env=environment, stdout=errors, stderr=errors) as process:
                try:
                    self._watch(process, max_bytes, deadline, on_wait)
                finally:
                    if process.poll() is None:
                        os.killpg(process.pid, signal.SIGKILL)
            if process.returncode:
                errors.seek(0)
                raise GitError(_describe_failure(errors.read(10_000), remote.token))

    def _watch(
        self,
        process: "subprocess.Popen[bytes]",
        max_bytes: int,
        deadline: float,
        on_wait: Callable[[], None],
    ) -> None:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
            on_wait()
            size = 0
            with suppress(FileNotFoundError):  # git has just renamed a file.
                size = sum(
                    path.stat().st_size for path in self._folder.rglob("*") if path.is_file()
                )
            if size > max_bytes:
                limit = f"{format_size(max_bytes)} (SOTTO_MAX_IMPORT_BYTES)"
                raise GitError(f"The repository's latest commit is over the limit of {limit}.")
            if time.monotonic() > deadline:
                raise GitError("The repository took too long to answer.")

    def _configure(self, remote: Remote) -> dict[str, str]:
        """Return variables for the fetch. Unlike arguments, other users cannot read them."""
        location = parse_url(remote.url)
        variables = {"GIT_ALLOW_PROTOCOL": location.scheme}
        settings = {"fetch.unpackLimit": "1", "http.followRedirects": "false"}
        if location.scheme == "ssh":
            variables["GIT_SSH_COMMAND"] = self._build_ssh_command(remote, location)
        elif location.scheme == "https":
            if location.host != remote.address:
                address = f"[{remote.address}]" if ":" in remote.address else remote.address
                settings["http.curloptResolve"] = f"{location.host}:{location.port}:{address}"
            if remote.token:
                pair = remote.token if ":" in remote.token else f"x-access-token:{remote.token}"
                encoded = b64encode(pair.encode()).decode()
                settings["http.extraHeader"] = f"Authorization: Basic {encoded}"
        for number, (name, value) in enumerate(settings.items()):
            variables |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
        return variables | {"GIT_CONFIG_COUNT": str(len(settings))}

    def _build_ssh_command(self, remote: Remote, location: Location) -> str:
        """Use only the source's own key, and trust a host's key on first use."""
        key = self._folder / "key"
        key.touch(0o600)
        key.write_text("\n".join([*remote.token.splitlines(), ""]))
        options = {
            "HostName": remote.address,
            "HostKeyAlias": f"[{location.host}]:{location.port}",
            "UserKnownHostsFile": f'"{remote.known_hosts.resolve()}"',
            "StrictHostKeyChecking": "accept-new",
            "BatchMode": "yes",
            "IdentitiesOnly": "yes",
            "LogLevel": "ERROR",
        }
        words = [f"-o{name}={value}" for name, value in options.items()]
        return shlex.join(["ssh", "-F", "/dev/null", "-i", str(key), *words])

    def list_tree(self, commit: str, folder: str, limits: Limits) -> bytes:
        """Return the entries under a folder. A few objects can stand for endless paths."""
        room = limits.files * MAX_PATH_BYTES
        with self.start("ls-tree", "-r", "-l", "-z", commit, "--", folder or ".") as process:
            assert process.stdout
            listing = process.stdout.read(room + 1)
            if len(listing) > room:
                process.kill()
                limit = f"{limits.files:,} files (SOTTO_MAX_IMPORT_FILES)"
                raise GitError(f"The folder is over the limit of {limit}.")
        if process.returncode:
            raise GitError("The repository is damaged: git cannot list its files.")
        return listing


def _describe_files(
    listing: bytes, reader: "subprocess.Popen[bytes]", on_wait: Callable[[], None]
) -> Iterator[SourceFile]:
    for entry in filter(None, listing.decode(errors="surrogateescape").split("\0")):
        details, _, path = entry.partition("\t")
        mode, _, blob, size = details.split()
        if mode in _FAULTS:
            yield SourceFile(path, 0, bytes, _FAULTS[mode])
        elif size.isdecimal():
            read = partial(_read_blob, reader.stdin, reader.stdout, blob, int(size), on_wait)
            yield SourceFile(path, int(size), read)
        else:
            raise GitError("The repository is damaged: a file's content is missing.")


def _read_blob(
    requests: IO[bytes] | None,
    replies: IO[bytes] | None,
    blob: str,
    size: int,
    on_wait: Callable[[], None],
) -> bytes:
    assert requests and replies
    on_wait()
    requests.write(f"{blob}\n".encode())
    requests.flush()
    if not replies.readline().startswith(f"{blob} blob".encode()):
        raise GitError("The repository is damaged: git cannot read a file.")
    return replies.read(size + 1)[:size]


def _describe_failure(errors: bytes, token: str) -> str:
    text = errors.decode(errors="replace")
    if "could not read Username" in text or "Authentication failed" in text:
        return "The repository was not found, or it refused the token."
    if token:
        text = text.replace(token.rpartition(":")[2] or token, "[secret]")
    lines = [line.removeprefix("fatal: ") for line in text.splitlines() if line.strip()]
    return f"git failed: {''.join(filter(str.isprintable, ' '.join(lines[:3])))[:400]}"
