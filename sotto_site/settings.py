"""Sotto's settings, which docs/configuration.md describes.

A variable is declared as `env(NAME, type, default)`.
"""

import os
import sys
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from sotto_app.core.providers import PROVIDERS
from sotto_app.skills.matching.meaning import DEFAULT_MODEL, MULTILINGUAL_MODEL
from sotto_site.environment import (
    Environment,
    create_data_dir,
    create_private_database,
    parse_choice,
    parse_count,
    parse_function_paths,
    parse_hosts,
    parse_list,
    parse_mcp_servers,
    parse_networks,
    parse_positive_number,
    parse_tool_addresses,
    parse_url,
    parse_webhook_secret,
    read_or_create_secret,
)
from sotto_site.logs import Formatter

env = Environment()

# The default upstream

UPSTREAM_API_KEY = env("UPSTREAM_API_KEY", str, "")
UPSTREAM_BASE_URL = env("UPSTREAM_BASE_URL", parse_url, "")
if UPSTREAM_API_KEY and not UPSTREAM_BASE_URL:
    UPSTREAM_BASE_URL = "https://api.openai.com/v1"
UPSTREAM_PROVIDER = env("UPSTREAM_PROVIDER", partial(parse_choice, PROVIDERS), "")
UPSTREAM_TIMEOUT_SECONDS = env("UPSTREAM_TIMEOUT_SECONDS", parse_positive_number, 600)

# Access

SOTTO_DATA_DIR = create_data_dir(env("SOTTO_DATA_DIR", str, ".sotto"))
SOTTO_API_KEY = env("SOTTO_API_KEY", str, "")
SOTTO_ADMIN_PASSWORD = env("SOTTO_ADMIN_PASSWORD", str, "")
SOTTO_CORS_ORIGINS = env("SOTTO_CORS_ORIGINS", parse_list, [])
SOTTO_HOST = env("SOTTO_HOST", str, "127.0.0.1")  # `sotto serve --host` sets it for its children
SECRET_KEY = env("SECRET_KEY", str, "")
if not SECRET_KEY:
    SECRET_KEY = read_or_create_secret(SOTTO_DATA_DIR / "secret_key")
SECRET_KEY_FALLBACKS = env("SECRET_KEY_FALLBACKS", parse_list, [])
ALLOWED_HOSTS = env("ALLOWED_HOSTS", parse_hosts, [SOTTO_HOST])
_local_hosts = ["localhost", "127.0.0.1", "[::1]"]
SOTTO_HAS_PUBLIC_NAME = not set(ALLOWED_HOSTS) <= {SOTTO_HOST, *_local_hosts}
ALLOWED_HOSTS += _local_hosts  # for health checks on the machine itself

# Sign-on

SOTTO_OIDC_ISSUER = env("SOTTO_OIDC_ISSUER", parse_url, "")
SOTTO_OIDC_CLIENT_ID = env("SOTTO_OIDC_CLIENT_ID", str, "")
SOTTO_OIDC_CLIENT_SECRET = env("SOTTO_OIDC_CLIENT_SECRET", str, "")
SOTTO_OIDC_SCOPES = env("SOTTO_OIDC_SCOPES", str, "openid email profile")
SOTTO_OIDC_GROUPS_CLAIM = env("SOTTO_OIDC_GROUPS_CLAIM", str, "groups")
if SOTTO_OIDC_ISSUER and not SOTTO_OIDC_CLIENT_ID:
    raise ImproperlyConfigured("SOTTO_OIDC_ISSUER is set, so SOTTO_OIDC_CLIENT_ID is needed too.")

# Behind a proxy with TLS. The cookies lose their flag on a request that came by plain HTTP.

SOTTO_TRUSTED_PROXIES = env("SOTTO_TRUSTED_PROXIES", parse_networks, ["127.0.0.1/32", "::1/128"])
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
SECURE_HSTS_SECONDS = 180 * 24 * 3600
SILENCED_SYSTEM_CHECKS = [
    "security.W008",  # The proxy redirects to HTTPS.
    "security.W005",  # HSTS for subdomains, and preloading, are for the domain's owner to choose.
    "security.W021",
]

# Limits

