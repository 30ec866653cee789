"""Converting the `model_list` of a LiteLLM configuration to upstreams and models."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

from django.utils.text import slugify

from sotto_app.core.messages import Json
from sotto_app.models import Upstream
from sotto_app.services.operations.config_file import ConfigError, require_mapping

# By LiteLLM's prefix: the usual URL, the key's usual variable, and the provider if no URL shows it.
PROVIDERS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY", ""),
    "azure": ("os.environ/AZURE_API_BASE", "AZURE_API_KEY", "azure"),
    "anthropic": ("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY", "anthropic"),
    "gemini": ("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY", ""),
    "deepseek": ("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY", ""),
    "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY", ""),
    "mistral": ("https://api.mistral.ai/v1", "MISTRAL_API_KEY", ""),
    "openrouter": ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", ""),
    "together_ai": ("https://api.together.xyz/v1", "TOGETHERAI_API_KEY", ""),
    "xai": ("https://api.x.ai/v1", "XAI_API_KEY", ""),
    "ollama": ("http://localhost:11434", "", "ollama"),
    "ollama_chat": ("http://localhost:11434", "", "ollama"),
    "hosted_vllm": ("os.environ/HOSTED_VLLM_API_BASE", "", "vllm"),
    "lm_studio": ("os.environ/LM_STUDIO_API_BASE", "", "lmstudio"),
}
PRICES = {
    "input_cost_per_token": "input_price",
    "output_cost_per_token": "output_price",
    "cache_read_input_token_cost": "cached_input_price",
    "cache_creation_input_token_cost": "cache_write_price",
}
FROM_ENVIRONMENT = "os.environ/"


class _NotCarried(Exception):
    """A deployment that Sotto has no way to serve."""


def convert_model_list(document: Json) -> tuple[Json, list[str]]:
    """Return Sotto's form of the configuration, and a note on each thing that it leaves out."""
    if not isinstance(document["model_list"], list):
        raise ConfigError("model_list: Give a list, with a dash before each model_name.")
    converted: Json = {"upstreams": {}, "models": {}}
    left_out = []
    for number, deployment in enumerate(document["model_list"], 1):
        try:
            name = require_mapping(deployment).get("model_name")
            if not isinstance(name, str):
                raise ConfigError("It needs a model_name. Put a number in quotes.")
            if unused := _add_deployment(converted, name, deployment):
                left_out.append(f"{name}: {', '.join(unused)}")
        except _NotCarried as reason:
            left_out.append(f"{name}: the whole deployment, since {reason}")
        except ConfigError as error:
            raise ConfigError(f"model_list: entry {number}: {error}") from None
    others = {title: value for title, value in document.items() if title != "model_list"}
    for title, settings in others.items():
        if isinstance(settings, dict):
            _add_fallbacks(converted["models"], settings)
            left_out += [f"{title}: {name}" for name in settings]
        else:
            left_out.append(title)
    return converted, [f"Not carried over: {each}" for each in left_out]


def _add_deployment(converted: Json, name: str, deployment: Json) -> list[str]:
    """Add a route to the model, and return the names of the settings that were not used."""
    given = require_mapping(deployment.get("model_info"))
    given = given | require_mapping(deployment.get("litellm_params"))
    prefix, upstream_model = _split_model(given)
    if "*" in name + upstream_model:
        raise _NotCarried("it has a wildcard. UPSTREAM_BASE_URL serves any model name")
    if (mode := given.pop("mode", "chat")) not in ("chat", "responses", "embedding"):
        raise _NotCarried(f"Sotto does not serve the mode {mode}")
    route = {"upstream": _add_upstream(converted["upstreams"], prefix, given)}
    route |= {"upstream_model": upstream_model, "weight": given.pop("weight", None)}
    model = converted["models"].setdefault(name, {"routes": []})
    model["routes"].append(route | {"fallback": max(0, int(_pop_number(given, "order", 1)) - 1)})
    settings = {"context_tokens": ("max_input_tokens", 1.0)}
    settings |= {field: (cost, 1e6) for cost, field in PRICES.items()}
    for field, (source, factor) in settings.items():
        if source in given:
            value = round(_pop_number(given, source, 0) * factor, 9)
            value = int(value) if value.is_integer() else value
            if (
                model.setdefault(field, value) != value
            ):  # Sotto has one for all of a model's routes.
                given[source] = value
    return [*given, *sorted(deployment.keys() - {"model_name", "litellm_params", "model_info"})]


