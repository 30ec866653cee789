"""Change the tables of 0.1.0 into those of 0.2.0."""

import uuid
from typing import Any

import django.core.validators
import django.db.models.deletion
import django.db.models.functions.comparison
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import sotto_app.core.thinking
import sotto_app.models.fields
import sotto_app.models.judges
import sotto_app.models.sources

BATCH = 200


def split_drafts(apps: Any, editor: Any) -> None:
    """Give each skill a live version and a draft of its own."""
    Skill = apps.get_model("sotto_app", "Skill")
    SkillVersion = apps.get_model("sotto_app", "SkillVersion")
    _add_deleted_skills(Skill, SkillVersion)
    last = 0
    while skills := list(Skill.objects.filter(pk__gt=last).order_by("pk")[:BATCH]):
        last = skills[-1].pk
        versions = SkillVersion.objects.filter(skill__in=skills).order_by("number", "pk")
        by_id, drafts = {skill.pk: skill for skill in skills}, []
        for skill in skills:
            skill.live_id = skill.draft_id = None
        for version in versions.only("skill", "draft", "source"):
            skill = by_id[version.skill_id]
            if version.draft:
                version.base_id, skill.draft_id = skill.live_id, version.pk
                drafts.append(version)
            else:
                skill.live_id, skill.draft_id = version.pk, None
            if version.source == "folder":
                skill.file_version_id = version.pk
        SkillVersion.objects.bulk_update(drafts, ["base"], BATCH)
        Skill.objects.bulk_update(skills, ["live", "draft", "file_version"])
    # PostgreSQL alters no table that has deferred checks waiting.
    editor.connection.check_constraints()


def _add_deleted_skills(Skill: Any, SkillVersion: Any) -> None:
    """Make a row for each deleted skill, of which only versions and a note of its links remain."""
    orphans = SkillVersion.objects.filter(skill=None)
    while last := orphans.order_by("-number").first():
        skill = Skill.objects.create(name=last.name, deleted_at=last.created_at)
        orphans.filter(name=last.name).update(skill=skill)
        for name, ids in last.lost_links.items():
            links = getattr(skill, name)
            links.set(links.model.objects.filter(pk__in=ids))


def _link_version(related_name: str = "+", **options: Any) -> Any:
    return models.ForeignKey(
        null=True,
        on_delete=django.db.models.deletion.SET_NULL,
        related_name=related_name,
        to="sotto_app.skillversion",
        **options,
    )