SOTTO_MAX_BODY_BYTES = env("SOTTO_MAX_BODY_BYTES", parse_count, 32 * 2**20)
SOTTO_MAX_OPEN_BYTES = env("SOTTO_MAX_OPEN_BYTES", parse_count, 128 * 2**20)
SOTTO_MAX_HEADER_BYTES = env("SOTTO_MAX_HEADER_BYTES", parse_count, 64 * 2**10)
SOTTO_MAX_HEADERS = env("SOTTO_MAX_HEADERS", parse_count, 100)
SOTTO_READ_SECONDS = env("SOTTO_READ_SECONDS", parse_positive_number, 120)
SOTTO_MAX_MESSAGES = env("SOTTO_MAX_MESSAGES", parse_count, 10_000)
SOTTO_MAX_TOOLS = env("SOTTO_MAX_TOOLS", parse_count, 512)
SOTTO_MAX_JSON_DEPTH = env("SOTTO_MAX_JSON_DEPTH", parse_count, 100)
SOTTO_MAX_JSON_VALUES = env("SOTTO_MAX_JSON_VALUES", parse_count, 1_000_000)
SOTTO_MAX_TOOL_ROUNDS = env("SOTTO_MAX_TOOL_ROUNDS", parse_count, 1000)
SOTTO_MAX_RUN_SECONDS = env("SOTTO_MAX_RUN_SECONDS", parse_positive_number, 24 * 3600)
SOTTO_MAX_RUN_TOKENS = env("SOTTO_MAX_RUN_TOKENS", parse_count, 100_000_000)
SOTTO_TOOL_RESULT_CHARACTERS = env("SOTTO_TOOL_RESULT_CHARACTERS", parse_count, 50_000)
SOTTO_ADMIN_MONTHLY_BUDGET = env("SOTTO_ADMIN_MONTHLY_BUDGET", parse_positive_number, 100)
SOTTO_MAX_OPEN_RUNS = env("SOTTO_MAX_OPEN_RUNS", parse_count, 10_000)
SOTTO_WORKER_RUNS = env("SOTTO_WORKER_RUNS", parse_count, 1000)
SOTTO_LEASE_SECONDS = env("SOTTO_LEASE_SECONDS", parse_positive_number, 30)

# Skills

_default_skills = Path("skills")
if not _default_skills.is_dir():
    _default_skills = Path(__file__).resolve().parents[1] / "skills_seed"
SKILLS_DIR = Path(env("SKILLS_DIR", str, str(_default_skills))).expanduser()
SOTTO_EMBEDDING_MODEL = env("SOTTO_EMBEDDING_MODEL", str, DEFAULT_MODEL)
# Otherwise numpy starts a thread for every core, and they spin after each small product.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Whoever chose another model, or none, does not expect a second one to be fetched.
SOTTO_MULTILINGUAL_MODEL = env(
    "SOTTO_MULTILINGUAL_MODEL",
    str,
    MULTILINGUAL_MODEL if SOTTO_EMBEDDING_MODEL == DEFAULT_MODEL else "off",
)
SOTTO_MAX_SKILLS = env("SOTTO_MAX_SKILLS", parse_count, 8)
SOTTO_MAX_SKILL_TOKENS = env("SOTTO_MAX_SKILL_TOKENS", parse_count, 20_000)
SOTTO_MAX_SKILL_BYTES = env("SOTTO_MAX_SKILL_BYTES", parse_count, 2**20)
SOTTO_MAX_IMPORT_BYTES = env("SOTTO_MAX_IMPORT_BYTES", parse_count, 100 * 2**20)
SOTTO_MAX_IMPORT_FILES = env("SOTTO_MAX_IMPORT_FILES", parse_count, 5_000)
DATA_UPLOAD_MAX_NUMBER_FILES = SOTTO_MAX_IMPORT_FILES
SOTTO_SCRIPT_SECONDS = env("SOTTO_SCRIPT_SECONDS", parse_positive_number, 30)
SOTTO_SCRIPT_MEMORY_BYTES = env("SOTTO_SCRIPT_MEMORY_BYTES", parse_count, 512 * 2**20)
SOTTO_SCRIPT_DISK_BYTES = env("SOTTO_SCRIPT_DISK_BYTES", parse_count, 32 * 2**20)
SOTTO_SCRIPT_PACKAGES = env("SOTTO_SCRIPT_PACKAGES", parse_list, [])
SOTTO_MAX_SCRIPTS = env("SOTTO_MAX_SCRIPTS", parse_count, 4)

# Tools

SOTTO_ALLOWED_NETWORKS = env("SOTTO_ALLOWED_NETWORKS", parse_tool_addresses, [])
SOTTO_MAX_TOOL_RESULT_BYTES = env("SOTTO_MAX_TOOL_RESULT_BYTES", parse_count, 2**20)
SOTTO_PYTHON_TOOLS = env("SOTTO_PYTHON_TOOLS", parse_function_paths, [])
SOTTO_MCP_SERVERS = env("SOTTO_MCP_SERVERS", parse_mcp_servers, {})
STIGMEM_URL = env("STIGMEM_URL", parse_url, "")
STIGMEM_API_KEY = env("STIGMEM_API_KEY", str, "")
STIGMEM_SOURCE_ENTITY = env("STIGMEM_SOURCE_ENTITY", str, "")

# Storage

_DATABASE_SCHEMES = ("postgres", "postgresql", "sqlite")
DATABASE_URL = env("DATABASE_URL", partial(parse_url, schemes=_DATABASE_SCHEMES), "")
REDIS_URL = env("REDIS_URL", partial(parse_url, schemes=("redis", "rediss")), "")
SOTTO_RETENTION_DAYS = env("SOTTO_RETENTION_DAYS", parse_positive_number, 0)

_database = env.db_url_config(DATABASE_URL or "sqlite://:memory:")
if not DATABASE_URL:
    _database["NAME"] = SOTTO_DATA_DIR / "sotto.sqlite3"
