"""Syncing skills from git repositories, under a lease, and making patches for them.

A repository is read whole before anything is stored. Then each skill is one short transaction.
"""

import asyncio
import hmac
import logging
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from django.conf import settings
from django.db import connection, transaction
from django.db.models import QuerySet

from sotto_app.core.codec import make_storable
from sotto_app.core.errors import SottoError
from sotto_app.models import Skill, SkillSource, SkillVersion
from sotto_app.models.fields import UnreadableSecret, decrypt_secret
from sotto_app.services.access import audit
from sotto_app.services.platform import database, leases, process
from sotto_app.services.skills import editing, transfer
from sotto_app.services.skills.catalog import hash_files, read_files, store_files
from sotto_app.services.skills.editing import Author, Conflict, Invalid
from sotto_app.services.skills.merging import merge
from sotto_app.skills.skill import Problem, is_skill_file
from sotto_app.skills.skill import Skill as IncomingSkill
from sotto_app.tools.addresses import AddressPolicy

if TYPE_CHECKING:
    from sotto_app.skills.git import Snapshot

logger = logging.getLogger(__name__)

FETCH_SECONDS = 120
WAIT_SECONDS = 0.1
MAX_PROBLEMS = 200
IDLE = SkillSource.Status.IDLE
EDITED_FIELDS = (
    *("name", "url", "ref", "path", "publish", "interval_minutes"),
    *("sealed_token", "sealed_webhook_secret"),
)


class SyncFailed(SottoError):
    def __init__(self, message: str) -> None:
        super().__init__(message, 422, code="sync_failed")


class Interrupted(SottoError):
    def __init__(self) -> None:
        message = "The source was edited or deleted, or Sotto is stopping. Sync it again."
        super().__init__(message, 409, code="sync_interrupted")


@dataclass(slots=True)
class SyncReport:
    commit: str
    problems: list[Problem]
    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    clashing: list[str] = field(default_factory=list)
    switched_off: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        lists = {"added": self.added, "changed": self.changed, "clashing": self.clashing}
        counts = [f"{len(names)} {label}" for label, names in lists.items()]
        counts.append(f"{len(self.switched_off)} switched off")
        counts.append(f"{sum(problem.refused for problem in self.problems)} refused")
        return f"{', '.join(counts)}, at {self.commit[:10]}"


@transaction.atomic
def save_source(source: SkillSource) -> None:
    """Store a source's settings, and stop a sync that began under the earlier settings."""
    if not source.pk:
        source.due_at = _compute_next_sync(source)
        source.save()
        return
    row = SkillSource.objects.select_for_update().filter(pk=source.pk)
    due_at = _compute_next_sync(source)
    if (stored := row.first()) and (stored.status != IDLE or _filter_due().contains(stored)):
        due_at = database.read_clock()
    with audit.record_update(source, EDITED_FIELDS):
        leases.revoke(row, IDLE, due_at=due_at, **{n: getattr(source, n) for n in EDITED_FIELDS})


@transaction.atomic
def delete_source(source: SkillSource) -> None:
    """Delete a source. Its skills stay as they are, and follow nothing."""
    list(SkillSource.objects.select_for_update().filter(pk=source.pk))
    _unlink(Skill.with_deleted.filter(source=source))
    source.delete()


def _unlink(skills: QuerySet[Skill]) -> None:
    skills.update(
        source=None, file_version=None, file_path="", file_conflict=False, off_by_source=False
    )


def accept_webhook(source: SkillSource, body: bytes, headers: Mapping[str, str]) -> bool:
    """Queue a sync if the request is signed with the source's secret, and return whether it is."""
    try:
        secret = decrypt_secret(source.sealed_webhook_secret).encode()
    except UnreadableSecret:
        return False
    signature = b"sha256=" + hmac.new(secret, body, "sha256").hexdigest().encode()
    proofs = {"X-Hub-Signature-256": signature, "X-Hub-Signature": signature}
    proofs["X-Gitlab-Token"] = secret  # GitLab sends the secret itself.
    given = {name: headers.get(name, "").encode(errors="replace") for name in proofs}
    if not secret or not any(hmac.compare_digest(given[name], proofs[name]) for name in proofs):
        return False
    SkillSource.objects.filter(pk=source.pk).update(due_at=database.read_clock())
    process.publish_on_commit(process.SYNC_SKILL_SOURCE, source.pk)
    return True


def find_due(limit: int) -> list[int]:
    return list(_filter_due().values_list("pk", flat=True)[:limit])


def _filter_due() -> QuerySet[SkillSource]:
    waiting = SkillSource.objects.filter(status=IDLE, due_at__lte=database.read_clock())
    return waiting | leases.filter_expired(SkillSource.objects.all())


def _compute_next_sync(source: SkillSource) -> datetime | None:
    if not source.interval_minutes:
        return None
    return database.read_clock() + timedelta(minutes=source.interval_minutes)


async def sync_if_due(source_id: int) -> None:
    await asyncio.to_thread(_sync_if_due, source_id)