def _split_model(given: Json) -> tuple[str, str]:
    if not (model := _read_setting(given.pop("model", None))):
        raise ConfigError("It needs litellm_params with a model.")
    if provider := given.pop("custom_llm_provider", None):
        model = f"{provider}/{model.removeprefix(f'{provider}/')}"
    elif re.match(r"gpt-|chatgpt-|o\d|text-embedding-", model):
        model = f"openai/{model}"
    elif model.startswith("claude-"):
        model = f"anthropic/{model}"
    prefix, _, rest = model.partition("/")
    if prefix not in PROVIDERS or not rest:
        raise _NotCarried(f"Sotto has no provider for {prefix}")
    return prefix, rest


def _add_upstream(upstreams: Json, prefix: str, given: Json) -> str:
    """Return the name of the deployment's upstream, which deployments that are alike share."""
    usual_url, variable, provider = PROVIDERS[prefix]
    own_url = given.pop("api_base", None)
    url = _read_setting(own_url or usual_url).rstrip("/")
    if provider in ("ollama", "anthropic") and not url.endswith("/v1"):
        url = url.removesuffix("/v1/messages") + "/v1"
    if prefix == "azure" and (version := given.pop("api_version", None)):
        url += f"?api-version={_read_setting(version)}"
    key = given.pop("api_key", None)
    # The usual key goes only to its own provider, unless the file says otherwise.
    if key is None and variable and (not own_url or prefix == "azure"):
        key = FROM_ENVIRONMENT + variable
    upstream = {
        "base_url": url,
        "provider": provider,
        "api_key": re.sub(r"^os\.environ/(\w+)$", r"${\1}", str(key or "")),
        "timeout_seconds": given.pop("timeout", None),
        "retries": given.pop("num_retries", given.pop("max_retries", None)),
    }
    stem = slugify(prefix if not own_url else re.sub("[.:]", "-", urlsplit(url).netloc))
    name, number = stem[:56] or prefix, 1
    while upstreams.get(name, upstream) != upstream or _is_taken(name, url):
        number += 1
        name = f"{stem[:56]}-{number}"
    upstreams[name] = upstream
    return name


def _is_taken(name: str, url: str) -> bool:
    return Upstream.objects.filter(name=name).exclude(base_url=url).exists()


def _add_fallbacks(models: Json, settings: Json) -> None:
    """Add the routes of each model's fallbacks after its own. Leave the rules that do not fit."""
    if not isinstance(settings.get("fallbacks"), list):
        return
    own = {name: list(model["routes"]) for name, model in models.items()}
    unused = []
    for rule in settings.pop("fallbacks"):
        for name, others in require_mapping(rule).items():
            if not isinstance(others, list) or not {name, *map(str, others)} <= own.keys():
                unused.append(name)
                continue
            for other in others:
                routes = models[name]["routes"]
                after = max(route["fallback"] for route in routes) + 1
                routes += [each | {"fallback": each["fallback"] + after} for each in own[other]]
    if unused:
        settings[f"the fallbacks of {', '.join(unused)}"] = None


def _read_setting(value: Any) -> str:
    text = str(value or "")
    if not text.startswith(FROM_ENVIRONMENT):
        return text
    name = text.removeprefix(FROM_ENVIRONMENT)
    if not os.environ.get(name):
        raise ConfigError(f"The environment variable {name} is not set.")
    return os.environ[name].strip()


def _pop_number(given: Json, name: str, default: float) -> float:
    try:
        number = float(given.pop(name, default))
    except (TypeError, ValueError):
        number = -1
    if not 0 <= number < 2**31:
        raise ConfigError(f"{name} must be a number, 0 or more.")
    return number
