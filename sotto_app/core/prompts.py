"""Everything that Sotto says to a model in its own voice.

A plan carries its prompts, so rewording one here never changes what a stored run sent.
"""

from dataclasses import dataclass, field

DEPTHS = {
    "minimal": "very brief, a line or two",
    "low": "brief, just the deciding points",
    "medium": "moderate, with the main steps and a check of the result",
    "high": "thorough, weighing other approaches and verifying the result",
    "xhigh": "very thorough, testing each step and trying to find your own mistakes",
    "max": "exhaustive, solving it a second way to confirm the first",
}


@dataclass(frozen=True, slots=True)
class Prompts:
    tags: str = (
        "Begin every reply by working the problem out inside <thinking></thinking> tags, also "
        "before you call a tool and after you get its result. The user does not see that part, so "
        "do not refer to it. Write your reply to the user after the closing tag.\n"
        "Keep your thinking {depth}."
    )
    # Sotto begins a reply with these, where the server takes a prefill.
    thinking_start: str = "<thinking>\n"
    depth: str = "I will keep this {depth}.\n"
    steps_start: str = "Let me work this out step by step.\n"
    summary_start: str = "The user wants"
    rules: str = "My reply must follow these rules:\n{rules}"
    thinking_end: str = "</thinking>"
    answer_start: str = "<answer>"
    answer_end: str = "</answer>"
    value_start: str = '<answer value="'
    value_end: str = '"'
    untagged_answer: str = "## Thinking\n{thinking}\n\n## Reply\n"
    skill: str = "## Skill: {name}\n{text}"
    # Told to give only the answer, a small model skips the notes unless it is given their start.
    think: str = (
        "Do not answer yet. Keep your thinking {depth}, and write it down. "
        'Begin with the words "Let me work this out step by step."'
    )
    answer: str = (
        "Your private notes so far:\n{notes}\n\n"
        "Now respond, without thinking aloud and without mentioning the notes."
    )
    wrap_up: str = (
        "No more tools can be called. Give your best answer from what you have, and say what "
        "you could not find out."
    )
    json: str = "Reply with JSON only."
    json_schema: str = "Reply with JSON only, following this schema: {schema}"
    tools: str = (
        "You can use these tools:\n{tools}\n\n"
        'To use one, reply with the JSON {{"tool": NAME, "arguments": ARGUMENTS}}. '
        'To answer the user, reply with the JSON {{"answer": ANSWER}}.'
    )
    must_call: str = "Reply by calling one of these tools: {names}."
    go_on: str = "Go on from where your last message ends, without repeating it."
    tool_result: str = "Result of the tool {name}: {result}"
    choose: str = (
        "Here are {count} candidate replies.\n\n{candidates}\n\n"
        "Which is the most correct? Reply with its number alone."
    )
    criticise: str = (
        "Here is a draft reply.\n\n{draft}\n\nCheck it against the request and against every "
        "instruction and skill above. List each rule that it breaks and each mistake. If there is "
        "none, reply with the word NONE alone."
    )
    revise: str = (
        "Here is a draft reply.\n\n{draft}\n\nThese faults were found in it.\n\n{critique}\n\n"
        "Write the reply again without them. Give only the reply, and do not mention the draft."
    )
    depths: dict[str, str] = field(default_factory=DEPTHS.copy)


PROMPTS = Prompts()