def _sync_if_due(source_id: int) -> None:
    try:
        for source in leases.claim(_filter_due().filter(pk=source_id)):
            _sync_claimed(source)
    except (SyncFailed, Interrupted) as error:
        logger.warning("The skill source %s was not synced. %s", source_id, error)
    finally:
        connection.close()


def sync_now(source: SkillSource) -> SyncReport:
    """Sync in this process, after any sync that is under way. Raise SottoError if it fails."""
    row = SkillSource.objects.filter(pk=source.pk)
    while not (claimed := leases.claim(row.filter(status=IDLE) | leases.filter_expired(row))):
        if process.is_stopping.is_set() or not row.exists():
            raise Interrupted
        time.sleep(WAIT_SECONDS)
    return _sync_claimed(claimed[0])


def _sync_claimed(source: SkillSource) -> SyncReport:
    held, sync = leases.filter_held(source), _Sync(source)
    # Set first, so that a webhook which arrives during the sync brings another.
    held.update(due_at=_compute_next_sync(source))
    try:
        report = sync.apply(sync.fetch())
    except SyncFailed as error:
        leases.revoke(held, IDLE, error=make_storable(str(error)))
        raise
    except Interrupted:
        leases.revoke(held, IDLE, due_at=database.read_clock())
        raise
    problems = [make_storable(str(problem)) for problem in report.problems[:MAX_PROBLEMS]]
    now = database.read_clock()
    leases.revoke(held, IDLE, error="", commit=report.commit, synced_at=now, problems=problems)
    return report


class _Sync:
    def __init__(self, source: SkillSource) -> None:
        self._source = source
        self._renewed_at = time.monotonic()

    def _keep_lease(self) -> None:
        if process.is_stopping.is_set():
            raise Interrupted
        if time.monotonic() - self._renewed_at > settings.SOTTO_LEASE_SECONDS / 3:
            self._renewed_at = time.monotonic()
            if leases.renew(SkillSource, {self._source.pk: self._source.lease_epoch}):
                raise Interrupted

    def fetch(self) -> "Snapshot":
        from sotto_app.skills import git

        source, limits = self._source, transfer.get_import_limits()
        known_hosts = settings.SOTTO_DATA_DIR / "known_hosts"
        try:
            address, token = _resolve(git.parse_url(source.url).host), source.sealed_token
            remote = git.Remote(
                source.url, source.ref, source.folder, address, known_hosts, decrypt_secret(token)
            )
            snapshot = git.fetch_skills(remote, limits, FETCH_SECONDS, self._keep_lease)
        except (git.GitError, UnreadableSecret, OSError) as error:
            raise SyncFailed(str(error)) from None
        if not snapshot.bundle.skills and snapshot.bundle.problems:
            raise SyncFailed(f"No skill could be read. {snapshot.bundle.problems[0]}")
        return snapshot

    def apply(self, snapshot: "Snapshot") -> SyncReport:
        bundle, source = snapshot.bundle, self._source
        self._author = Author(f"the source {source}", SkillVersion.Source.GIT, snapshot.commit)
        report = self._report = SyncReport(snapshot.commit, list(bundle.problems))
        known = Skill.with_deleted.filter(source=source).select_related("file_version", "draft")
        owners = {s.file_version.name: s for s in known.order_by("pk") if s.file_version}
        unread = {PurePosixPath(p.path).parent.name for p in bundle.problems if _is_unread(p)}
        gone = [
            skill
            for name, skill in owners.items()
            if name not in bundle.paths and skill.file_path and not skill.deleted_at
            if PurePosixPath(skill.file_path).parent.name not in unread
        ]
        # One last skill may have been deleted. The loss of several is likelier a moved folder.
        if not bundle.skills and (len(gone) > 1 or not owners):
            raise SyncFailed(f"There is no SKILL.md in {source.folder or 'the repository'}.")
        for incoming in bundle.skills:
            path = bundle.paths[incoming.name]
            owner = owners.get(incoming.name) or _take_renamed(gone, incoming, path)
            with self._change(path):
                self._follow(owner, incoming, path, snapshot.skill_files.get(incoming.name, b""))
        for skill in gone:
            with self._change(skill.file_path):
                self._leave(editing.lock_skill(skill))
        return report

    @contextmanager
    def _change(self, path: str) -> Iterator[None]:
        """Change one skill while the lease holds. If that is refused, the others still go on."""
        self._keep_lease()
        try:
            with transaction.atomic():
                if not leases.lock_if_held(self._source):
                    raise Interrupted
                yield
        except (Conflict, Invalid) as error:
            self._report.problems.append(Problem(path, str(error), refused=True))

    def _follow(self, skill: Skill | None, incoming: IncomingSkill, path: str, file: bytes) -> None:
        if skill and skill.deleted_at:
            return
        skill = editing.lock_skill(skill) if skill else self._take_over_by_name(incoming.name)
        last = (skill.file_version or skill.current) if skill else None
        version, warnings = transfer.build_imported(incoming, last)
        self._report.problems += [Problem(path, warning) for warning in warnings]
        needs_review = version.draft or (skill and skill.needs_second_person)
        publishes = self._source.publish and not needs_review
        before = skill.state if skill else ""
        if not (skill and skill.file_version) or version.changes_from(skill.file_version):
            store_files(incoming.files.values())
            skill = self._store(skill, version, path, publishes)
        if skill.off_by_source:
            skill = editing.switch(skill, self._author, enabled=True, as_draft=not publishes)
        draft = skill.draft if skill.draft_id == skill.file_version_id else None
        if publishes and draft and not editing.preview_publish(skill, draft).conflicts:
            skill = editing.publish(draft, self._author, state=skill.state)
        digest = hash_files({path: file})[path]
        if skill.file_digest != digest:
            store_files([file])
        link = {"source": self._source, "file_path": path, "file_digest": digest}
        Skill.objects.filter(pk=skill.pk).update(off_by_source=False, **link)
        if skill.file_conflict:
            self._report.clashing.append(incoming.name)
        elif skill.state != before:
            (self._report.changed if before else self._report.added).append(incoming.name)

    def _store(self, skill: Skill | None, version: SkillVersion, path: str, live: bool) -> Skill:
        if skill is None:
            return editing.create_from_file(version, self._author, draft=not live)
        # A change that waits for review must not be overtaken by the one after it.
        is_waiting = not skill.live or skill.draft_id == skill.file_version_id
        return editing.follow_file(
            skill, version, path, self._author, may_publish=live, as_draft=is_waiting or not live
        )

    def _take_over_by_name(self, name: str) -> Skill | None:
        """Return the skill that has this name already. Any difference will show as a clash."""
        skill = Skill.objects.select_for_update().filter(name=name).first()
        if skill is None:
            return None
        if skill.source and (skill.file_path or skill.source == self._source):
            raise Conflict(f"A skill from the source {skill.source} has the name {name}.")
        Skill.objects.filter(pk=skill.pk).update(file_version=None, file_conflict=False)
        return editing.lock_skill(skill)

    def _leave(self, skill: Skill) -> None:
        row = Skill.objects.filter(pk=skill.pk)
        if skill.file_conflict and skill.file_version and not skill.file_version.base_id:
            _unlink(row)  # It only shared its name with the file.
            return
        if was_on := skill.current.enabled:
            editing.switch(skill, self._author, enabled=False, as_draft=False)
            self._report.switched_off.append(skill.name)
        row.update(file_path="", off_by_source=was_on)


