"""Sotto's settings. docs/configuration.md describes each variable."""

import sys
from pathlib import Path
from urllib.parse import urlsplit

import environ

from sotto_app.core.providers import PROVIDERS
from sotto_app.skills.matching import DEFAULT_MODEL
from sotto_site import environment as env
from sotto_site import tool_settings as tools
from sotto_site.logs import Formatter

# The default upstream

UPSTREAM_API_KEY = env.text("UPSTREAM_API_KEY")
UPSTREAM_BASE_URL = env.url("UPSTREAM_BASE_URL")
if UPSTREAM_API_KEY and not UPSTREAM_BASE_URL:
    UPSTREAM_BASE_URL = "https://api.openai.com/v1"
UPSTREAM_PROVIDER = env.choice("UPSTREAM_PROVIDER", PROVIDERS)
UPSTREAM_TIMEOUT_SECONDS = env.number("UPSTREAM_TIMEOUT_SECONDS", 600)

# Access

SOTTO_DATA_DIR = env.data_dir()
SOTTO_API_KEY = env.text("SOTTO_API_KEY")
SOTTO_ADMIN_PASSWORD = env.text("SOTTO_ADMIN_PASSWORD")
SOTTO_CORS_ORIGINS = env.names("SOTTO_CORS_ORIGINS")
SOTTO_HOST = env.text("SOTTO_HOST", "127.0.0.1")  # `sotto serve --host` sets it for its children
SECRET_KEY = env.text("SECRET_KEY") or env.generated_secret(SOTTO_DATA_DIR / "secret_key")
SECRET_KEY_FALLBACKS = env.names("SECRET_KEY_FALLBACKS")
# The loopback names stay, for health checks made on the machine itself.
ALLOWED_HOSTS = [*env.hosts("ALLOWED_HOSTS", SOTTO_HOST), "localhost", "127.0.0.1", "[::1]"]

# Behind a proxy with TLS. The cookies lose their flag on a request that came by plain HTTP.

SOTTO_TRUSTED_PROXIES = env.networks("SOTTO_TRUSTED_PROXIES", "127.0.0.1, ::1")
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
SECURE_HSTS_SECONDS = 180 * 24 * 3600
SILENCED_SYSTEM_CHECKS = [
    "security.W008",  # The proxy redirects to HTTPS.
    "security.W005",  # HSTS for subdomains, and preloading, are for the domain's owner to choose.
    "security.W021",
]

# Limits

SOTTO_MAX_BODY_BYTES = env.count("SOTTO_MAX_BODY_BYTES", 32 * 2**20)
SOTTO_MAX_MESSAGES = env.count("SOTTO_MAX_MESSAGES", 10_000)
SOTTO_MAX_TOOLS = env.count("SOTTO_MAX_TOOLS", 512)
SOTTO_MAX_JSON_DEPTH = env.count("SOTTO_MAX_JSON_DEPTH", 100)
SOTTO_MAX_JSON_VALUES = env.count("SOTTO_MAX_JSON_VALUES", 1_000_000)
SOTTO_MAX_TOOL_ROUNDS = env.count("SOTTO_MAX_TOOL_ROUNDS", 1000)
SOTTO_MAX_RUN_SECONDS = env.number("SOTTO_MAX_RUN_SECONDS", 24 * 3600)
SOTTO_MAX_RUN_TOKENS = env.count("SOTTO_MAX_RUN_TOKENS", 100_000_000)
SOTTO_TOOL_RESULT_CHARACTERS = env.count("SOTTO_TOOL_RESULT_CHARACTERS", 50_000)
SOTTO_MAX_OPEN_RUNS = env.count("SOTTO_MAX_OPEN_RUNS", 10_000)
SOTTO_WORKER_RUNS = env.count("SOTTO_WORKER_RUNS", 1000)
SOTTO_LEASE_SECONDS = env.number("SOTTO_LEASE_SECONDS", 30)

# Skills

