"""Server-side tools, and the MCP servers and the memory node that some of them come from."""

import json
import re
from dataclasses import replace
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models
from django.db.models.functions import Coalesce
from django.db.models.signals import pre_delete
from django.dispatch import receiver

from sotto_app.core.messages import Json
from sotto_app.core.plan import ToolSpec
from sotto_app.models.fields import JSONTextField, decrypt_secret, encrypt_secret
from sotto_app.models.skills import Skill
from sotto_app.tools.schemas import check_parameters
from sotto_app.tools.tool import TIMEOUT_SECONDS, ToolSource

MAX_NAME_LENGTH = 64
HTTP_KIND = "http"
FLAGS = ("enabled", "read_only", "retry_safe", "needs_approval")
READ_SKILL_FILE, LOAD_SKILL = BUILT_IN_NAMES = ("read_skill_file", "load_skill")

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SET_BY_SOTTO = {"content-length", "content-type", "host", "idempotency-key", "transfer-encoding"}
_HEADERS_NOT_SENT = "The saved headers are not sent to a new URL. Enter them again, or remove them."

validate_name = RegexValidator(
    r"\A[a-zA-Z0-9_-]+\Z", "Models accept only letters, digits, _ and - in a tool's name."
)


def validate_not_built_in(name: str) -> None:
    if name in BUILT_IN_NAMES:
        raise ValidationError("A built-in tool has this name. Choose another.")


def validate_url(url: str) -> None:
    """Raise ValidationError unless the URL is http or https, with a host and no credentials.

    Django's own validator refuses a host without a dot, such as a container's name.
    """
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in parts.netloc:
        raise ValidationError("Enter a URL that starts with http:// or https:// and names a host.")
    if parts.username is not None:
        raise ValidationError("A URL is not kept secret. Send the password in a header instead.")


def validate_parameters(schema: object) -> None:
    try:
        check_parameters(schema)
    except ValueError as error:
        raise ValidationError(str(error)) from None


def no_parameters() -> Json:
    """Return the JSON Schema of a tool that takes no arguments."""
    return {"type": "object", "properties": {}}


