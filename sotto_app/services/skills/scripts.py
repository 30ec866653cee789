"""Which files of a skill are scripts, and whether an administrator has allowed them to run.

An approval covers all of a version's attached files, since a script can load any of them as code.
"""

from django.db import transaction

from sotto_app.models import Skill, SkillVersion
from sotto_app.services.skills.editing import Invalid, lock_skill
from sotto_app.skills.skill import Finding


@transaction.atomic
def enable_scripts(version: SkillVersion) -> None:
    """Approve the files that were seen. Of earlier approvals, only those still in use stay."""
    if not version.scripts:
        raise Invalid(Finding("scripts_enabled", "The skill has no .py or .sh file to run."))
    skill = lock_skill(version.skill)
    in_use = {each.files_digest for each in (skill.live, skill.draft) if each}
    skill.approved_files = sorted(
        {*in_use.intersection(skill.approved_files), version.files_digest}
    )
    skill.save(update_fields=["approved_files"])


def disable_scripts(skill: Skill) -> None:
    skill.approved_files = []
    skill.save(update_fields=["approved_files"])