if _database["ENGINE"].endswith("sqlite3"):
    create_private_database(_database["NAME"])
    _database["OPTIONS"] = {
        # A committed trace survives a crash of the process. A power cut can cost the last few.
        "init_command": "PRAGMA journal_mode=WAL;PRAGMA synchronous=NORMAL;PRAGMA secure_delete=ON",
        "transaction_mode": "IMMEDIATE",
        "timeout": 20,
    }
else:
    _database["ENGINE"] = "sotto_site.postgresql"
DATABASES = {"default": _database}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

# Monitoring. The OpenTelemetry SDK reads its other variables itself.

_collector = env("OTEL_EXPORTER_OTLP_ENDPOINT", parse_url, "")
_collector = env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", parse_url, _collector)
SOTTO_TELEMETRY = bool(_collector) and env("OTEL_SDK_DISABLED", str, "").lower() != "true"
SOTTO_TELEMETRY &= env("OTEL_TRACES_EXPORTER", str, "").lower() != "none"
_capture = env("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", str, "").lower()
SOTTO_TELEMETRY_TEXT = _capture in ("true", "span_only", "span_and_event")
SOTTO_ALERT_WEBHOOK_URL = env("SOTTO_ALERT_WEBHOOK_URL", parse_url, "")
SOTTO_ALERT_WEBHOOK_SECRET = env("SOTTO_ALERT_WEBHOOK_SECRET", parse_webhook_secret, "")
SOTTO_PUBLIC_URL = env("SOTTO_PUBLIC_URL", parse_url, "").rstrip("/")

# Django

DEBUG = False
ROOT_URLCONF = "sotto_site.urls"
TIME_ZONE = "UTC"
USE_I18N = False
STATIC_URL = "/static/"
SERVESTATIC_USE_FINDERS = True  # Files are served from the installed packages, with no build step.
DATA_UPLOAD_MAX_MEMORY_SIZE = SOTTO_MAX_BODY_BYTES
LOGIN_REDIRECT_URL = "/admin/"

INSTALLED_APPS = [
    "sotto_app.apps.SottoConfig",
    "unfold",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "rest_framework",
]

CSRF_FAILURE_VIEW = "sotto_app.admin.pages.show_expired_form"

MIDDLEWARE = [
    "sotto_app.api.middleware.BrowserPolicy",
    "django.middleware.security.SecurityMiddleware",
    "servestatic.middleware.ServeStaticMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "sotto_app.services.platform.requests.CurrentRequest",
    "sotto_app.admin.submissions.SubmitOnce",
    "sotto_app.api.middleware.DatabaseFaults",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword", "NumericPassword")
]

_in_terminal = sys.stderr.isatty()
_parse_level = partial(parse_choice, ("debug", "info", "warning", "error"))
_level = env("SOTTO_LOG_LEVEL", _parse_level, "warning" if _in_terminal else "info").upper()
_secrets = [UPSTREAM_API_KEY, SOTTO_API_KEY, SOTTO_ADMIN_PASSWORD, STIGMEM_API_KEY, SECRET_KEY]
_secrets += [SOTTO_ALERT_WEBHOOK_URL, SOTTO_ALERT_WEBHOOK_SECRET]
_secrets += [urlsplit(url).password or "" for url in (DATABASE_URL, REDIS_URL)]
_secrets.append(SOTTO_OIDC_CLIENT_SECRET)

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"safe": {"()": Formatter, "as_json": not _in_terminal, "secrets": _secrets}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "safe"}},
    # Libraries stay at warnings: below that, some of them log whole requests.
    "loggers": {"sotto_app": {"level": _level}, "django": {"level": "WARNING"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
}

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["sotto_app.api.authentication.KeyAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["sotto_app.api.authentication.IsAdministrator"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": ["sotto_app.api.bodies.BodyParser"],
    "DEFAULT_PAGINATION_CLASS": "sotto_app.api.manage.base.Pagination",
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "sotto_app.api.middleware.handle_exception",
    "UNAUTHENTICATED_USER": None,
    "UNICODE_JSON": False,  # Half a surrogate pair can be escaped, but not encoded.
}

SPECTACULAR_SETTINGS = {
    "TITLE": "Sotto management API",
    "VERSION": "1",
    "COMPONENT_SPLIT_REQUEST": True,
    "ENUM_NAME_OVERRIDES": {
        "EffortEnum": "sotto_app.core.thinking.EFFORTS",
        "EvaluationStatusEnum": "sotto_app.models.Evaluation.Status",
        "StatusEnum": "sotto_app.models.Run.Status",
    },
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_PERMISSIONS": ["sotto_app.api.authentication.HasKey"],
}

UNFOLD = {
    "SITE_TITLE": "Sotto",
    "SITE_HEADER": "Sotto",
    "SITE_SYMBOL": "graphic_eq",
    "SITE_FAVICONS": [{"rel": "icon", "href": "/static/sotto/icon.svg"}],
    "SITE_URL": None,
    "STYLES": ["/static/sotto/sotto.css"],
    "DASHBOARD_CALLBACK": "sotto_app.admin.review.home.build_home",
    "SIDEBAR": {"navigation": "sotto_app.admin.pages.build_sidebar"},
}