class Migration(migrations.Migration):
    dependencies = [
        ("auth", "0012_alter_user_first_name_max_length"),
        ("sotto_app", "0002_search_index"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]
    operations = [
        # Skills are converted between adding their new columns and dropping `lost_links`.
        migrations.AlterField("skill", "name", models.CharField(max_length=255)),
        migrations.RemoveField("skill", "current"),
        migrations.RemoveField("skill", "latest"),
        migrations.AddField("skill", "live", _link_version(editable=False)),
        migrations.AddField("skill", "draft", _link_version(editable=False)),
        migrations.AddField("skill", "deleted_at", models.DateTimeField(editable=False, null=True)),
        migrations.AddField("skill", "file_version", _link_version(editable=False)),
        migrations.AddField("skill", "file_path", models.TextField(blank=True, editable=False)),
        migrations.AddField(
            "skill", "file_conflict", models.BooleanField(default=False, editable=False)
        ),
        migrations.AddField("skillversion", "base", _link_version("derived")),
        migrations.RunPython(split_drafts),
        migrations.RemoveField("skillversion", "lost_links"),
        migrations.AlterField(
            "skillversion",
            "skill",
            models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE,
                related_name="versions",
                to="sotto_app.skill",
            ),
        ),
        migrations.AddConstraint(
            "skill",
            models.UniqueConstraint(
                condition=models.Q(deleted_at=None), fields=("name",), name="skill_name"
            ),
        ),
        migrations.CreateModel(
            name="AdminUsage",
            fields=[
                ("month", models.DateField(primary_key=True, serialize=False)),
                ("cost", models.FloatField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="AdmittedRequest",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("admitted_at", models.DateTimeField()),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.apikey",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Alert",
            fields=[
                ("created_at", models.DateTimeField()),
                ("due_at", models.DateTimeField(null=True)),
                ("attempts", models.IntegerField(default=0)),
                ("delivered_at", models.DateTimeField(null=True)),
                ("error", models.CharField(blank=True, max_length=500)),
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                ("kind", models.CharField(max_length=32)),
                ("subject", models.CharField(max_length=200)),
                ("text", models.TextField()),
                ("data", models.JSONField()),
                ("seen_at", models.DateTimeField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="AuditEntry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True, verbose_name="time")),
                (
                    "source",
                    models.CharField(
                        choices=[("admin", "Admin"), ("api", "API"), ("command", "Command")],
                        max_length=8,
                        verbose_name="through",
                    ),
                ),
                ("actor", models.CharField(max_length=300, verbose_name="who")),
                ("action", models.CharField(max_length=16)),
                ("subject", models.CharField(max_length=300, verbose_name="what")),
                ("changes", sotto_app.models.fields.JSONTextField(default=dict)),
            ],
            options={
                "verbose_name_plural": "audit log",
                "ordering": ["-id"],
                "default_permissions": ("view",),
            },
        ),
        migrations.CreateModel(
            name="Team",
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
                        max_length=100,
                        unique=True,
                        validators=[sotto_app.models.fields.validate_line],
                    ),
                ),
                (
                    "monthly_budget",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars in a calendar month (UTC), for all its keys.",
                        null=True,
                        validators=[sotto_app.models.fields.validate_dollars],
                    ),
                ),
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
                    "mask_personal_data",
                    models.BooleanField(
                        default=False,
                        help_text="Mask emails, phone and card numbers and secrets in stored runs.",
                    ),
                ),
                (
                    "second_person_publishes",
                    models.BooleanField(
                        default=False,
                        help_text="Whoever last edited a skill's draft cannot publish it.",
                        verbose_name="a second person publishes",
                    ),
                ),
                (
                    "members",
                    models.ManyToManyField(
                        blank=True, related_name="teams", to=settings.AUTH_USER_MODEL
                    ),
                ),
            ],
            options={
                "ordering": ["name"],
                "permissions": [("view_all_teams", "Can use their roles in every team")],
            },
        ),
        migrations.CreateModel(
            name="DailyUsage",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "team",
                        "day",
                        "key",
                        "model",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("day", models.DateField()),
                ("model", models.CharField(max_length=200)),
                ("tokens", models.BigIntegerField()),
                ("cost", models.FloatField()),
                (
                    "key",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.apikey",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.team",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="DeletedTool",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("kind", models.CharField(max_length=16)),
                ("server_name", models.CharField(blank=True, max_length=32)),
                ("source_name", models.TextField()),
                ("flags", models.JSONField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="FormSubmission",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("created_at", models.DateTimeField(auto_now_add=True, db_index=True)),
                ("sealed_reply", models.TextField(blank=True)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Identity",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("issuer", models.CharField(max_length=500)),
                ("subject", models.CharField(max_length=255)),
                (
                    "user",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="identity",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Improvement",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "spending_cap",
                    models.FloatField(
                        blank=True, null=True, validators=[sotto_app.models.fields.validate_dollars]
                    ),
                ),
                ("spent", models.FloatField(default=0)),
                ("reservations", sotto_app.models.fields.JSONTextField(default=dict)),
                ("author", models.CharField(max_length=200)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("completed", "Completed"),
                            ("capped", "Stopped at its cap"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        db_index=True,
                        default="queued",
                        max_length=10,
                    ),
                ),
                ("model", models.CharField(max_length=200)),
                ("proposer", models.CharField(max_length=200)),
                ("judge", models.CharField(max_length=200)),
                ("rounds", models.PositiveSmallIntegerField()),
                ("reads_runs", models.BooleanField()),
                ("may_quote", models.BooleanField()),
                ("loopback_only", models.BooleanField(default=False)),
                ("finding", models.CharField(blank=True, max_length=200)),
                ("evidence", models.TextField(blank=True)),
                ("edits", sotto_app.models.fields.JSONTextField(default=list)),
                ("body", models.TextField(blank=True)),
                ("quotes", sotto_app.models.fields.JSONTextField(default=list)),
                ("is_erased", models.BooleanField(default=False)),
                ("lease_epoch", models.IntegerField(default=0)),
                ("lease_expires_at", models.DateTimeField(null=True)),
                (
                    "base",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.skillversion",
                    ),
                ),
                (
                    "draft",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="sotto_app.skillversion",
                    ),
                ),
                (
                    "skill",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="improvements",
                        to="sotto_app.skill",
                    ),
                ),
                (
                    "started_by",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="sotto_app.team",
                    ),
                ),
            ],
            options={"ordering": ["-id"], "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="ImprovementCase",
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
                        choices=[
                            ("reviewer", "Rated by a reviewer"),
                            ("application", "Rated by a user"),
                            ("judge", "Scored by a model"),
                            ("test_case", "Test case"),
                        ],
                        max_length=12,
                    ),
                ),
                ("source_run_id", models.UUIDField(db_index=True, null=True)),
                ("was_bad", models.BooleanField()),
                ("is_held_out", models.BooleanField(default=False)),
                ("is_masked", models.BooleanField(default=False)),
                ("messages", sotto_app.models.fields.JSONTextField(default=list)),
                (
                    "check_kind",
                    models.CharField(
                        choices=[
                            ("answer", "Final answer"),
                            ("exact", "Exact"),
                            ("contains", "Contains"),
                            ("number", "Number"),
                            ("pattern", "Pattern"),
                            ("schema", "JSON schema"),
                            ("judge", "Model as judge"),
                            ("assertions", "promptfoo assertions"),
                        ],
                        max_length=16,
                    ),
                ),
                ("expected", models.TextField()),
                ("context", sotto_app.models.fields.JSONTextField(default=dict)),
                ("feedback", models.TextField(blank=True)),
                ("before", sotto_app.models.fields.JSONTextField(null=True)),
                ("after", sotto_app.models.fields.JSONTextField(null=True)),
                (
                    "improvement",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="cases",
                        to="sotto_app.improvement",
                    ),
                ),
            ],
            options={"ordering": ["id"], "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="ImprovementRun",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "improvement",
                        "digest",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("digest", models.CharField(max_length=32)),
                ("run_id", models.UUIDField()),
                (
                    "improvement",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="sotto_app.improvement",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Judge",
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
                        max_length=100,
                        unique=True,
                        validators=[sotto_app.models.fields.validate_line],
                    ),
                ),
                (
                    "enabled",
                    models.BooleanField(
                        default=True, help_text="It scores runs that start from now on."
                    ),
                ),
                (
                    "rubric",
                    models.TextField(
                        help_text="What a good answer does. Scores go from 1 (bad) to 5.",
                        max_length=10000,
                    ),
                ),
                (
                    "model",
                    models.CharField(
                        help_text="It is sent the runs' text. It needs a price, which may be 0.",
                        max_length=200,
                        validators=[sotto_app.models.fields.validate_line],
                        verbose_name="judging model",
                    ),
                ),
                (
                    "sample_percent",
                    models.FloatField(
                        default=10,
                        help_text="The share of the matching runs that it scores.",
                        validators=[sotto_app.models.judges.validate_percent],
                        verbose_name="percent of runs",
                    ),
                ),
                (
                    "monthly_budget",
                    models.FloatField(
                        default=5,
                        help_text="US dollars in a calendar month (UTC). It then skips runs.",
                        validators=[sotto_app.models.fields.validate_dollars],
                    ),
                ),
                (
                    "only_models",
                    models.JSONField(
                        blank=True,
                        default=list,
                        help_text="Names, with * as a wildcard. Empty means any.",
                        validators=[sotto_app.models.fields.validate_patterns],
                    ),
                ),
                (
                    "only_keys",
                    models.JSONField(
                        blank=True,
                        default=list,
                        help_text="Names, with * as a wildcard. Empty means any.",
                        validators=[sotto_app.models.fields.validate_patterns],
                    ),
                ),
                (
                    "only_skills",
                    models.JSONField(
                        blank=True,
                        default=list,
                        help_text="Names, with * as a wildcard. Empty means any.",
                        validators=[sotto_app.models.fields.validate_patterns],
                    ),
                ),
                (
                    "only_metadata",
                    models.JSONField(
                        blank=True,
                        default=dict,
                        help_text='Pairs that a run must have, such as {"plan": "pro"}.',
                        validators=[sotto_app.models.judges.validate_metadata],
                    ),
                ),
                ("version", models.PositiveIntegerField(default=1, editable=False)),
                (
                    "enabled_at",
                    models.DateTimeField(default=django.utils.timezone.now, editable=False),
                ),
                (
                    "team",
                    models.ForeignKey(
                        blank=True,
                        help_text="It sees only this team's runs, or else those of no team.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="sotto_app.team",
                    ),
                ),
            ],
            options={"ordering": ["name"]},
        ),
        migrations.CreateModel(
            name="JudgeScore",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("judge_version", models.PositiveIntegerField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("scored", "Scored"),
                            ("unreadable", "Unreadable"),
                            ("failed", "Failed"),
                            ("skipped", "Skipped"),
                        ],
                        default="queued",
                        max_length=10,
                    ),
                ),
                (
                    "score",
                    models.PositiveSmallIntegerField(
                        choices=[(1, "Bad"), (2, "Poor"), (3, "Fair"), (4, "Good"), (5, "Great")],
                        null=True,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                ("judge_run_id", models.UUIDField(null=True)),
                ("cost", models.FloatField(default=0)),
                ("started_at", models.DateTimeField(null=True)),
                ("attempts", models.SmallIntegerField(default=0)),
                ("lease_epoch", models.IntegerField(default=0)),
                ("lease_expires_at", models.DateTimeField(null=True)),
                (
                    "judge",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="scores",
                        to="sotto_app.judge",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="judge_scores",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={"ordering": ["id"], "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="JudgeTally",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "skill_name",
                        "skill_version",
                        "judge",
                        "judge_version",
                        "score",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("skill_name", models.CharField(max_length=255)),
                ("skill_version", models.IntegerField()),
                ("judge_version", models.PositiveIntegerField()),
                ("score", models.PositiveSmallIntegerField()),
                ("runs", models.BigIntegerField()),
                (
                    "judge",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.judge",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="JudgeUsage",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "judge",
                        "month",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("month", models.DateField()),
                ("cost", models.FloatField()),
                (
                    "judge",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="usage",
                        to="sotto_app.judge",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="MemoryUser",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("end_user_digest", models.CharField(db_index=True, max_length=64)),
                ("shared_memory", models.CharField(blank=True, max_length=64)),
                ("namespace", models.UUIDField(default=uuid.uuid4)),
                ("erased", models.BooleanField(default=False)),
                (
                    "key",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.apikey",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="ProviderGroup",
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
                        help_text="Exactly as the provider sends it.",
                        max_length=300,
                        unique=True,
                        validators=[sotto_app.models.fields.validate_line],
                    ),
                ),
                (
                    "roles",
                    models.ManyToManyField(
                        blank=True, related_name="provider_groups", to="auth.group"
                    ),
                ),
                (
                    "teams",
                    models.ManyToManyField(
                        blank=True, related_name="provider_groups", to="sotto_app.team"
                    ),
                ),
            ],
            options={"verbose_name": "sign-on group", "ordering": ["name"]},
        ),
        migrations.CreateModel(
            name="Reservation",
            fields=[
                ("holder", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("amount", models.FloatField()),
                ("expires_at", models.DateTimeField()),
                (
                    "key",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.apikey",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.team",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="RunFile",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.TextField()),
                ("size", models.BigIntegerField()),
                ("data", models.BinaryField(default=b"")),
                ("sealed_file", models.TextField(blank=True)),
                ("call_key", models.CharField(max_length=64)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="files",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={"ordering": ["name"], "default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Session",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("last_active", models.DateTimeField()),
                ("runs", models.IntegerField(default=0)),
                ("duration_ms", models.BigIntegerField(default=0)),
                ("tokens", models.BigIntegerField(default=0)),
                ("prompt_tokens", models.BigIntegerField(default=0)),
                ("cached_tokens", models.BigIntegerField(default=0)),
                ("cache_percent", models.IntegerField(default=0)),
                ("cost", models.FloatField(default=0)),
                ("errors", models.IntegerField(default=0)),
                ("failed_tools", models.IntegerField(default=0)),
                ("repeated_calls", models.IntegerField(default=0)),
                ("cut_off_answers", models.IntegerField(default=0)),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sotto_app.run",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="SessionRun",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="in_session",
                        serialize=False,
                        to="sotto_app.run",
                    ),
                ),
                ("is_counted", models.BooleanField(default=True)),
                ("has_tools", models.BooleanField(default=False)),
                ("failed_tools", models.IntegerField(default=0)),
                ("repeated_calls", models.IntegerField(default=0)),
                ("cut_off_answers", models.IntegerField(default=0)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="SkillSource",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.SlugField(max_length=64, unique=True)),
                (
                    "url",
                    models.CharField(
                        help_text="Such as https://host/skills.git, or git@host:skills.git.",
                        max_length=2000,
                        validators=[sotto_app.models.sources.validate_git_url],
                        verbose_name="URL",
                    ),
                ),
                (
                    "ref",
                    models.CharField(
                        blank=True,
                        help_text="Empty means the default branch.",
                        max_length=255,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A\\w[\\w./+@-]*\\Z", "Enter a branch or tag, such as main."
                            )
                        ],
                        verbose_name="branch or tag",
                    ),
                ),
                (
                    "path",
                    models.CharField(
                        blank=True,
                        help_text="Empty means the whole repository.",
                        max_length=1000,
                        validators=[sotto_app.models.sources.validate_folder],
                        verbose_name="folder",
                    ),
                ),
                (
                    "publish",
                    models.BooleanField(
                        default=False,
                        help_text="Make changes live at once. Otherwise they arrive as drafts.",
                    ),
                ),
                (
                    "interval_minutes",
                    models.PositiveIntegerField(
                        default=15,
                        help_text="0 syncs only on demand and from the webhook.",
                        validators=[django.core.validators.MaxValueValidator(1000000)],
                        verbose_name="minutes between syncs",
                    ),
                ),
                ("sealed_token", models.TextField(blank=True, editable=False)),
                ("sealed_webhook_secret", models.TextField(blank=True, editable=False)),
                (
                    "status",
                    models.CharField(
                        choices=[("idle", "Idle"), ("running", "Running")],
                        default="idle",
                        editable=False,
                        max_length=8,
                    ),
                ),
                ("lease_epoch", models.IntegerField(default=0, editable=False)),
                ("lease_expires_at", models.DateTimeField(editable=False, null=True)),
                ("due_at", models.DateTimeField(editable=False, null=True)),
                ("synced_at", models.DateTimeField(editable=False, null=True)),
                ("commit", models.CharField(blank=True, editable=False, max_length=64)),
                ("problems", sotto_app.models.fields.JSONTextField(default=list, editable=False)),
                ("error", models.TextField(blank=True, editable=False)),
            ],
            options={"ordering": ["name"]},
        ),
        migrations.CreateModel(
            name="TeamUsage",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "team",
                        "month",
                        blank=True,
                        editable=False,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("month", models.DateField()),
                ("cost", models.FloatField()),
                (
                    "team",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="usage",
                        to="sotto_app.team",
                    ),
                ),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="UnexportedRun",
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
                ("ended_at", models.DateTimeField(db_index=True)),
                ("due_at", models.DateTimeField(db_index=True)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.RemoveConstraint(model_name="tally", name="one_tally"),
        migrations.RemoveField(model_name="keyusage", name="minute_requests"),
        migrations.AddField(
            model_name="apikey",
            name="catalog_digest",
            field=models.CharField(blank=True, editable=False, max_length=64),
        ),
        migrations.AddField(
            model_name="apikey",
            name="mask_personal_data",
            field=models.BooleanField(
                default=False,
                help_text="Mask emails, phone and card numbers and secrets in stored runs.",
            ),
        ),
        migrations.AddField(
            model_name="apikey",
            name="owner",
            field=models.ForeignKey(
                blank=True,
                help_text="The key stops working if this person is deactivated or leaves its team.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="api_keys",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="apikey",
            name="shared_memory",
            field=models.CharField(
                blank=True,
                help_text="Empty gives each of this key's end users a memory of their own. "
                "Keys with the same name here share one memory, with all their end users. "
                "The name “default” has the node's other facts, "
                "such as those that Sotto 0.1 stored.",
                max_length=64,
                validators=[
                    django.core.validators.RegexValidator(
                        "\\A[a-z0-9-]+\\Z", "Use only a to z, digits and hyphens."
                    )
                ],
            ),
        ),
        migrations.AddField(
            model_name="apikey",
            name="skill_matching",
            field=models.BooleanField(
                default=True,
                help_text="Match its requests to skills. Named and always-on ones apply anyway.",
            ),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="reservations",
            field=sotto_app.models.fields.JSONTextField(default=dict),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="spending_cap",
            field=models.FloatField(
                blank=True, null=True, validators=[sotto_app.models.fields.validate_dollars]
            ),
        ),
        migrations.AddField(
            model_name="evaluation", name="spent", field=models.FloatField(default=0)
        ),
        migrations.AddField(
            model_name="evaluation",
            name="started_by",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="tuned_setup",
            field=models.CharField(blank=True, max_length=32),
        ),
        migrations.AddField(
            model_name="model",
            name="cache_write_price",
            field=models.FloatField(
                blank=True,
                help_text="US dollars for a million tokens. Empty means the input price.",
                null=True,
                validators=[sotto_app.models.fields.validate_dollars],
                verbose_name="cache write price",
            ),
        ),
        migrations.AddField(
            model_name="model",
            name="skill_matching",
            field=models.BooleanField(
                default=True,
                help_text="Match requests to skills. Its own and always-on ones apply anyway.",
            ),
        ),
        migrations.AddField(
            model_name="reply", name="had_twin", field=models.BooleanField(default=False)
        ),
        migrations.AddField(
            model_name="run", name="is_masked", field=models.BooleanField(default=False)
        ),
        migrations.AddField(
            model_name="run",
            name="named_session",
            field=models.CharField(blank=True, max_length=200),
        ),
        migrations.AddField(
            model_name="run", name="outcome", field=sotto_app.models.fields.JSONTextField(null=True)
        ),
        migrations.AddField(
            model_name="run", name="plan_version", field=models.SmallIntegerField(default=1)
        ),
        migrations.AddField(
            model_name="run",
            name="reply_links",
            field=sotto_app.models.fields.JSONTextField(default=dict),
        ),
        migrations.AddField(
            model_name="run",
            name="started_by",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="setup", name="sealed_plan", field=models.TextField(null=True)
        ),
        migrations.AddField(
            model_name="skill",
            name="approved_files",
            field=sotto_app.models.fields.JSONTextField(default=list, editable=False),
        ),
        migrations.AddField(
            model_name="skill",
            name="file_digest",
            field=models.CharField(blank=True, editable=False, max_length=64),
        ),
        migrations.AddField(
            model_name="skill",
            name="off_by_source",
            field=models.BooleanField(default=False, editable=False),
        ),
        migrations.AddField(
            model_name="skillfile", name="document_text", field=models.TextField(blank=True)
        ),
        migrations.AddField(
            model_name="skillfile", name="problem", field=models.TextField(null=True)
        ),
        migrations.AddField(
            model_name="skillversion",
            name="commit",
            field=models.CharField(blank=True, max_length=64),
        ),
        migrations.AddField(
            model_name="skillversion", name="public", field=models.BooleanField(default=False)
        ),
        migrations.AddField(
            model_name="storedstep", name="sealed_body", field=models.TextField(null=True)
        ),
        migrations.AddField(
            model_name="tally", name="team_id", field=models.BigIntegerField(default=0)
        ),
        migrations.AlterField(
            model_name="apikey",
            name="allowed_tools",
            field=models.JSONField(
                blank=True,
                default=list,
                help_text="Server tools, with * as a wildcard. "
                "Empty grants none, or all to an administrator.",
                validators=[sotto_app.models.fields.validate_patterns],
            ),
        ),
        migrations.AlterField(
            model_name="apikey",
            name="monthly_budget",
            field=models.FloatField(
                blank=True,
                help_text="US dollars in a calendar month (UTC). Models with no price are refused.",
                null=True,
                validators=[sotto_app.models.fields.validate_dollars],
            ),
        ),
        migrations.AlterField(
            model_name="case",
            name="check_kind",
            field=models.CharField(
                choices=[
                    ("answer", "Final answer"),
                    ("exact", "Exact"),
                    ("contains", "Contains"),
                    ("number", "Number"),
                    ("pattern", "Pattern"),
                    ("schema", "JSON schema"),
                    ("judge", "Model as judge"),
                    ("assertions", "promptfoo assertions"),
                ],
                default="answer",
                max_length=16,
                verbose_name="check",
            ),
        ),
        migrations.AlterField(
            model_name="evaluation",
            name="status",
            field=models.CharField(
                choices=[
                    ("queued", "Queued"),
                    ("running", "Running"),
                    ("awaiting_approval", "Awaiting Approval"),
                    ("completed", "Completed"),
                    ("capped", "Stopped at its cap"),
                    ("cancelled", "Cancelled"),
                ],
                db_index=True,
                default="queued",
                max_length=20,
            ),
        ),
        migrations.AlterField(
            model_name="model",
            name="skill_tools",
            field=models.BooleanField(
                default=False, help_text="Let the model load skills that came close to firing."
            ),
        ),
        migrations.AlterField(
            model_name="model",
            name="strategy",
            field=models.CharField(
                blank=True,
                choices=sotto_app.core.thinking.list_model_strategies,
                help_text="How it thinks. Leave empty to follow the provider's profile.",
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="skillversion",
            name="source",
            field=models.CharField(
                choices=[
                    ("admin", "the admin"),
                    ("api", "the API"),
                    ("import", "an import"),
                    ("folder", "SKILLS_DIR"),
                    ("git", "git"),
                    ("improve", "an improvement"),
                ],
                max_length=8,
            ),
        ),
        migrations.AlterField(
            model_name="tool",
            name="kind",
            field=models.CharField(default="http", editable=False, max_length=16),
        ),
        migrations.AlterField(
            model_name="trial",
            name="verdict",
            field=models.CharField(
                choices=[
                    ("pending", "Pending"),
                    ("passed", "Passed"),
                    ("failed", "Failed"),
                    ("error", "Error"),
                    ("not_run", "Not run"),
                ],
                default="pending",
                max_length=10,
            ),
        ),
        migrations.AddConstraint(
            model_name="tally",
            constraint=models.UniqueConstraint(
                fields=("span", "start", "subject", "name", "team_id"), name="one_tally"
            ),
        ),
        migrations.AddConstraint(
            model_name="alert",
            constraint=models.UniqueConstraint(fields=("kind", "subject"), name="alert_once"),
        ),
        migrations.AddIndex(
            model_name="sessionrun",
            index=models.Index(
                condition=models.Q(("is_counted", False)), fields=["run"], name="run_to_count"
            ),
        ),
        migrations.AddField(
            model_name="skill",
            name="source",
            field=models.ForeignKey(
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="skills",
                to="sotto_app.skillsource",
            ),
        ),
        migrations.AddField(
            model_name="apikey",
            name="team",
            field=models.ForeignKey(
                blank=True,
                help_text="Its members see this key's runs, and its budget binds the key.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="sotto_app.team",
            ),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="team",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="sotto_app.team",
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="team",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="sotto_app.team",
            ),
        ),
        migrations.AddField(
            model_name="skill",
            name="team",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="sotto_app.team",
            ),
        ),
        migrations.AddField(
            model_name="testset",
            name="team",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="sotto_app.team",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("named_session__gt", "")),
                fields=["named_session", "key", "id"],
                name="run_by_session",
            ),
        ),
        migrations.AddIndex(
            model_name="admittedrequest",
            index=models.Index(fields=["key", "admitted_at"], name="request_by_key"),
        ),
        migrations.AddConstraint(
            model_name="identity",
            constraint=models.UniqueConstraint(fields=("issuer", "subject"), name="identity_once"),
        ),
        migrations.AddIndex(
            model_name="judgescore",
            index=models.Index(fields=["judge", "status", "id"], name="score_by_judge"),
        ),
        migrations.AddIndex(
            model_name="judgescore",
            index=models.Index(
                condition=models.Q(("score__lte", 2)), fields=["run", "judge"], name="low_by_run"
            ),
        ),
        migrations.AddConstraint(
            model_name="judgescore",
            constraint=models.UniqueConstraint(fields=("run", "judge"), name="one_score_each"),
        ),
        migrations.AddConstraint(
            model_name="memoryuser",
            constraint=models.UniqueConstraint(
                django.db.models.functions.comparison.Coalesce(
                    "key", 0, output_field=models.BigIntegerField()
                ),
                models.F("end_user_digest"),
                models.F("shared_memory"),
                condition=models.Q(("erased", False)),
                name="memory_user_once",
            ),
        ),
        migrations.AddConstraint(
            model_name="runfile",
            constraint=models.UniqueConstraint(fields=("run", "name"), name="run_file_name"),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(fields=["last_active", "id"], name="session_by_last_active"),
        ),
        migrations.AddIndex(
            model_name="session", index=models.Index(fields=["runs", "id"], name="session_by_runs")
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(fields=["duration_ms", "id"], name="session_by_duration_ms"),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(fields=["tokens", "id"], name="session_by_tokens"),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(fields=["cache_percent", "id"], name="session_by_cache_percent"),
        ),
        migrations.AddIndex(
            model_name="session", index=models.Index(fields=["cost", "id"], name="session_by_cost")
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(fields=["errors", "id"], name="session_by_errors"),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("errors__gt", 0)),
                fields=["last_active", "id"],
                name="session_with_errors",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("failed_tools__gt", 0)),
                fields=["last_active", "id"],
                name="session_with_failed_tools",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("repeated_calls__gt", 0)),
                fields=["last_active", "id"],
                name="session_with_repeated_calls",
            ),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(
                condition=models.Q(("cut_off_answers__gt", 0)),
                fields=["last_active", "id"],
                name="session_with_cut_off_answers",
            ),
        ),
    ]