_starter_skills = Path(__file__).resolve().parents[1] / "skills_seed"
SKILLS_DIR = Path(
    env.text("SKILLS_DIR") or ("skills" if Path("skills").is_dir() else _starter_skills)
).expanduser()
SOTTO_EMBEDDING_MODEL = env.text("SOTTO_EMBEDDING_MODEL", DEFAULT_MODEL)
SOTTO_MAX_SKILLS = env.count("SOTTO_MAX_SKILLS", 8)
SOTTO_MAX_SKILL_TOKENS = env.count("SOTTO_MAX_SKILL_TOKENS", 20_000)
SOTTO_MAX_SKILL_BYTES = env.count("SOTTO_MAX_SKILL_BYTES", 2**20)
SOTTO_MAX_IMPORT_BYTES = env.count("SOTTO_MAX_IMPORT_BYTES", 100 * 2**20)
SOTTO_MAX_IMPORT_FILES = env.count("SOTTO_MAX_IMPORT_FILES", 5_000)
DATA_UPLOAD_MAX_NUMBER_FILES = SOTTO_MAX_IMPORT_FILES

# Tools

SOTTO_ALLOWED_NETWORKS = tools.networks("SOTTO_ALLOWED_NETWORKS")
SOTTO_MAX_TOOL_RESULT_BYTES = env.count("SOTTO_MAX_TOOL_RESULT_BYTES", 2**20)
SOTTO_PYTHON_TOOLS = tools.functions("SOTTO_PYTHON_TOOLS")
SOTTO_MCP_SERVERS = tools.commands("SOTTO_MCP_SERVERS")
STIGMEM_URL = env.url("STIGMEM_URL")
STIGMEM_API_KEY = env.text("STIGMEM_API_KEY")
STIGMEM_SOURCE_ENTITY = env.text("STIGMEM_SOURCE_ENTITY")

# Storage

DATABASE_URL = env.url("DATABASE_URL", ("postgres", "postgresql", "sqlite"))
REDIS_URL = env.url("REDIS_URL", ("redis", "rediss"))
SOTTO_RETENTION_DAYS = env.number("SOTTO_RETENTION_DAYS", 0)

_database = environ.Env.db_url_config(DATABASE_URL or "sqlite://:memory:")
if not DATABASE_URL:
    _database["NAME"] = SOTTO_DATA_DIR / "sotto.sqlite3"
if _database["ENGINE"].endswith("sqlite3"):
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
    "django_filters",
]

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
_levels = ("debug", "info", "warning", "error")
_level = env.choice("SOTTO_LOG_LEVEL", _levels, "warning" if _in_terminal else "info").upper()
_secrets = [UPSTREAM_API_KEY, SOTTO_API_KEY, SOTTO_ADMIN_PASSWORD, STIGMEM_API_KEY, SECRET_KEY]
_secrets += [urlsplit(each).password or "" for each in (DATABASE_URL, REDIS_URL)]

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
    "DEFAULT_PAGINATION_CLASS": "sotto_app.api.manage.paging.Pages",
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "UNAUTHENTICATED_USER": None,
    "UNICODE_JSON": False,  # Half a surrogate pair can be escaped, but not encoded.
}

SPECTACULAR_SETTINGS = {
    "TITLE": "Sotto management API",
    "VERSION": "1",
    "COMPONENT_SPLIT_REQUEST": True,
    "ENUM_NAME_OVERRIDES": {"EffortEnum": "sotto_app.core.thinking.EFFORTS"},
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_PERMISSIONS": ["sotto_app.api.authentication.HasKey"],
}

UNFOLD = {
    "SITE_TITLE": "Sotto",
    "SITE_HEADER": "Sotto",
    "SITE_SYMBOL": "graphic_eq",
    "SITE_URL": None,
    "STYLES": ["/static/sotto/sotto.css"],
    "DASHBOARD_CALLBACK": "sotto_app.admin.review.home.home",
    "SIDEBAR": {"navigation": "sotto_app.admin.navigation.sidebar"},
}
