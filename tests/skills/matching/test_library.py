import subprocess
import sys

from sotto_app.skills.matching import match_skills
from sotto_app.skills.matching.matcher import choose_from_list
from sotto_app.skills.skill import Skill


def names(skills):
    return [skill.name for skill in skills]


def test_min_hits_counts_the_words_shared_with_a_description(skills):
    found = [names(match_skills(skills, "security flaws", hits)) for hits in (1, 2, 3)]
    assert found == [["code-review"], ["code-review"], []]
    assert match_skills(skills, "security") == []
    assert match_skills(skills, "security", min_hits=1) == [skills[0]]


def test_one_keyword_is_enough_whatever_min_hits_is(skills):
    assert match_skills(skills, "Helm", min_hits=5) == [skills[3]]


def test_a_description_of_one_word_needs_only_that_word():
    assert names(match_skills([Skill("a", "Terraform", "")], "my terraform plan")) == ["a"]


def test_every_match_is_returned_best_first():
    skills = [Skill(f"s{n}", "Invoices and refunds", "") for n in range(30)]
    skills.append(Skill("best", "Overdue invoices, refunds and reminders", ""))
    found = match_skills(skills, "reminders for overdue invoices and refunds")
    assert (len(found), found[0].name) == (31, "best")


def test_terms_are_the_keywords_or_the_salient_parts_of_the_description(skills):
    assert skills[3].terms() == ["kubernetes", "helm"]
    terms = Skill("a", 'Use when the user says "ship it" about a PR', "").terms()
    assert terms == ["ship it", "ship", "pr"]


def test_an_embedder_adds_meaning_and_embeds_the_skills_once(skills, embedder):
    assert names(match_skills(skills, "supper dishes", embedder=embedder)) == ["cooking"]
    embedder.seen.clear()
    match_skills(skills, "hello", embedder=embedder)
    assert embedder.seen == ["hello"]


def test_changes_to_the_list_and_its_skills_are_in_force_at_once(skills):
    messages = [{"role": "user", "content": "zebra"}]
    assert choose_from_list(skills, messages).fired == ()
    skills[0].keywords.append("zebra")
    assert names(choose_from_list(skills, messages).fired) == ["code-review"]
    skills[0].body = "New."
    skills.append(Skill("zoo", "", "Zoo.", ["zebra"]))
    assert [use.text for use in choose_from_list(skills, messages).fired] == ["New.", "Zoo."]


def test_matching_by_words_needs_only_the_standard_library():
    program = (
        "from sotto_app.skills.matching import match_skills;"
        "from sotto_app.skills.skill import Skill;"
        "assert match_skills([Skill('a', 'slow queries', '')], 'a slow query')"
    )
    subprocess.run([sys.executable, "-S", "-c", program], check=True)
