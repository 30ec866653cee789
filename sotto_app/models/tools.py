"""Server-side tools, and the MCP servers and the memory node that some of them come from."""

import json
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models

from sotto_app.core.equipment import ToolSpec
from sotto_app.core.messages import Json
from sotto_app.models.fields import JSONTextField, seal, unseal
from sotto_app.models.skills import Skill
from sotto_app.tools.schemas import check_parameters
from sotto_app.tools.tool import TIMEOUT_SECONDS

NAME_LENGTH = 64
READ_SKILL_FILE, LOAD_SKILL = BUILT_IN_NAMES = ("read_skill_file", "load_skill")

validate_name = RegexValidator(
    r"\A[a-zA-Z0-9_-]+\Z", "Models accept only letters, digits, _ and - in a tool's name."
)


def validate_not_built_in(name: str) -> None:
    if name in BUILT_IN_NAMES:
        raise ValidationError("A built-in tool has this name. Choose another.")


def validate_url(url: str) -> None:
    """Django's own validator refuses a host without a dot, such as a container's name."""
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not url.isprintable() or " " in parts.netloc:
        raise ValidationError("Enter a URL that starts with http:// or https:// and names a host.")
    if parts.username is not None:
        raise ValidationError("A URL is not kept secret. Send the password in a header instead.")


def validate_parameters(schema: object) -> None:
    try:
        check_parameters(schema)
    except ValueError as error:
        raise ValidationError(str(error)) from None


def no_parameters() -> Json:
    return {"type": "object", "properties": {}}


class Addressed(models.Model):
    """A URL, and the secret headers that are sent to it."""

    url = models.CharField("URL", max_length=2000, validators=[validate_url])
    sealed_headers = models.TextField(blank=True, editable=False)
    header_names = models.JSONField(default=list, blank=True, editable=False)

    class Meta:
        abstract = True

    def read_headers(self) -> dict[str, str]:
        """Raises UnreadableSecret."""
        return json.loads(unseal(self.sealed_headers) or "{}")

    def set_headers(self, headers: dict[str, str]) -> None:
        self.sealed_headers = seal(json.dumps(headers)) if headers else ""
        self.header_names = list(headers)


class McpServer(Addressed):
    """One without a URL stands for a command in the settings, which is never stored."""

    cache_topic = "tools"

    name = models.SlugField(max_length=32, unique=True)
    discovered_at = models.DateTimeField("tools listed", null=True, editable=False)

    class Meta:
        ordering = ["name"]
        verbose_name = "MCP server"

    def __str__(self) -> str:
        return self.name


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
        return bool(settings.STIGMEM_URL) or cls.objects.exclude(url="").exists()


class Tool(Addressed):
    class Kind(models.TextChoices):
        HTTP = "http", "HTTP"
        MCP = "mcp", "MCP"
        PYTHON = "python", "Python"
        MEMORY = "memory", "Memory"

    cache_topic = "tools"

    name = models.CharField(
        max_length=NAME_LENGTH,
        unique=True,
        validators=[validate_name, validate_not_built_in],
        help_text="What the model calls it.",
    )
    kind = models.CharField(max_length=16, choices=Kind, default=Kind.HTTP, editable=False)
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
    def spec(self) -> ToolSpec:
        parameters = {"type": "object"} | self.parameters if self.parameters else no_parameters()
        flags = (self.read_only, self.retry_safe, self.needs_approval)
        return ToolSpec(self.name, self.description, parameters, *flags)
