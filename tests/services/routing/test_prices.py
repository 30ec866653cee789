"""Prices from the built-in table, and typed ones."""

import subprocess
import sys

import genai_prices
import pytest
from genai_prices.data import providers

from sotto_app.core.plan import Target
from sotto_app.core.providers import get_profile
from sotto_app.core.steps import Usage
from sotto_app.models import Model, Run
from sotto_app.services.routing.models import TABLE_PROVIDERS, find_prices
from tests.support.upstream import Raw


def look_up(provider, name, url="http://localhost/v1", **typed):
    return find_prices(Target("one", name, get_profile(provider, name)), url, typed)


def ask_table(seller, name, usage, tier=None):
    counts = genai_prices.Usage(
        input_tokens=usage.prompt,
        output_tokens=usage.completion,
        cache_read_tokens=usage.cached,
        cache_write_tokens=usage.cache_write,
    )
    context = {"service_tier": tier} if tier else None
    price = genai_prices.calc_price(counts, name, provider_id=seller, price_context=context)
    return pytest.approx(float(price.total_price))


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini", "mistral"])
def test_costs_equal_the_tables_own_for_every_model_tier_and_size(provider):
    seller = next(each for each in providers if each.id == TABLE_PROVIDERS[provider])
    priced = [(each.id, prices) for each in seller.models if (prices := look_up(provider, each.id))]
    assert len(priced) > 20
    for name, prices in priced:
        for tier in (None, "flex", "priority"):
            for prompt in (5000, 200_000, 300_000):
                usage = Usage(prompt, 700, cached=2000, cache_write=1000)
                expected = ask_table(seller.id, name, usage, tier)
                assert prices.compute_cost(usage, tier) == expected, (name, tier, prompt)


def test_a_seller_is_known_by_its_url_and_a_local_copy_has_no_price():
    assert look_up("generic", "grok-4", "https://api.x.ai/v1").input > 0
    assert look_up("generic", "gpt-4o", "https://llm.example.com/v1") is None
    assert look_up("ollama", "deepseek-r1:8b") is None
    assert look_up("openai", "no-such-model") is None


def test_a_typed_price_wins_and_the_table_fills_the_rest():
    listed, typed = look_up("openai", "gpt-5"), look_up("openai", "gpt-5", input=7)
    assert (typed.input, typed.output) == (7, listed.output)
    assert typed.compute_cost(Usage(10**6), "flex") == 7
    assert look_up("openai", "gpt-5", input=0, output=0).compute_cost(Usage(9, 9, cached=5)) == 0


def test_a_run_is_priced_by_the_tier_and_the_cache_use_in_its_reply(
    new_client, upstream, configure
):
    configure(UPSTREAM_PROVIDER="openai")
    details = {"cached_tokens": 400, "cache_write_tokens": 100}
    usage = {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": details}
    choice = {"message": {"content": "Yes."}, "finish_reason": "stop"}
    upstream.will(Raw({"choices": [choice], "usage": usage, "service_tier": "priority"}))
    client, counts = new_client(monthly_budget=50), Usage(1000, 50, cached=400, cache_write=100)
    run = Run.objects.get(pk=client.chat(model="gpt-4o").run_id)
    assert run.cost == ask_table("openai", "gpt-4o", counts, "priority")
    assert run.cost != ask_table("openai", "gpt-4o", counts)

    prices = {"input_price": 1, "cached_input_price": 2, "cache_write_price": 3, "output_price": 4}
    Model.objects.create(name="gpt-4o", **prices)
    run = Run.objects.get(pk=client.chat(model="gpt-4o").run_id)
    assert run.cost == pytest.approx((500 + 2 * 400 + 3 * 100 + 4 * 50) / 1e6)


def test_the_table_is_not_loaded_for_a_local_or_fully_priced_model():
    script = """
import sys, django
django.setup()
import sotto_site.asgi, sotto_site.urls
from sotto_app.services.routing.models import Target, find_prices, get_profile
for provider, typed in [("ollama", {}), ("generic", {}), ("openai", {"input": 1, "output": 2})]:
    find_prices(Target("one", "any", get_profile(provider, "any")), "http://localhost/v1", typed)
sys.exit("genai_prices" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
