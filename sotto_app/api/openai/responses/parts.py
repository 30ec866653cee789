"""The content of a message, from this protocol's parts to chat's and back."""

from sotto_app.core import fields
from sotto_app.core.messages import Json

TEXTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
KINDS = (*TEXTS, "refusal", "input_image", "input_file", "input_audio")
FILE_SOURCES = ("file_data", "file_url", "file_id")


def read_parts(holder: Json, name: str, at: str) -> list[Json]:
    content = holder.get(name)
    if type(content) is str:
        return [{"type": "text", "text": content}]
    if type(content) is not list:
        raise fields.invalid(at + name, "must be a string or a list of parts")
    places = (f"{at}{name}[{index}]" for index in range(len(content)))
    return [_read(fields.entry(p, to), f"{to}.") for p, to in zip(content, places, strict=True)]


def texts_of(parts: list[Json]) -> list[str]:
    return [part["text"] for part in parts if part["type"] == "text"]


def as_content(parts: list[Json]) -> str | list[Json]:
    """Text alone becomes a string, since many servers and chat templates take nothing else."""
    texts = texts_of(parts)
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _read(part: Json, at: str) -> Json:
    fields.required(part, "type", str, at)
    match fields.one_of(part, "type", KINDS, at):
        case "input_image":
            return _image(part, at)
        case "input_file":
            return _file(part, at)
        case "input_audio":
            audio = fields.required(part, "input_audio", dict, at)
            return {"type": "input_audio", "input_audio": audio}
        case kind:
            text = fields.required(part, "refusal" if kind == "refusal" else "text", str, at)
            return {"type": "text", "text": text}


def _image(part: Json, at: str) -> Json:
    if part.get("file_id") and not part.get("image_url"):
        raise fields.invalid(f"{at}file_id", "cannot be used: Sotto keeps no files. Send image_url")
    image = {"url": fields.required(part, "image_url", str, at)}
    if (detail := fields.optional(part, "detail", str, at)) not in (None, "auto"):
        image["detail"] = detail
    return {"type": "image_url", "image_url": image}


def _file(part: Json, at: str) -> Json:
    given = {name: fields.optional(part, name, str, at) for name in ("filename", *FILE_SOURCES)}
    if not any(given[name] for name in FILE_SOURCES):
        raise fields.invalid(at[:-1], f"must have one of: {', '.join(FILE_SOURCES)}")
    return {"type": "file", "file": {name: value for name, value in given.items() if value}}


def as_input_parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "input_text", "text": content}]
    return [_as_input_part(part) for part in content]


def _as_input_part(part: Json) -> Json:
    match part:
        case {"type": "text"}:
            return part | {"type": "input_text"}
        case {"type": "image_url", "image_url": image}:
            detail = image.get("detail", "auto")
            return {"type": "input_image", "image_url": image["url"], "detail": detail}
        case {"type": "file", "file": file}:
            return {"type": "input_file", **file}
    return part