def _is_unread(problem: Problem) -> bool:
    return problem.refused and is_skill_file(problem.path)


def _take_renamed(gone: list[Skill], incoming: IncomingSkill, path: str) -> Skill | None:
    """Remove from `gone` the skill that has this one's path, or else its text, and return it."""
    files = [(skill, skill.file_version) for skill in gone if skill.file_version]
    for matches in (
        [skill for skill in gone if skill.file_path == path],
        [skill for skill, file in files if file.body and file.body == incoming.body],
        [s for s, file in files if file.description and file.description == incoming.description],
    ):
        if len(matches) == 1:
            gone.remove(matches[0])
            return matches[0]
    return None


def _resolve(host: str) -> str:
    """Return the host's address if the address policy allows it, or raise SyncFailed."""
    if not host:
        return ""
    # Loopback needs listing too, since a worker cannot tell whether Sotto serves other machines.
    policy = AddressPolicy.allowing(settings.SOTTO_ALLOWED_NETWORKS, loopback=False)
    try:
        found = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError):
        raise SyncFailed(f"The host {host} was not found.") from None
    address = str(found[0][4][0])
    if refusal := policy.explain_refusal(host, address):
        raise SyncFailed(refusal)
    return address


def make_patch(skill: Skill) -> bytes:
    """Return the edits that were made here, draft included, as a patch for the skill's source."""
    from sotto_app.skills import git

    theirs = skill.file_version
    assert theirs
    mine = skill.current
    if skill.draft:
        mine = editing.preview_publish(skill, skill.draft).version
    if skill.file_conflict:
        mine = merge(theirs.base, mine, theirs).version
    file = read_files({"": skill.file_digest})[""]
    before = read_files(theirs.files) | {"": file}
    after = read_files(mine.files) | {"": _edit_skill_file(file, theirs, mine)}

    def locate(files: dict[str, bytes]) -> dict[str, bytes]:
        own = PurePosixPath(skill.file_path)
        return {str(own.parent / (path or own.name)): data for path, data in files.items()}

    try:
        return git.make_patch(locate(before), locate(after))
    except git.GitError as error:
        raise SyncFailed(str(error)) from None


def _edit_skill_file(file: bytes, theirs: SkillVersion, mine: SkillVersion) -> bytes:
    """Return a SKILL.md for `mine`. The frontmatter keeps its spelling, unless it has changed."""
    from sotto_app.skills.skill_file import render_skill

    newline = "\r\n" if b"\r\n" in file else "\n"
    old, new = (each.body.replace("\n", newline).encode() for each in (theirs, mine))
    if set(mine.changes_from(theirs)) <= {"body", "files"}:
        if old == new:
            return file
        if old and old in file:
            return new.join(file.rsplit(old, 1))
    [exported] = transfer.export_versions([editing.build_version(mine, {"files": {}})])
    return render_skill(exported).replace("\n", newline).encode()
