"""Attached files, as a model gets them."""

import io
import zipfile

import docx
import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from sotto_app.models import Model, Skill, Tool
from sotto_app.services.skills import catalog, editing
from sotto_app.services.skills.catalog import UnreadableFile, extract_text
from tests.support.tools import add_tool
from tests.support.upstream import Say, call, refuse


def make_pdf(text, password=None):
    def to_names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, file, content = pypdf.PdfWriter(), io.BytesIO(), StreamObject()
    page = writer.add_blank_page(200, 200)
    font = to_names(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page[NameObject("/Resources")] = to_names(Font=to_names(F1=font))
    content.set_data(f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET".encode())
    page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file)
    return file.getvalue()


def make_word():
    document, file = docx.Document(), io.BytesIO()
    document.add_paragraph("Fees in Tromsø")
    item, price = document.add_table(1, 2).rows[0].cells
    item.text, price.text = "Return", "3 euros"
    document.save(file)
    return file.getvalue()


def make_zip(size):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", b" " * size)
    return file.getvalue()


PDF, WORD = make_pdf("Refund within 30 days"), make_word()


def add_skill(files, body="Follow the policy."):
    catalog.store_files(files.values())
    content = {"name": "refunds", "keywords": ["refund"], "body": body}
    editing.create(content | {"files": catalog.hash_files(files)}, editing.Author("", "api"))


def test_a_fired_skills_files_are_read_with_no_setting(new_client, upstream, stream):
    add_skill({"a.pdf": PDF, "b.docx": WORD, "c.txt": b"\xef\xbb\xbfPlain", "d.png": b"\x89PNG"})
    paths = ("a.pdf", "b.docx", "c.txt")
    calls = [call("read_skill_file", path, skill="refunds", path=path) for path in paths]
    upstream.will(Say(tool_calls=calls), Say("Done."))
    assert new_client().chat("A refund, please", stream=stream).content == "Done."
    [tool] = upstream.bodies[0]["tools"]
    assert tool["function"]["description"].endswith("refunds: a.pdf, b.docx, c.txt")
    read = [m["content"] for m in upstream.bodies[1]["messages"] if m["role"] == "tool"]
    assert read == ["Refund within 30 days", "Fees in Tromsø\nReturn | 3 euros", "Plain"]


def test_a_skill_with_no_readable_file_brings_no_tool(sotto, upstream):
    add_skill({"logo.png": b"\x89PNG"})
    sotto.chat("A refund, please")
    assert "tools" not in upstream.bodies[0]


OWN_TOOL = {"type": "function", "function": {"name": "own"}}


@pytest.mark.parametrize(
    "fields",
    [{"model": "plain"}, {"n": 2}, {"tools": [OWN_TOOL], "tool_choice": "none"}],
    ids=["model", "n", "tool_choice"],
)
def test_small_files_go_into_the_prompt_where_no_tool_can_be_called(sotto, upstream, fields):
    Model.objects.create(name="plain", profile={"tools": "prompted"})
    fillers = {f"filler{n}.md": b"%d" % n * 7_900 for n in range(4)}
    files = {"big.md": b"BIG" * 3_000, **fillers, "terms.md": b"TERMS" * 1_000, "z.pdf": PDF}
    add_skill(files, "Follow terms.md.")
    assert sotto.chat("A refund, please", **fields).status == 200
    sent = str(upstream.bodies[0])
    inlined = [path for path in files if f"Attached file: {path}" in sent]
    assert inlined == ["filler0.md", "filler1.md", "terms.md", "z.pdf"]
    assert "Refund within 30 days" in sent
    assert "read_skill_file" not in sent


@pytest.mark.parametrize("model", ["scripted", "loader"])
def test_several_choices_go_without_the_tools_of_a_skill(sotto, upstream, model):
    Model.objects.create(name="loader", skill_tools=True)
    add_skill({"terms.md": b"TERMS"})
    add_tool(sotto, upstream, "look")
    Skill.objects.get().tools.add(Tool.objects.get(name="look"))
    answer = sotto.chat("A refund, please", model=model, n=2)
    assert (answer.status, len(upstream.bodies)) == (200, 2)
    assert "TERMS" in str(upstream.bodies[0])
    assert "tools" not in upstream.bodies[0]
    left_out = sotto.get(f"/api/runs/{answer.run_id}/").json()["left_out"]
    assert left_out == ["look tool (n is above 1)"]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "registry.ollama.ai/library/gemma3:4b does not support tools"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice to be set'),
        (400, "Function calling is not enabled for models/gemma-3-27b-it"),
        (404, "No endpoints found that support tool use."),
    ],
)
def test_an_upstream_without_tools_is_asked_again_without_a_skills(
    sotto, upstream, status, message
):
    add_skill({"terms.md": b"TERMS"})
    upstream.script = lambda body: refuse(message, status) if "tools" in body else Say("Yes.")
    assert sotto.chat("A refund, please").content == "Yes."
    assert "Follow the policy." in str(upstream.bodies[-1])
    assert sotto.chat("A refund, please", tools=[OWN_TOOL]).status == status


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Tromsø".encode("cp1252"), "not UTF-8"),
        ("Plain".encode("utf-16-le"), "not UTF-8"),
        (make_pdf(""), "no text"),
        (make_pdf("Secret", "password"), "has a password"),
        (PDF[:40], "damaged PDF"),
        (make_zip(10), "not a Word document"),
        (make_zip(catalog.MAX_WORD_BYTES + 1), "over 50 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(UnreadableFile, match=cause):
        extract_text(data)


def test_a_pdf_that_opens_without_its_password_is_read():
    assert extract_text(make_pdf("Open", password="")) == "Open"


@given(st.sampled_from([PDF, WORD]), st.integers(5, 700), st.binary(max_size=8))
def test_a_damaged_document_gives_storable_text_or_a_reason(data, at, noise):
    try:
        text = extract_text(data[:at] + noise + data[at + 4 :])
    except UnreadableFile as error:
        text = str(error)
    assert text.encode() and "\0" not in text
