import django.core.validators
import django.db.models.deletion
import sotto_app.models.fields
import sotto_app.models.tools
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        help_text="Who or what uses it.",
                        max_length=100,
                        validators=[sotto_app.models.fields.validate_line],
                    ),
                ),
                ("prefix", models.CharField(editable=False, max_length=16)),
                ("digest", models.CharField(editable=False, max_length=64, unique=True)),
                ("from_environment", models.BooleanField(default=False, editable=False)),
                (
                    "is_admin",
                    models.BooleanField(
                        default=False,
                        help_text="May read every run and change the set-up.",
                        verbose_name="administrator",
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "expires_at",
                    models.DateTimeField(
                        blank=True, help_text="In UTC. Empty means never.", null=True
                    ),
                ),
                ("revoked_at", models.DateTimeField(blank=True, editable=False, null=True)),
                (
                    "allowed_models",
                    models.JSONField(
                        blank=True,
                        default=list,
                        help_text="Model names, with * as a wildcard. Empty allows all.",
                        validators=[sotto_app.models.fields.validate_patterns],
                    ),
                ),
                (
                    "allowed_tools",
                    models.JSONField(
                        blank=True,
                        default=list,
                        help_text="Server tools, with * as a wildcard. Empty allows all.",
                        validators=[sotto_app.models.fields.validate_patterns],
                    ),
                ),
                (
                    "hide_reasoning",
                    models.BooleanField(
                        default=False,
                        help_text="Send no thinking to this key, since thinking may quote a skill.",
                    ),
                ),
                (
                    "keep_no_text",
                    models.BooleanField(
                        default=False,
                        help_text="Its runs keep their figures once they end, but no message, thinking or answer.",
                    ),
                ),
                (
                    "requests_per_minute",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Refused requests do not count.",
                        null=True,
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(2147483647),
                        ],
                        verbose_name="requests a minute",
                    ),
                ),
                (
                    "tokens_per_minute",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Input, thinking and output together.",
                        null=True,
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(2147483647),
                        ],
                        verbose_name="tokens a minute",
                    ),
                ),
                (
                    "monthly_budget",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars in a calendar month (UTC). Only models with prices count.",
                        null=True,
                        validators=[sotto_app.models.fields.validate_dollars],
                    ),
                ),
                (
                    "webhook_url",
                    models.CharField(
                        blank=True,
                        help_text="Called when a background run of this key ends.",
                        max_length=2000,
                        validators=[sotto_app.models.tools.validate_url],
                        verbose_name="webhook URL",
                    ),
                ),
                ("sealed_webhook_secret", models.TextField(blank=True, editable=False)),
            ],
            options={
                "verbose_name": "API key",
                "ordering": ["name", "id"],
            },
        ),
        migrations.CreateModel(
            name="McpServer",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "url",
                    models.CharField(
                        max_length=2000,
                        validators=[sotto_app.models.tools.validate_url],
                        verbose_name="URL",
                    ),
                ),
                ("sealed_headers", models.TextField(blank=True, editable=False)),
                ("header_names", models.JSONField(blank=True, default=list, editable=False)),
                ("name", models.SlugField(max_length=32, unique=True)),
                (
                    "discovered_at",
                    models.DateTimeField(editable=False, null=True, verbose_name="tools listed"),
                ),
            ],
            options={
                "verbose_name": "MCP server",
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Memory",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "url",
                    models.CharField(
                        blank=True,
                        help_text="Such as http://127.0.0.1:8765. Leave it empty to turn memory off.",
                        max_length=2000,
                        validators=[sotto_app.models.tools.validate_url],
                        verbose_name="node's URL",
                    ),
                ),
                ("sealed_api_key", models.TextField(blank=True, editable=False)),
                (
                    "source_entity",
                    models.CharField(
                        blank=True,
                        help_text="Recorded as every fact's source. Default: agent:sotto.",
                        max_length=200,
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "memory",
                "default_permissions": ("view", "change"),
            },
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("created_at", models.DateTimeField(db_index=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("awaiting_approval", "Awaiting Approval"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=20,
                    ),
                ),
                ("origin", models.CharField(max_length=16)),
                ("end_user", models.CharField(blank=True, max_length=256)),
                ("metadata", models.JSONField(default=dict)),
                ("conversation", models.UUIDField(db_index=True)),
                ("model", models.CharField(max_length=200)),
                ("strategy", models.CharField(max_length=16)),
                ("summary", models.CharField(blank=True, max_length=200)),
                ("plan", sotto_app.models.fields.JSONTextField(default=dict)),
                ("loopback_only", models.BooleanField(default=False)),
                ("keeps_text", models.BooleanField(default=True)),
                ("details", sotto_app.models.fields.JSONTextField(default=dict)),
                ("prompt_tokens", models.BigIntegerField(default=0)),
                ("completion_tokens", models.BigIntegerField(default=0)),
                ("reasoning_tokens", models.BigIntegerField(default=0)),
                ("cached_tokens", models.BigIntegerField(default=0)),
                ("cost", models.FloatField(null=True)),
                ("duration_ms", models.BigIntegerField(null=True)),
                ("error", models.CharField(blank=True, max_length=500)),
                ("background", models.BooleanField(default=False)),
                ("lease_epoch", models.IntegerField(default=0)),
                ("lease_expires_at", models.DateTimeField(null=True)),
                ("crashes", models.SmallIntegerField(default=0)),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="runs",
                        to="sotto_app.apikey",
                    ),
                ),
            ],
            options={
                "ordering": ["-id"],
            },
        ),
        migrations.CreateModel(
            name="Revision",
            fields=[
                ("topic", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("token", models.CharField(max_length=32)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Setup",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("body", sotto_app.models.fields.JSONTextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="SignInAttempt",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("account", models.CharField(db_index=True, max_length=64)),
                ("source", models.CharField(db_index=True, max_length=64)),
                ("made_at", models.DateTimeField(auto_now_add=True, db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Skill",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=255, unique=True)),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="SkillFile",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("size", models.PositiveIntegerField()),
                ("data", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="SkillVector",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("model", models.TextField()),
                ("text", models.TextField()),
                ("vector", models.BinaryField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="TestSet",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                ("description", models.TextField(blank=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Total",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "name",
                        "labels",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=64)),
                ("labels", models.TextField()),
                ("value", models.FloatField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Upstream",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.SlugField(
                        help_text="How traces refer to it.", max_length=64, unique=True
                    ),
                ),
                (
                    "base_url",
                    models.CharField(
                        help_text="Such as https://api.openai.com/v1 or http://localhost:11434/v1.",
                        max_length=500,
                        validators=[sotto_app.models.fields.validate_base_url],
                        verbose_name="base URL",
                    ),
                ),
                ("sealed_api_key", models.TextField(blank=True, editable=False)),
                (
                    "provider",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("generic", "generic"),
                            ("openai", "openai"),
                            ("azure", "azure"),
                            ("vllm", "vllm"),
                            ("ollama", "ollama"),
                            ("llamacpp", "llamacpp"),
                            ("lmstudio", "lmstudio"),
                            ("deepseek", "deepseek"),
                            ("groq", "groq"),
                            ("openrouter", "openrouter"),
                            ("mistral", "mistral"),
                            ("gemini", "gemini"),
                            ("anthropic", "anthropic"),
                        ],
                        help_text="Whose rules it follows. Choose it for vLLM, llama.cpp or a proxy.",
                        max_length=32,
                    ),
                ),
                (
                    "timeout_seconds",
                    models.FloatField(
                        default=600,
                        help_text="How long to wait for a whole reply, or for a stream's next chunk.",
                        validators=[sotto_app.models.fields.validate_timeout],
                    ),
                ),
                (
                    "retries",
                    models.PositiveSmallIntegerField(
                        default=2,
                        help_text="Further tries after a failure that may pass, once other routes have been tried.",
                        validators=[django.core.validators.MaxValueValidator(10)],
                    ),
                ),
                ("enabled", models.BooleanField(default=True)),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                ("name", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("alive_until", models.DateTimeField()),
                ("runs", models.IntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="KeyUsage",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "key",
                        "month",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("month", models.DateField()),
                ("cost", models.FloatField()),
                ("minute_ends_at", models.DateTimeField()),
                ("minute_requests", models.BigIntegerField()),
                ("minute_tokens", models.BigIntegerField()),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="usage",
                        to="sotto_app.apikey",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Replay",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="sotto_app.run",
                    ),
                ),
                ("sealed_steps", models.TextField(blank=True)),
                ("expires_at", models.DateTimeField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="UnindexedRun",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="IdempotencyKey",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("request_digest", models.CharField(max_length=32)),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="SearchEntry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("messages", models.IntegerField()),
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="search_entry",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="run",
            name="setup",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="runs",
                to="sotto_app.setup",
            ),
        ),
        migrations.CreateModel(
            name="SkillVersion",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.PositiveIntegerField()),
                ("draft", models.BooleanField(default=False)),
                ("author", models.CharField(blank=True, max_length=200)),
                (
                    "source",
                    models.CharField(
                        choices=[
                            ("admin", "the admin"),
                            ("api", "the API"),
                            ("import", "an import"),
                            ("folder", "SKILLS_DIR"),
                        ],
                        max_length=8,
                    ),
                ),
                ("note", models.CharField(blank=True, max_length=200)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("lost_links", sotto_app.models.fields.JSONTextField(default=dict)),
                ("name", models.CharField(max_length=255)),
                ("description", models.TextField(blank=True)),
                ("body", models.TextField(blank=True)),
                ("keywords", sotto_app.models.fields.JSONTextField(default=list)),
                ("examples", sotto_app.models.fields.JSONTextField(default=list)),
                ("counter_examples", sotto_app.models.fields.JSONTextField(default=list)),
                ("enabled", models.BooleanField(default=True)),
                ("always_on", models.BooleanField(default=False)),
                ("by_name_only", models.BooleanField(default=False)),
                ("only_models", sotto_app.models.fields.JSONTextField(default=list)),
                ("only_keys", sotto_app.models.fields.JSONTextField(default=list)),
                ("frontmatter", sotto_app.models.fields.JSONTextField(default=dict)),
                ("files", sotto_app.models.fields.JSONTextField(default=dict)),
                (
                    "skill",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="versions",
                        to="sotto_app.skill",
                    ),
                ),
            ],
            options={
                "ordering": ["-number"],
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="skill",
            name="current",
            field=models.ForeignKey(
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="sotto_app.skillversion",
            ),
        ),
        migrations.AddField(
            model_name="skill",
            name="latest",
            field=models.ForeignKey(
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="sotto_app.skillversion",
            ),
        ),
        migrations.CreateModel(
            name="StoredMessage",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("body", sotto_app.models.fields.JSONTextField()),
                (
                    "parent",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="children",
                        to="sotto_app.storedmessage",
                    ),
                ),
            ],
            options={
                "db_table": "sotto_app_message",
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="run",
            name="last_message",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="runs",
                to="sotto_app.storedmessage",
            ),
        ),
        migrations.CreateModel(
            name="StoredStep",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "run",
                        "position",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("position", models.IntegerField()),
                ("branch", models.SmallIntegerField(default=0)),
                ("type", models.CharField(max_length=20)),
                ("name", models.CharField(blank=True, max_length=200)),
                ("body", sotto_app.models.fields.JSONTextField()),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="steps",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={
                "db_table": "sotto_app_step",
                "ordering": ["position"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("span", models.CharField(max_length=4)),
                ("start", models.DateTimeField()),
                ("subject", models.CharField(max_length=5)),
                ("name", models.CharField(max_length=255)),
                ("runs", models.BigIntegerField(default=0)),
                ("failures", models.BigIntegerField(default=0)),
                ("tokens", models.BigIntegerField(default=0)),
                ("cost", models.FloatField(null=True)),
                ("durations", sotto_app.models.fields.JSONTextField(default=dict)),
            ],
            options={
                "verbose_name": "traffic chart",
                "default_permissions": ("view",),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("span", "start", "subject", "name"), name="one_tally"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Evaluation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("awaiting_approval", "Awaiting Approval"),
                            ("completed", "Completed"),
                            ("cancelled", "Cancelled"),
                        ],
                        db_index=True,
                        default="queued",
                        max_length=20,
                    ),
                ),
                ("cases", sotto_app.models.fields.JSONTextField(default=list)),
                ("variants", sotto_app.models.fields.JSONTextField(default=list)),
                ("parameters", sotto_app.models.fields.JSONTextField(default=dict)),
                ("judge", models.CharField(blank=True, max_length=200)),
                ("concurrency", models.PositiveSmallIntegerField(default=4)),
                ("loopback_only", models.BooleanField(default=False)),
                ("lease_epoch", models.IntegerField(default=0)),
                ("lease_expires_at", models.DateTimeField(null=True)),
                (
                    "test_set",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="evaluations",
                        to="sotto_app.testset",
                    ),
                ),
            ],
            options={
                "ordering": ["-id"],
            },
        ),
        migrations.CreateModel(
            name="Case",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("messages", sotto_app.models.fields.JSONTextField(default=list)),
                (
                    "check_kind",
                    models.CharField(
                        choices=[
                            ("exact", "Exact"),
                            ("contains", "Contains"),
                            ("number", "Number"),
                            ("pattern", "Pattern"),
                            ("schema", "JSON schema"),
                            ("judge", "Model as judge"),
                        ],
                        default="contains",
                        max_length=16,
                        verbose_name="check",
                    ),
                ),
                ("expected", models.TextField()),
                ("context", sotto_app.models.fields.JSONTextField(default=dict)),
                ("source_run_id", models.UUIDField(null=True)),
                (
                    "test_set",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="cases",
                        to="sotto_app.testset",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="Tool",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "url",
                    models.CharField(
                        max_length=2000,
                        validators=[sotto_app.models.tools.validate_url],
                        verbose_name="URL",
                    ),
                ),
                ("sealed_headers", models.TextField(blank=True, editable=False)),
                ("header_names", models.JSONField(blank=True, default=list, editable=False)),
                (
                    "name",
                    models.CharField(
                        help_text="What the model calls it.",
                        max_length=64,
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A[a-zA-Z0-9_-]+\\Z",
                                "Models accept only letters, digits, _ and - in a tool's name.",
                            ),
                            sotto_app.models.tools.validate_not_built_in,
                        ],
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("http", "HTTP"),
                            ("mcp", "MCP"),
                            ("python", "Python"),
                            ("memory", "Memory"),
                        ],
                        default="http",
                        editable=False,
                        max_length=16,
                    ),
                ),
                ("source_name", models.TextField(blank=True, editable=False)),
                ("withdrawn", models.BooleanField(default=False, editable=False)),
                (
                    "description",
                    models.TextField(
                        blank=True,
                        help_text="Tells the model what the tool does, and when to use it.",
                    ),
                ),
                (
                    "parameters",
                    sotto_app.models.fields.JSONTextField(
                        default=sotto_app.models.tools.no_parameters,
                        help_text="The arguments, as a JSON Schema. Every call is checked against it.",
                        validators=[sotto_app.models.tools.validate_parameters],
                    ),
                ),
                ("enabled", models.BooleanField(default=True)),
                ("read_only", models.BooleanField(default=False, help_text="It changes nothing.")),
                (
                    "retry_safe",
                    models.BooleanField(
                        default=False,
                        help_text="After a crash it may be called a second time.",
                        verbose_name="safe to retry",
                    ),
                ),
                (
                    "needs_approval",
                    models.BooleanField(
                        default=False, help_text="Each call waits until a person approves it."
                    ),
                ),
                (
                    "timeout_seconds",
                    models.FloatField(
                        default=60.0,
                        validators=[
                            django.core.validators.MinValueValidator(0.1),
                            django.core.validators.MaxValueValidator(86400),
                        ],
                    ),
                ),
                (
                    "server",
                    models.ForeignKey(
                        editable=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="tools",
                        to="sotto_app.mcpserver",
                    ),
                ),
                (
                    "skills",
                    models.ManyToManyField(blank=True, related_name="tools", to="sotto_app.skill"),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Model",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "name",
                    models.CharField(
                        help_text="The model name that clients send.",
                        max_length=200,
                        unique=True,
                        validators=[sotto_app.models.fields.validate_line],
                    ),
                ),
                ("enabled", models.BooleanField(default=True)),
                (
                    "strategy",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("visible_native", "visible_native"),
                            ("hidden_native", "hidden_native"),
                            ("prompted", "prompted"),
                            ("staged", "staged"),
                        ],
                        help_text="How it thinks. Leave empty to follow the provider's profile.",
                        max_length=16,
                    ),
                ),
                (
                    "thinking",
                    models.JSONField(
                        blank=True,
                        default=dict,
                        help_text="Defaults for a request's `thinking` field.",
                        validators=[sotto_app.models.fields.validate_thinking],
                    ),
                ),
                (
                    "profile",
                    models.JSONField(
                        blank=True,
                        default=dict,
                        help_text="Fields of the provider's profile to override.",
                        validators=[sotto_app.models.fields.validate_profile],
                    ),
                ),
                (
                    "context_tokens",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Old tool results are shortened as a run nears this size.",
                        null=True,
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(2147483647),
                        ],
                    ),
                ),
                (
                    "input_price",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars for a million tokens.",
                        null=True,
                        validators=[sotto_app.models.fields.validate_dollars],
                        verbose_name="input price",
                    ),
                ),
                (
                    "cached_input_price",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars for a million tokens. Empty means the input price.",
                        null=True,
                        validators=[sotto_app.models.fields.validate_dollars],
                        verbose_name="cached input price",
                    ),
                ),
                (
                    "output_price",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars for a million tokens. Thinking counts as output.",
                        null=True,
                        validators=[sotto_app.models.fields.validate_dollars],
                        verbose_name="output price",
                    ),
                ),
                (
                    "skill_tools",
                    models.BooleanField(
                        default=False,
                        help_text="Let the model read skills' files and load skills that came close.",
                    ),
                ),
                (
                    "skills",
                    models.ManyToManyField(
                        blank=True,
                        help_text="Given to every request.",
                        related_name="default_for",
                        to="sotto_app.skill",
                    ),
                ),
                (
                    "tools",
                    models.ManyToManyField(
                        blank=True,
                        help_text="Offered in every request.",
                        related_name="offered_by",
                        to="sotto_app.tool",
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Trial",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("case", models.IntegerField()),
                ("variant", models.SmallIntegerField()),
                (
                    "verdict",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("passed", "Passed"),
                            ("failed", "Failed"),
                            ("error", "Error"),
                        ],
                        default="pending",
                        max_length=10,
                    ),
                ),
                ("reason", models.CharField(blank=True, max_length=500)),
                ("answer", models.CharField(blank=True, max_length=500)),
                ("run_id", models.UUIDField(null=True)),
                ("judge_run_id", models.UUIDField(null=True)),
                ("tokens", models.BigIntegerField(default=0)),
                ("cost", models.FloatField(null=True)),
                ("duration_ms", models.BigIntegerField(null=True)),
                (
                    "evaluation",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="trials",
                        to="sotto_app.evaluation",
                    ),
                ),
            ],
            options={
                "ordering": ["case", "variant"],
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Route",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "upstream_model",
                    models.CharField(
                        blank=True,
                        help_text="The model's name there, if it differs.",
                        max_length=200,
                    ),
                ),
                (
                    "weight",
                    models.PositiveSmallIntegerField(
                        default=1,
                        help_text="Its share of the traffic among routes of the same fallback order.",
                        validators=[
                            django.core.validators.MinValueValidator(1),
                            django.core.validators.MaxValueValidator(32767),
                        ],
                    ),
                ),
                (
                    "fallback",
                    models.PositiveSmallIntegerField(
                        default=0,
                        help_text="0 takes traffic; 1 is tried if those fail; then 2.",
                        validators=[django.core.validators.MaxValueValidator(32767)],
                        verbose_name="fallback order",
                    ),
                ),
                (
                    "model",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="routes",
                        to="sotto_app.model",
                    ),
                ),
                (
                    "upstream",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="routes",
                        to="sotto_app.upstream",
                    ),
                ),
            ],
            options={
                "ordering": ["fallback", "id"],
            },
        ),
        migrations.CreateModel(
            name="WebhookDelivery",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="webhook",
                        serialize=False,
                        to="sotto_app.run",
                    ),
                ),
                ("created_at", models.DateTimeField()),
                ("due_at", models.DateTimeField(null=True)),
                ("attempts", models.IntegerField(default=0)),
                ("delivered_at", models.DateTimeField(null=True)),
                ("error", models.CharField(blank=True, max_length=500)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)),
                        fields=["due_at"],
                        name="webhook_due",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Rating",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "source",
                    models.CharField(
                        choices=[("reviewer", "Reviewer"), ("application", "Application")],
                        default="reviewer",
                        max_length=12,
                    ),
                ),
                ("author", models.CharField(blank=True, max_length=256)),
                (
                    "score",
                    models.PositiveSmallIntegerField(
                        choices=[(1, "Bad"), (2, "Poor"), (3, "Fair"), (4, "Good"), (5, "Great")],
                        null=True,
                    ),
                ),
                ("note", models.TextField(blank=True)),
                ("updated_at", models.DateTimeField(auto_now=True)),
                (
                    "reviewer",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="ratings",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
                "default_permissions": ("add",),
                "indexes": [models.Index(fields=["score", "run"], name="run_by_score")],
                "constraints": [
                    models.UniqueConstraint(fields=("run", "reviewer"), name="one_rating_each"),
                    models.UniqueConstraint(
                        condition=models.Q(("source", "application")),
                        fields=("run", "author"),
                        name="one_feedback",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Reply",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "run",
                        "branch",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("branch", models.SmallIntegerField()),
                ("fingerprint", models.CharField(max_length=32)),
                ("restorable", models.BooleanField()),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="replies",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["fingerprint"], name="reply_by_fingerprint")],
            },
        ),
        migrations.CreateModel(
            name="RunLabel",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "run",
                        "digest",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("digest", models.CharField(max_length=24)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="labels",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [models.Index(fields=["digest", "run"], name="run_by_label")],
            },
        ),
        migrations.CreateModel(
            name="RunSkill",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "run", "name", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("name", models.CharField(max_length=255)),
                ("version", models.IntegerField(null=True)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="skills",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["name", "run"], name="run_by_skill"),
                    models.Index(fields=["name", "version", "run"], name="run_by_skill_version"),
                ],
            },
        ),
        migrations.AddConstraint(
            model_name="skillversion",
            constraint=models.UniqueConstraint(fields=("name", "number"), name="skill_version"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["key", "id"], name="run_by_key"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["model", "id"], name="run_by_model"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["status", "id"], name="run_by_status"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("end_user__gt", "")),
                fields=["end_user", "id"],
                name="run_by_user",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["duration_ms"], name="run_by_duration"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("cost__isnull", False)), fields=["cost"], name="run_by_cost"
            ),
        ),
        migrations.AddIndex(
            model_name="storedstep",
            index=models.Index(
                condition=models.Q(("type", "tool_call")),
                fields=["name", "run"],
                name="step_by_tool",
            ),
        ),
        migrations.AddConstraint(
            model_name="trial",
            constraint=models.UniqueConstraint(
                fields=("evaluation", "case", "variant"), name="trial_once"
            ),
        ),
    ]
