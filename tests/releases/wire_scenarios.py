"""The scenarios whose bytes `wire.txt.gz` holds. Each takes a `wire.Session`.

Background runs use the default upstream, since a worker needs up to a second to see a new one.
"""

import json
from functools import partial

from tests.releases.wire import CITY
from tests.support.client import user
from tests.support.upstream import Raw, Say, call, chunk, refuse

SCENARIOS = {}

ANSWER = Say("<thinking>Hm.</thinking>Four.")
FUNCTION = {"name": "lookup", "description": "Look it up.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
JSON_SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
LOOKUP_RESULT = {"role": "tool", "tool_call_id": "call_lookup", "content": "Cold."}
SYSTEM = {"role": "system", "content": "Be brief."}
USAGE = {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def whole_and_streamed(function):
    SCENARIOS[f"{function.__name__}-whole"] = partial(function, stream=False)
    SCENARIOS[f"{function.__name__}-streamed"] = partial(function, stream=True)
    return function


def use(name, id=None, /, **arguments):
    return Say("<thinking>A tool.</thinking>", tool_calls=[call(name, id, **arguments)])


def assistant(content=None, *calls):
    if calls:
        return {"role": "assistant", "content": content, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content}


def read_response_id(session):
    return f"resp_{session.run_id.replace('-', '')}"


def reply_by_responses_api(body, calls_tool):
    summary = [{"type": "summary_text", "text": "Hm."}]
    items = [{"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "sealed"}]
    events = [{"type": "response.reasoning_summary_text.delta", "delta": "Hm."}]
    if calls_tool:
        function = call(body["tools"][0]["name"], city="Oslo")
        items.append({"type": "function_call", "call_id": function["id"], **function["function"]})
    else:
        items.append({"type": "message", "content": [{"type": "output_text", "text": "Four."}]})
        events.append({"type": "response.output_text.delta", "delta": "Four."})
    usage = {"input_tokens": 9, "output_tokens": 7}
    usage["input_tokens_details"] = {"cached_tokens": 4}
    usage["output_tokens_details"] = {"reasoning_tokens": 5}
    response = {"status": "completed", "output": items, "usage": usage}
    if not body.get("stream"):
        return Raw(response)
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    return Raw(events=[*events, {"type": "response.completed", "response": response}])


def act_as_model(body, reasoning=None, call_fields=None):
    """Call the first tool until it has answered. `reasoning` holds the native reasoning fields."""
    history = json.dumps(body.get("messages") or body["input"])
    has_result = "tool_call_id" in history or "function_call_output" in history
    calls_tool = "tools" in body and body.get("tool_choice") != "none" and not has_result
    if "input" in body:
        return reply_by_responses_api(body, calls_tool)
    thinking = "<thinking>Hm.</thinking>" if "<thinking>" in history else ""
    if calls_tool:
        made = call(body["tools"][0]["function"]["name"], city="Oslo") | (call_fields or {})
        return Say(thinking, **reasoning or {}, tool_calls=[made])
    answer = '{"city": "Oslo"}' if "JSON" in history or "response_format" in body else "Four. END 4"
    return Say(thinking + answer, **reasoning or {})


# Providers

CONTENT = {"reasoning_content": "Hm."}
REASONING = {"reasoning": "Hm."}
DETAILS = {"reasoning_details": [{"type": "reasoning.text", "text": "Hm.", "signature": "signed"}]}
SIGNED_CALL = {"extra_content": {"google": {"thought_signature": "signed"}}}
PROVIDER_MODELS = [
    ("generic", "llama3.1", None),
    ("generic", "gpt-oss-20b", REASONING),
    ("openai", "gpt-4o", None),
    ("openai", "o3", None),
    ("openai", "gpt-5.4", None),
    ("openai", "gpt-5-pro", None),
    ("azure", "gpt-5", None),
    ("vllm", "Qwen/Qwen3-32B", CONTENT),
    ("ollama", "qwen3", REASONING),
    ("llamacpp", "qwq", CONTENT),
    ("lmstudio", "deepseek-r1", CONTENT),
    ("deepseek", "deepseek-chat", CONTENT),
    ("groq", "qwen3-32b", REASONING),
    ("groq", "gpt-oss-120b", REASONING),
    ("openrouter", "anthropic/claude-sonnet-4", REASONING | DETAILS),
    ("mistral", "mistral-small-latest", CONTENT),
    ("gemini", "gemini-2.5-flash", CONTENT),
    ("gemini", "gemini-3-pro", CONTENT),
    ("gemini", "gemma-3-27b", None),
]


def try_provider(s, name, provider, upstream_model, reasoning):
    model = s.add_model(name, provider, upstream_model, input_price=1, output_price=2)
    signature = SIGNED_CALL if provider == "gemini" else None
    s.will(partial(act_as_model, reasoning=reasoning, call_fields=signature))
    sampling = {"temperature": 0.5, "top_p": 0.9, "seed": 7, "user": "dana", "top_k": 3}
    history = [SYSTEM, user("Hi."), assistant("Hello."), SYSTEM, user("Sum?")]
    s.chat(history, model, stream=True, stop=["END"], max_tokens=100, **sampling)
    s.chat(model=model, reasoning_effort="max", max_completion_tokens=500)
    s.chat(model=model, reasoning_effort="none", **sampling)
    s.chat(model=model, thinking={"budget_tokens": 2000})
    s.chat(model=model, reasoning_effort="minimal", response_format=JSON_SCHEMA)
    s.chat("Look.", model, tools=CHAT_TOOLS, tool_choice="required")
    history = [user("Look."), assistant(None, call("lookup", city="Oslo")), LOOKUP_RESULT]
    s.chat(history, model, tools=CHAT_TOOLS)
    s.chat([user("Never seen."), *history[1:]], model, tools=CHAT_TOOLS)
    s.respond("Weather?", model, stream=True, server_tools=["weather"])
    s.respond("And now?", model, previous_response_id=read_response_id(s))


for _provider, _model, _reasoning in PROVIDER_MODELS:
    _name = f"{_provider}-{_model.rpartition('/')[2].lower().replace('.', '-')}"
    SCENARIOS[f"provider-{_name}"] = partial(
        try_provider, name=_name, provider=_provider, upstream_model=_model, reasoning=_reasoning
    )


@scenario
def azure_urls(s):
    s.will(act_as_model)
    paths = ["", "?api-version=2025-04-01", "/openai/deployments/my%20model?api-version=2025-04-01"]
    for number, path in enumerate(paths):
        s.chat(model=s.add_model(f"azure-chat-{number}", "azure", "gpt-4o", path))
        s.chat(model=s.add_model(f"azure-responses-{number}", "azure", "gpt-5-codex", path))


@scenario
def profile_overrides(s):
    profile = {"strategy": "visible_native", "effort_field": "reasoning.level"}
    profile |= {"efforts": {"max": "high"}, "refused": ["seed"], "renamed": {"top_k": "k"}}
    model = s.add_model("overridden", profile=profile, thinking={"effort": "max"})
    s.will(Say("Four.", **CONTENT))
    s.chat(model=model, seed=1, top_k=2)
    s.will(Say("Hm.</think>Four."))
    s.chat(model=s.add_model("opened", profile={"opens_block": True}), stream=True)
    s.chat()
    parts = [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"type": "text", "text": "4"}]
    s.will(Say(parts))
    s.chat(model=s.add_model("parts", "mistral", "magistral"))


# Thinking


@whole_and_streamed
def strategies(s, stream):
    for strategy in ("prompted", "staged", "visible_native", "hidden_native"):
        model = s.add_model(f"{strategy}-{stream}", "vllm", "any", strategy=strategy)
        s.will(partial(act_as_model, reasoning=CONTENT if strategy == "visible_native" else None))
        s.chat(model=model, stream=stream, stream_options={"include_usage": True})
        s.respond(model=model, stream=stream, instructions="Be brief.")
        s.chat(model=model, stream=stream, server_tools=["weather"])
    for mode in ("off", "native", "prompted", "staged"):
        s.chat(model=model, stream=stream, thinking={"mode": mode})
    s.will(ANSWER)
    s.chat(stream=stream, thinking={"type": "disabled"})


@scenario
def efforts(s):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        s.chat(reasoning_effort=effort, max_tokens=100)
    s.respond(reasoning={"effort": "high", "summary": "auto"})


@whole_and_streamed
def answer_limits(s, stream):
    s.will(Say("<thinking>One END two three.</thinking>Five six END " + "seven " * 60))
    s.chat(stream=stream, stop="END")
    s.chat(stream=stream, max_tokens=33)
    s.chat(stream=stream, max_tokens=2)
    s.chat(stream=stream, max_completion_tokens=2)
    s.chat(stream=stream, thinking={"budget_tokens": 3}, stop=["six"])
    s.respond(stream=stream, max_output_tokens=16)
    s.will(act_as_model)
    s.chat(stream=stream, response_format={"type": "json_object"})
    text = {"format": {"type": "json_schema", "name": "place", "schema": CITY}, "verbosity": "low"}
    s.respond(stream=stream, text=text)
    s.will(Say("<think>Only thinking"), Say("Four."))
    s.chat(stream=stream)


@whole_and_streamed
def choices_and_samples(s, stream):
    s.chat(stream=stream, n=2, parallel=True)
    s.chat(stream=stream, n=2, seed=1, thinking={"mode": "staged"}, parallel=True)
    five = Say("<thinking>Oh.</thinking>Five.")
    s.will(lambda body: five if body["seed"] == 1 else ANSWER)
    s.chat(stream=stream, seed=1, thinking={"samples": 3}, parallel=True)
    s.will(lambda body: Say("2") if "Candidate" in str(body) else [five, ANSWER][body["seed"]])
    s.respond(stream=stream, seed=0, thinking={"samples": 2}, parallel=True)
    s.will(act_as_model)
    s.chat(stream=stream, thinking={"samples": 2}, server_tools=["weather"], parallel=True)


@whole_and_streamed
def reply_extras(s, stream):
    logprobs = {"content": [{"token": "Four", "logprob": -0.5, "bytes": None, "top_logprobs": []}]}
    note = {"type": "url_citation", "url_citation": {"url": "https://example.com/", "title": "A"}}
    envelope = {"system_fingerprint": "fp_1", "service_tier": "flex", "usage": USAGE}
    for message, finish in [
        ({"content": "Four", "annotations": [note]}, "stop"),
        ({"content": None, "refusal": "I cannot."}, "stop"),
        ({"content": "Fo"}, "content_filter"),
    ]:
        choice = {"index": 0, "logprobs": logprobs, "finish_reason": finish}
        if stream:
            s.will(Raw(events=[{"choices": [choice | {"delta": message}], **envelope}, "[DONE]"]))
        else:
            s.will(Raw({"choices": [choice | {"message": message}], **envelope}))
        s.chat(stream=stream, logprobs=True)
        s.respond(stream=stream, include=["message.output_text.logprobs"], top_logprobs=1)


@scenario
def kinds_of_input(s):
    image = "data:image/png;base64,AAAA"
    s.will(Say("<thinking>Tromsø \u2028</thinking>雪 🙂"))
    parts = [
        {"type": "text", "text": "Å 🙂 \0"},
        {"type": "image_url", "image_url": {"url": image}},
    ]
    developer = {"role": "developer", "content": "Be brief."}
    s.chat([developer, user(parts)], metadata={"plan": "pro"}, unknown_field={"a": [1.5, None]})
    parts = [{"type": "input_text", "text": "See."}, {"type": "input_image", "image_url": image}]
    parts.append({"type": "input_file", "filename": "a.pdf", "file_data": "AAAA"})
    s.respond([developer, user(parts)], metadata={"plan": "pro"}, unknown_field=1, temperature=0)
    s.send("GET", f"/v1/responses/{read_response_id(s)}/input_items")
    s.will(act_as_model)
    pro = s.add_model("sees", "openai", "gpt-5-pro")
    s.respond([developer, user(parts)], pro, max_output_tokens=99)


@whole_and_streamed
def skills(s, stream):
    history = [SYSTEM, user("A haiku, please.")]
    s.chat(history, stream=stream)
    history += [assistant("Four."), user("Now a sonnet.")]
    s.chat(history, stream=stream)
    s.chat([*history, assistant("Four."), user("Thanks.")], stream=stream)
    s.chat(history, s.add_model(f"late-{stream}", "openai", "gpt-4o"), stream=stream)
    s.chat("A haiku.", skills=[], stream=stream)
    s.respond(skills=["sonnet@1"], stream=stream, thinking={"mode": "staged"})
    model = s.add_model(f"poet-{stream}", skills=["haiku"], tools=["clock"], skill_tools=True)
    s.chat(model=model, stream=stream)


# Tools


@whole_and_streamed
def client_tools(s, stream):
    calls = [call("lookup", city="Oslo"), call("lookup", "call_2", city="Rome")]
    s.will(Say("<thinking>Both.</thinking>Wait.", tool_calls=calls), ANSWER)
    s.chat("Look.", stream=stream, tools=CHAT_TOOLS, parallel_tool_calls=True)
    results = [LOOKUP_RESULT, LOOKUP_RESULT | {"tool_call_id": "call_2"}]
    s.chat([user("Look."), assistant("Wait.", *calls), *results], stream=stream, tools=CHAT_TOOLS)
    s.will(use("lookup", city="Oslo"), ANSWER)
    forced = {"type": "function", "name": "lookup"}
    s.respond("Find.", stream=stream, tools=RESPONSES_TOOLS, tool_choice=forced)
    first = read_response_id(s)
    output = {"type": "function_call_output", "call_id": "call_lookup", "output": "Cold."}
    s.respond([output], stream=stream, tools=RESPONSES_TOOLS, previous_response_id=first)
    items = s.send("GET", f"/v1/responses/{first}").json()["output"]
    s.respond([user("Find."), *items, output], stream=stream, tools=RESPONSES_TOOLS)
    references = [{"type": "item_reference", "id": item["id"]} for item in items]
    s.respond([user("Find."), *references, output], stream=stream, tools=RESPONSES_TOOLS)


@whole_and_streamed
def custom_and_namespaced_tools(s, stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
    tools = [{"type": "custom", "name": "patch", "description": "Edit.", "format": grammar}]
    tools.append({"type": "namespace", "name": "crm", "description": "", "tools": RESPONSES_TOOLS})

    def call_both(body):
        custom, inner = (tool["function"]["name"] for tool in body["tools"])
        return Say(tool_calls=[call(custom, "call_1", input="abc"), call(inner, "call_2")])

    s.will(call_both, ANSWER)
    s.respond(stream=stream, tools=tools)
    first = read_response_id(s)
    s.send("GET", f"/v1/responses/{first}")
    outputs = [{"type": "custom_tool_call_output", "call_id": "call_1", "output": "Done."}]
    outputs.append({"type": "function_call_output", "call_id": "call_2", "output": "Cold."})
    s.respond(outputs, stream=stream, tools=tools, previous_response_id=first)


@whole_and_streamed
def prompted_tools(s, stream):
    model = s.add_model(f"no-tools-{stream}", profile={"tools": "prompted"})
    weather = Say('{"tool": "weather", "arguments": {"city": "Oslo"}}')
    s.will(Say("Hm."), weather, Say("So."), Say('{"answer": "Cold."}'))
    s.chat(model=model, stream=stream, server_tools=["weather"])
    s.will(Say('{"tool": "lookup", "arguments": {"city": "Oslo"}}'))
    s.chat(model=model, stream=stream, tools=CHAT_TOOLS, reasoning_effort="none")
    s.will(weather, weather, Say('{"answer": "Cold."}'))
    s.chat(model=model, stream=stream, server_tools=["weather"], reasoning_effort="none")


@whole_and_streamed
def server_tools(s, stream):
    s.will(use("weather", city="Oslo"), use("clock"), ANSWER)
    s.chat("Coat?", stream=stream, server_tools=["weather", "clock"])
    history = [user("Coat?"), assistant("Four."), user("Sure?")]
    s.chat(history, stream=stream, server_tools=["weather", "clock"])
    s.chat(history, stream=stream, user="someone else")
    both = [call("weather", city="Oslo"), call("lookup", city="Oslo")]
    s.will(Say("<thinking>Both.</thinking>", tool_calls=both), ANSWER)
    offer = {"stream": stream, "server_tools": ["weather"], "tools": CHAT_TOOLS}
    s.chat("Mixed.", **offer)
    s.chat([user("Mixed."), assistant(None, both[1]), LOOKUP_RESULT], **offer)
    s.will(Say("<thinking>Hm.</thinking>One moment.", tool_calls=both[:1]), ANSWER)
    s.respond(stream=stream, server_tools=["weather"])


@scenario
def tool_failures(s):
    slip = call("weather") | {"function": {"name": "weather", "arguments": "{'city': 'Oslo'"}}
    cut_off = Say(tool_calls=[call("clock")], finish="length")
    slips = [use("weather", city=4), Say(tool_calls=[slip]), cut_off]
    s.will(use("broken"), use("unheard_of"), *slips, ANSWER)
    s.chat(server_tools=["weather", "broken", "clock"])


@scenario
def round_limits(s):
    def insist(body):
        return ANSWER if "No more tools" in json.dumps(body) else use("weather", city="Oslo")

    s.will(insist)
    s.chat(server_tools=["weather"], thinking={"max_tool_iterations": 2})
    s.respond(server_tools=["weather"], max_tool_calls=1)
    s.chat(server_tools=["weather"])
    rounds = [use("archive", f"call_{page}", city=page) for page in "abc"]
    s.will(*rounds, ANSWER)
    s.chat(model=s.add_model("small", context_tokens=300), server_tools=["archive"])
    s.will(*rounds[:2], refuse("The context length is exceeded."), ANSWER)
    s.chat(server_tools=["archive"])


@whole_and_streamed
def approvals(s, stream):
    chat, respond = partial(s.chat, stream=stream), partial(s.respond, stream=stream)
    for start, decision, fields in [
        (chat, "approve", {"arguments": {"city": "Rome"}, "note": "Rome."}),
        (respond, "reject", {"note": "No."}),
        (partial(s.respond, background=True), "approve", {}),
        (respond, "cancel", {}),
    ]:
        s.will(use("refund", city="Oslo"), ANSWER)
        start(server_tools=["refund"])
        s.send("GET", f"/v1/responses/{read_response_id(s)}")
        s.send("POST", f"/api/runs/{s.run_id}/{decision}/", fields, client=s.admin)
        s.note_run()
        s.send("GET", f"/v1/responses/{read_response_id(s)}")


# Stored runs


@scenario
def stored_responses(s):
    s.respond([user("One."), assistant("Two."), user("Three.")], instructions="Be brief.")
    path = f"/v1/responses/{read_response_id(s)}"
    for tail in ("", "?stream=true", "/input_items", "/input_items?order=asc&limit=2"):
        s.send("GET", path + tail)
    s.respond("Four?", previous_response_id=read_response_id(s))
    s.send("GET", f"/v1/responses/{read_response_id(s)}/input_items")
    s.send("POST", f"{path}/cancel")
    s.send("DELETE", path)
    s.send("GET", path)
    s.respond(store=False)
    s.send("GET", f"/v1/responses/{read_response_id(s)}")


@scenario
def background_responses(s):
    for replies, fields in [
        ([use("weather", city="Oslo"), use("broken"), ANSWER], {}),
        ([use("lookup", city="Oslo")], {"tools": RESPONSES_TOOLS}),
        ([Say("Hm."), Say("Four.")], {"thinking": {"mode": "staged"}}),
        ([Say("word " * 40)], {"max_output_tokens": 16, "reasoning": {"effort": "none"}}),
        ([refuse("Bad request.")], {}),
    ]:
        s.will(*replies)
        s.respond(background=True, server_tools=["weather", "broken"], **fields)
        for query in ("", "?stream=true", "?stream=true&starting_after=4"):
            s.send("GET", f"/v1/responses/{read_response_id(s)}{query}")
    s.will(use("weather", city="Oslo"), ANSWER)
    s.respond(background=True, stream=True, server_tools=["weather"])


@scenario
def idempotency_keys(s):
    for number, start in enumerate((s.chat, s.respond)):
        once = {"headers": {"Idempotency-Key": f"key-{number}"}, "server_tools": ["weather"]}
        s.will(use("weather", city="Oslo"), ANSWER)
        start(**once)
        start(**once)
        start(stream=True, **once)
        start("Another question.", **once)
    once = {"headers": {"Idempotency-Key": "failed"}}
    s.will(refuse("Bad request."), use("lookup", city="Oslo"))
    for _ in range(3):
        s.chat(tools=CHAT_TOOLS, **once)


@scenario
def forks(s):
    s.will(act_as_model)
    s.chat("A haiku on the weather.", server_tools=["weather"])
    first, steps = s.run_id, s.note_run()
    changes = [{"position": step["position"]} for step in steps[1:]]
    changes.append({"position": 0, "effort": "high", "skills": ["sonnet@1"], "message": "Rain?"})
    changes.append({"position": 0, "model": "qwq", "messages": [user("Snow?")], "skills": "auto"})
    for change in changes:
        s.note_run(s.send("POST", f"/api/runs/{first}/fork/", change).json()["id"])
    s.send("POST", f"/api/runs/{first}/fork/", {"position": 99})


@whole_and_streamed
def hidden_reasoning(s, stream):
    s.use_new_key(hide_reasoning=True)
    s.will(partial(act_as_model, reasoning=REASONING | DETAILS))
    model = s.add_model(f"hidden-{stream}", "openrouter", "anthropic/claude-sonnet-4")
    s.chat("Look.", model, stream=stream, tools=CHAT_TOOLS, skills=["haiku"])
    history = [user("Look."), assistant(None, call("lookup", city="Oslo")), LOOKUP_RESULT]
    s.chat(history, model, stream=stream, tools=CHAT_TOOLS)
    s.respond(model=model, stream=stream, server_tools=["weather"])
    s.respond(background=True, server_tools=["weather"])
    s.send("GET", f"/v1/responses/{read_response_id(s)}?stream={json.dumps(stream)}")
    s.note_run(client=s.admin)


@whole_and_streamed
def keeping_no_text(s, stream):
    s.use_new_key(keep_no_text=True)
    s.will(act_as_model)
    offer = {"stream": stream, "server_tools": ["weather"], "skills": ["haiku"]}
    for _ in range(2):
        s.chat("Coat?", headers={"Idempotency-Key": "once"}, **offer)
    s.chat([user("Coat?"), assistant("Four. END 4"), user("Sure?")], **offer)
    s.respond(**offer)
    s.respond(previous_response_id=read_response_id(s))
    s.respond(background=True, server_tools=["weather"])
    s.send("GET", f"/v1/responses/{read_response_id(s)}?stream={json.dumps(stream)}")
    s.will(refuse("The secret is bad."))
    s.chat(stream=stream)


# Failures


@scenario
def mended_refusals(s):
    for number, complaint in enumerate(
        [
            "Unknown field: chat_template_kwargs",
            "Unknown field: reasoning_effort",
            "Use 'max_completion_tokens' instead.",
            "max_tokens is too large.",
            "System role not supported",
            "stream_options is unknown",
            "reasoning_content is not allowed",
        ]
    ):
        calling = Say(**CONTENT, tool_calls=[call("clock")])
        s.will(calling, refuse(complaint), Say("Four.", **CONTENT))
        model = s.add_model(f"fussy-{number}", "vllm", "qwen3")
        s.chat([SYSTEM, user("Look.")], model, stream=True, max_tokens=100, server_tools=["clock"])


@whole_and_streamed
def fallbacks_and_retries(s, stream):
    first, second = f"first-{stream}", f"second-{stream}"
    s.add_upstream(first, "deepseek")
    s.add_upstream(second, retries=1)
    routes = [{"upstream": first}, {"upstream": second, "upstream_model": "other", "fallback": 1}]
    model = s.create("models", name=f"spare-{stream}", routes=routes)["name"]
    s.will(refuse("Down.", 503), refuse("Busy.", 429), ANSWER)
    s.chat(model=model, stream=stream)


@whole_and_streamed
def upstream_errors(s, stream):
    model = s.add_model(f"failing-{stream}")
    for reply in [
        refuse("Bad temperature.", param="temperature", code="bad", type="invalid_request_error"),
        refuse(f"The key key-of-{model} is wrong.", 401),
        refuse("No such model.", 404),
        refuse("Slow down.", 429, {"Retry-After": "30"}),
        refuse("No credit.", 429, code="insufficient_quota"),
        Raw(b"<html>Bad gateway</html>", status=502),
        Raw(b"not JSON"),
        Raw({"error": {"message": "An error with status 200."}}),
        Raw({"choices": []}),
    ]:
        s.will(reply)
        s.chat(model=model, stream=stream)
        s.respond(model=model, stream=stream)


@scenario
def broken_streams(s):
    model = s.add_model("breaking")
    begun = [chunk({"content": "<thinking>Hm.</thinking>Fo"})]
    half_call = chunk({"tool_calls": [{"index": 0, "function": {"name": "a", "arguments": '{"'}}]})
    for events in [begun, [*begun, "[DONE]"], [*begun, half_call], []]:
        s.will(Raw(events=events))
        s.chat(model=model, stream=True)
        s.respond(model=model, stream=True)
    for last in ({"error": {"message": "Overloaded."}}, chunk({}, "error")):
        for start in (s.chat, s.respond):
            s.will_stream_in_two_parts(begun, [last], awaited='"Fo"')
            start(model=model, stream=True)


@scenario
def streams_in_parts(s):
    for start in (s.chat, s.respond):
        for first, second, awaited in [
            ("<thinking>Hm.</thi", "nking>Four.", '"Hm."'),
            ("<thinking>Hm.</thinking>Four.EN", "D 4", '"Four."'),
        ]:
            rest = [chunk({"content": second}, "stop"), {"choices": [], "usage": USAGE}, "[DONE]"]
            s.will_stream_in_two_parts([chunk({"content": first})], rest, awaited)
            start(stream=True, stop="END")


@scenario
def refused_requests(s):
    for fields in [
        {"messages": []},
        {"messages": [{"role": "nobody", "content": "Hi."}]},
        {"model": ""},
        {"thinking": {"effort": "great"}},
        {"thinking": {"efort": "low"}},
        {"thinking": {"samples": 2}, "n": 2},
        {"n": 2, "server_tools": ["weather"]},
        {"max_tokens": -1},
        {"stop": 4},
        {"tools": [{"type": "function"}]},
        {"skills": ["unheard-of"]},
        {"server_tools": ["unheard_of"]},
    ]:
        s.chat(**fields)
    for fields in [
        {"input": 4},
        {"input": [{"type": "unheard_of"}]},
        {"input": [{"type": "function_call_output", "call_id": "a", "output": "b"}]},
        {"tools": [{"type": "web_search"}]},
        {"conversation": "conv_1"},
        {"previous_response_id": "resp_1"},
        {"background": True, "store": False},
    ]:
        s.respond(**fields)
    s.send("POST", "/v1/chat/completions", b"{")
    s.send("GET", "/v1/chat/completions")
    s.send("GET", "/v1/unheard-of")
    s.chat(headers={"Authorization": "Bearer wrong"})
    s.use_new_key(allowed_models=["scripted"], allowed_tools=["clock"])
    s.chat(model="other")
    s.chat(server_tools=["weather"])


# Other routes, and the library


@scenario
def embeddings(s):
    vectors = {"object": "list", "data": [{"index": 0, "embedding": [0.5, -1.0]}], "model": "e"}
    s.will(Raw(vectors | {"usage": {"prompt_tokens": 2, "total_tokens": 2}}))
    azure = s.add_model("embedder", "azure", "text-embedding-3", "?api-version=2025-04-01")
    for model in ("scripted", azure):
        s.send("POST", "/v1/embeddings", {"model": model, "input": ["Å"], "dimensions": 2})
    s.will(refuse("Too long."))
    s.send("POST", "/v1/embeddings", {"model": azure, "input": "A"})
    s.send("GET", f"/v1/models/{azure}")


@scenario
def library(s):
    s.will(lambda body: act_as_model(body, None if body["model"] == "plain" else CONTENT))
    s.run_program("wire_library.py")
