"""Scripts for the upstream that behave like whole kinds of model."""

import json

from tests.support.upstream import Say, call


def model_that(*, reasons=None, tags=False, tools=False, schemas=False):
    """Return a script. `reasons` names the reasoning field, or is `unopened` for a bare end tag."""

    def script(body):
        asked_for_tags = "<thinking>" in str(body["messages"])
        schema = schemas and body.get("response_format", {}).get("json_schema", {}).get("name")
        text, fields = "It is a half.", {}
        if tools and "tools" in body:
            text, fields = "", {"tool_calls": [call("get_weather", city="Paris")]}
        elif schema == "reply":
            text = json.dumps({"tool": "get_weather", "arguments": {"city": "Paris"}})
        elif schema:
            text = json.dumps({"city": "Paris"})
        elif tags and asked_for_tags:
            text = f"<thinking>Hm.</thinking>{text}"
        elif reasons == "unopened":
            text = f"Hm.\n</think>\n{text}"
        if reasons and reasons != "unopened":
            fields = {reasons: "Hm.", **fields}
        return Say(text, **fields)

    return script
