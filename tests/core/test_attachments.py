from base64 import b64encode

from hypothesis import given
from hypothesis import strategies as st

from sotto_app.core.attachments import name_attachments, read_attachments
from sotto_app.skills.skill import check_path
from tests.support.scripts import attach


@given(st.text() | st.text("./\\:a"), st.binary())
def test_any_attachment_gets_a_usable_name_that_the_model_is_told(name, data):
    messages = attach("Go.", {name: data})
    [(used, read)] = read_attachments(messages).items()
    assert read == data and check_path(used) is None and "/" not in used
    assert used in name_attachments(messages)[0]["content"][-1]["text"]


def test_images_and_pdfs_still_reach_the_model():
    encoded = b64encode(b"data").decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
    pdf = {"type": "file", "file": {"filename": "a.PDF", "file_data": encoded}}
    messages = [{"role": "user", "content": [image, pdf]}]
    assert read_attachments(messages) == {"image-1.png": b"data", "a.PDF": b"data"}
    assert name_attachments(messages)[0]["content"][::2] == [image, pdf]