def clean_secret_headers(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Return typed names and values as headers that can be sent, or raise ValidationError.

    No message quotes what was typed, since a mistake can put the secret in a name's place.
    """
    headers = {name.strip(): value.strip() for name, value in pairs}
    names = {name.lower() for name in headers}
    if not all(map(_HEADER_NAME.fullmatch, headers)):
        raise ValidationError("A header's name may hold only letters, digits and hyphens.")
    if not all(value and value.isascii() and value.isprintable() for value in headers.values()):
        raise ValidationError("Each header needs a value, of ASCII characters on one line.")
    if len(names) < len(pairs):
        raise ValidationError("A header is given twice.")
    if reserved := names & _SET_BY_SOTTO:
        raise ValidationError(f"Sotto sets {min(reserved).title()} itself. Leave it out.")
    return headers


class Endpoint(models.Model):
    """A URL, and the secret headers that are sent to it."""

    url = models.CharField("URL", max_length=2000, validators=[validate_url])
    sealed_headers = models.TextField(blank=True, editable=False)
    header_names = models.JSONField(default=list, blank=True, editable=False)

    class Meta:
        abstract = True

    def read_headers(self) -> dict[str, str]:
        """Return the decrypted headers, or raise UnreadableSecret."""
        return json.loads(decrypt_secret(self.sealed_headers) or "{}")

    def set_headers(self, headers: dict[str, str]) -> None:
        """Replace the headers, which are stored encrypted."""
        self.header_names = list(headers)
        self.sealed_headers = ""
        if headers:
            self.sealed_headers = encrypt_secret(json.dumps(headers))

    def check_headers_destination(self, new_url: str) -> None:
        """Raise ValidationError if the saved headers would be sent to a changed URL."""
        # Whoever could change the URL and keep its headers could read them at their own server.
        if self.sealed_headers and new_url != self.url:
            raise ValidationError(_HEADERS_NOT_SENT)


class McpServer(Endpoint):
    """A server without a URL stands for a command in the settings, which is never stored."""

    cache_topic = "tools"

    name = models.SlugField(max_length=32, unique=True)
    discovered_at = models.DateTimeField("tools listed", null=True, editable=False)

    class Meta:
        ordering = ["name"]
        verbose_name = "MCP server"

    def __str__(self) -> str:
        return self.name

    @property
    def source(self) -> ToolSource:
        return ToolSource(server_name=self.name, url=self.url, read_headers=self.read_headers)


class Memory(models.Model):
    """The Stigmem node, when the settings name none. There is one row at most."""

    cache_topic = "tools"

    url = models.CharField(
        "node's URL",
        max_length=2000,
        blank=True,
        validators=[validate_url],
        help_text="Such as http://127.0.0.1:8765. Leave it empty to turn memory off.",
    )
    sealed_api_key = models.TextField(blank=True, editable=False)
    source_entity = models.CharField(
        max_length=200,
        blank=True,
        help_text="Recorded as every fact's source. Default: agent:sotto.",
    )

    class Meta:
        verbose_name_plural = "memory"
        default_permissions = ("view", "change")

    def __str__(self) -> str:
        return "Stigmem"

    @classmethod
    def is_on(cls) -> bool:
        """Return whether the settings or the admin name a node."""
        return bool(settings.STIGMEM_URL) or cls.objects.exclude(url="").exists()


class MemoryUser(models.Model):
    """An end user of a key who has used a memory: their own, or else the shared one named here."""

    key = models.ForeignKey("ApiKey", models.CASCADE, null=True, related_name="+")
    end_user_digest = models.CharField(max_length=64, db_index=True)
    shared_memory = models.CharField(max_length=64, blank=True)
    # Random, so the node learns nothing of the user, and Sotto loses the facts with this row.
    namespace = models.UUIDField(default=uuid4)
    erased = models.BooleanField(default=False)  # The node has yet to retract the facts.

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(
                Coalesce("key", 0, output_field=models.BigIntegerField()),
                "end_user_digest",
                "shared_memory",
                condition=models.Q(erased=False),
                name="memory_user_once",
            )
        ]

    def __str__(self) -> str:
        return self.shared_memory or self.namespace.hex

    @staticmethod
    def compute_digest(end_user: str) -> str:
        return sha256(end_user.encode()).hexdigest()


class Tool(Endpoint):
    """A registered tool. Its definition is this row for an HTTP tool, and else its source's."""

    cache_topic = "tools"

    name = models.CharField(
        max_length=MAX_NAME_LENGTH,
        unique=True,
        validators=[validate_name, validate_not_built_in],
        help_text="What the model calls it.",
    )
    # A key of `TOOL_KINDS`. The column has no `choices`, so a new kind needs no migration.
    kind = models.CharField(max_length=16, default=HTTP_KIND, editable=False)
    server = models.ForeignKey(
        McpServer, models.CASCADE, null=True, editable=False, related_name="tools"
    )
    # Its name where it is defined: on its MCP server, in the settings or among the memory tools.
    source_name = models.TextField(blank=True, editable=False)
    withdrawn = models.BooleanField(default=False, editable=False)  # no longer defined there
    description = models.TextField(
        blank=True, help_text="Tells the model what the tool does, and when to use it."
    )
    parameters: Any = JSONTextField(
        default=no_parameters,
        validators=[validate_parameters],
        help_text="The arguments, as a JSON Schema. Every call is checked against it.",
    )
    enabled = models.BooleanField(default=True)
    read_only = models.BooleanField(default=False, help_text="It changes nothing.")
    retry_safe = models.BooleanField(
        "safe to retry", default=False, help_text="After a crash it may be called a second time."
    )
    needs_approval = models.BooleanField(
        default=False, help_text="Each call waits until a person approves it."
    )
    timeout_seconds = models.FloatField(
        default=TIMEOUT_SECONDS, validators=[MinValueValidator(0.1), MaxValueValidator(86_400)]
    )
    skills = models.ManyToManyField(Skill, blank=True, related_name="tools")

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def is_declared(self) -> bool:
        """Return whether the tool is defined elsewhere, so that only its flags can be edited."""
        return self.kind != HTTP_KIND

    @property
    def spec(self) -> ToolSpec:
        parameters = no_parameters()
        if self.parameters:
            parameters = {"type": "object"} | self.parameters
        flags = (self.read_only, self.retry_safe, self.needs_approval)
        return ToolSpec(self.name, self.description, parameters, *flags, row_id=self.pk)

    @property
    def source(self) -> ToolSource:
        if self.server:
            return replace(self.server.source, name=self.source_name)
        return ToolSource(self.source_name, url=self.url, read_headers=self.read_headers)


class DeletedTool(models.Model):
    """The flags of a deleted tool that its source may list again."""

    kind = models.CharField(max_length=16)
    server_name = models.CharField(max_length=32, blank=True)
    source_name = models.TextField()
    flags = models.JSONField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.source_name


@receiver(pre_delete, sender=Tool)
def _keep_flags(instance: Tool, **_: Any) -> None:
    """Keep a declared tool's flags, whether it is deleted alone or with its MCP server."""
    if instance.is_declared:
        DeletedTool.objects.create(
            kind=instance.kind,
            server_name=instance.source.server_name,
            source_name=instance.source_name,
            flags={name: getattr(instance, name) for name in FLAGS},
        )
