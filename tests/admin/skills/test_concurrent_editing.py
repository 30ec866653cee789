"""Two editors, the API, imports and SKILLS_DIR act on one skill, from stale pages, in any order.

Each edit adds a unique example, and some also replace the description, which cannot be merged.
"""

import itertools
import random
from collections import Counter

import pytest
from django.test import Client

from sotto_app.admin.skills.forms import list_differences
from sotto_app.models import Skill
from sotto_app.services.access.keys import create_key
from sotto_app.services.skills.transfer import import_skills_dir

LIST = "/admin/sotto_app/skill/"
STEPS = 90


def render_file(description, examples):
    return (
        f"---\nname: haiku\ndescription: {description}\nexamples: [{', '.join(examples)}]\n---\nGo."
    )


class Team:
    """Each step returns whether it was allowed to change what requests get."""

    def __init__(self, seed, people, folder):
        self.random, self.people, self.file = random.Random(seed), people, folder / "SKILL.md"
        self.markers = (f"edit{number}" for number in itertools.count())
        self.api = Client(headers={"Authorization": f"Bearer {create_key('a', is_admin=True)[1]}"})
        self.file_description, self.file_examples = "Poems", []
        self.published, self.drafted = set(), set()  # the examples that must not vanish
        self.pages, self.previews, self.seen = [], [], Counter()
        self.change_file()

    @property
    def skill(self):
        return Skill.with_deleted.get()

    def take_page(self, test):
        """Close and return one of the open tabs that suit a step."""
        if pages := [page for page in self.pages if test(page)]:
            self.pages.remove(page := self.random.choice(pages))
            return page
        return None

    def open_editor(self):
        shown = self.random.choice(["live", "draft"])
        url = f"{LIST}{self.skill.pk}/change/?show={shown}"
        self.pages.append(self.random.choice(self.people).visit(url))

    def open_version(self):
        version = self.random.choice(self.skill.versions.all())
        url = f"{LIST}versions/{version.pk}/publish/"
        self.pages.append(self.random.choice(self.people).visit(url))

    def edit(self):
        if not (page := self.take_page(lambda page: page.is_editor)):
            return
        marker, before = next(self.markers), self.skill.draft
        changes = {"examples": f"{page.fields.get('examples', '')}\n{marker}"}
        if self.random.random() < 0.5:
            changes["description"] = f"About {marker}."
        self.pages.append(result := self.random.choice([page.save, page.review])(**changes))
        after = self.skill.draft
        if after and marker in after.examples:
            self.drafted.add(marker)
            if before and before.base and before.description != before.base.description:
                # A colleague's description is replaced only by someone who was shown it.
                assert before.description in (after.description, page.context["base"].description)
        elif result.is_review:
            assert marker in result.context["version"].examples
        else:
            self.seen["refused edit"] += 1
            assert marker in result.fields["examples"]

    def confirm(self):
        if not (page := self.take_page(lambda page: page.is_review)):
            return False
        before = self.skill.live
        self.pages.append(page.confirm())
        if (after := self.skill.live) == before:
            self.seen["refused publish"] += 1
            return False
        self.seen["publish"] += 1
        assert list_differences(before, after) == page.context["differences"]
        if page.context["is_restored"]:
            self.published &= set(after.examples)
        return True

    def discard(self):
        if page := self.take_page(lambda page: "Discard the draft" in page.text):
            before = self.skill
            self.pages.append(page.press("discard"))
            if str(before.draft_id) == page.hidden["draft"] and not before.deleted_at:
                self.drafted.clear()

    def delete_or_restore(self):
        skill = self.skill
        if skill.deleted_at:
            self.pages.append(self.pages[0].post(f"{LIST}{skill.pk}/undelete/", {}))
            return False
        if self.random.random() < 0.5:
            self.random.choice(self.people).open().ask_to_delete().confirm()
        return True

    def patch(self):
        skill, marker, is_draft = self.skill, next(self.markers), self.random.random() < 0.4
        if skill.deleted_at or not skill.live:
            return False
        url = f"/api/skills/haiku/?draft={is_draft}"
        read = self.api.get(url).json()
        body = {"examples": [*read["examples"], marker], "version": read["version"]}
        if self.random.random() < 0.5:
            body["description"] = f"About {marker}."
        written = self.api.patch(url, body | {"draft": is_draft}, "application/json")
        assert written.status_code == 200
        (self.drafted if is_draft else self.published).add(marker)
        return not is_draft

    def import_file(self):
        if self.skill.deleted_at:
            return False
        person = self.random.choice(self.people)
        if not self.previews:
            data = render_file(f"About {next(self.markers)}.", sorted(self.published)).encode()
            self.previews.append((data, person.import_files(data)))
            return False
        (data, preview), before = self.previews.pop(), self.skill.live
        person.import_files(data, state=preview.hidden["state"])
        if (after := self.skill.live) != before and before:
            assert list_differences(before, after) == preview.context["rows"][0]["differences"]
        self.published &= set(after.examples if after else self.published)
        return True

    def change_file(self):
        self.file_examples.append(marker := next(self.markers))
        if self.random.random() < 0.3:
            self.file_description = f"About {marker}."
        self.file.write_text(render_file(self.file_description, self.file_examples))
        import_skills_dir()
        skill = self.skill
        assert skill.deleted_at or skill.file_conflict or marker in skill.live.examples
        return True

    def take_step(self):
        weights = {self.open_editor: 4, self.edit: 8, self.confirm: 5, self.patch: 2}
        rare = (self.open_version, self.discard, self.import_file, self.change_file)
        weights |= dict.fromkeys([*rare, self.delete_or_restore], 1)
        [step] = self.random.choices(list(weights), list(weights.values()))
        before = Skill.objects.values_list("live", flat=True).first()
        may_publish = step()
        assert may_publish or Skill.objects.values_list("live", flat=True).first() == before, step
        skill = self.skill
        if skill.live:
            live = set(skill.live.examples)
            assert self.published <= live, step
            self.published, self.drafted = live, self.drafted - live
        assert self.drafted <= set(skill.draft.examples if skill.draft else ()), step


@pytest.mark.parametrize("seed", range(3))
def test_no_edit_is_lost_and_nothing_goes_live_unpublished(ann, bob, settings, tmp_path, seed):
    settings.SKILLS_DIR = tmp_path
    team = Team(seed, [ann, bob], tmp_path)
    for _ in range(3):
        team.open_editor()
    for _ in range(STEPS):
        team.take_step()
    assert team.seen["publish"] and team.seen["refused edit"] + team.seen["refused publish"]
