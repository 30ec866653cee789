from hypothesis import given, settings
from hypothesis import strategies as st

from sotto_app.core.messages import estimate_tokens
from sotto_app.core.plan import SkillChoice
from sotto_app.skills.matching import Matcher
from sotto_app.skills.matching.matcher import MAX_MATCHED_MESSAGES, SkillChooser, choose_skills
from sotto_app.skills.matching.scoring import SkillCaps
from sotto_app.skills.skill import Skill

REVIEW = "Please review this pull request"
SQL = "Speed up these slow SQL queries"


def chat(*texts):
    reply = {"role": "assistant", "content": "Try helm."}
    return [turn for text in texts for turn in ({"role": "user", "content": text}, reply)][:-1]


def placed(choice):
    return [(use.name, use.message_index) for use in choice.fired]


def is_quick(matcher, messages):
    return SkillChooser(matcher, messages).advance_quickly()


def by_keyword(**sizes):
    return Matcher([Skill(name, "", "word " * size, [name]) for name, size in sizes.items()])


def test_each_skill_stays_with_the_message_that_fired_it(build, skills):
    messages = [{"role": "system", "content": "helm"}, *chat(REVIEW, "yes, go on", SQL, REVIEW)]
    choice = choose_skills(build(skills), messages)
    assert placed(choice) == [("code-review", None), ("sql-tuning", 5)]
    assert [use.text for use in choice.fired] == ["Review.", "Tune."]


def test_content_parts_are_read(build, skills):
    parts = [{"type": "image_url", "image_url": {}}, {"type": "text", "text": f"{SQL} \ud83d"}]
    assert placed(choose_skills(build(skills), chat(None, parts))) == [("sql-tuning", 2)]


def test_always_on_and_model_skills_join_the_system_prompt_once(build, skills):
    skills[2].always_on = True
    choice = choose_skills(build(skills), chat("hi", SQL), model_skills=[skills[1]])
    assert placed(choice) == [("sql-tuning", None), ("cooking", None)]


def test_an_always_on_skill_keeps_to_where_it_is_allowed(skills):
    skills[2].always_on = True
    assert choose_skills(Matcher(skills), chat("hi"), allowed=frozenset()) == SkillChoice()


def test_named_skills_replace_matching(build, skills):
    skills[2].always_on = skills[1].by_name_only = True
    matcher = build(skills)
    assert placed(choose_skills(matcher, chat(REVIEW), named=[skills[1]])) == [("sql-tuning", None)]
    assert choose_skills(matcher, chat(REVIEW), named=[]) == SkillChoice()


def test_a_new_topic_past_the_cap_is_a_near_miss_of_that_message_only():
    matcher, caps = by_keyword(aa=1, bb=1, cc=1), SkillCaps(count=2)
    choice = choose_skills(matcher, chat("aa", "bb", "cc"), caps=caps)
    assert placed(choice) == [("aa", None), ("bb", 2)]
    assert "limit of 2 skills" in choice.near_misses[0].reason
    assert choose_skills(matcher, chat("aa", "bb", "cc", "ok"), caps=caps).near_misses == ()


def test_a_skill_that_the_tokens_left_cannot_hold_is_a_near_miss():
    choice = choose_skills(by_keyword(aa=60, bb=60), chat("aa bb"), caps=SkillCaps(tokens=100))
    assert placed(choice) == [("aa", None)]
    assert "only 40 of the 100" in choice.near_misses[0].reason


def test_a_best_skill_larger_than_the_cap_is_cut_and_says_so():
    (use,) = choose_skills(by_keyword(aa=500), chat("aa"), caps=SkillCaps(tokens=100)).fired
    assert 90 < estimate_tokens(use.text) <= 100
    assert "left out" in use.text
    assert "Only its start is sent" in use.reason


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.sampled_from(["aa", "bb", "cc", "dd", "ee"])).map(" ".join)))
def test_a_further_message_never_changes_an_earlier_choice(texts):
    matcher, caps = by_keyword(aa=10, bb=50, cc=70, dd=300, ee=5), SkillCaps(3, 100, 2)
    whole = choose_skills(matcher, chat(*texts), caps=caps).fired
    assert len(whole) <= 3
    assert sum(estimate_tokens(use.text) for use in whole) <= 100
    for turns in range(1, len(texts)):
        earlier = tuple(use for use in whole if (use.message_index or 0) < 2 * turns)
        assert choose_skills(matcher, chat(*texts[:turns]), caps=caps).fired == earlier


def test_a_message_is_embedded_once_even_across_rebuilds(skills, embedder):
    matcher = Matcher(skills, embedder)
    choose_skills(matcher, chat(REVIEW))
    choose_skills(Matcher(skills[:2], embedder, previous=matcher), chat(REVIEW, SQL))
    assert (embedder.seen.count(REVIEW), embedder.seen.count(SQL)) == (1, 1)


def test_a_choice_is_quick_only_when_nothing_must_be_embedded(skills, embedder):
    matcher = Matcher(skills, embedder)
    assert not is_quick(matcher, chat(REVIEW))
    choose_skills(matcher, chat(REVIEW))
    assert is_quick(matcher, chat(REVIEW))
    assert not is_quick(matcher, chat(REVIEW, SQL))


def test_matching_by_words_is_quick_unless_there_is_much_to_read(skills):
    assert is_quick(Matcher(skills), chat(REVIEW))
    assert not is_quick(Matcher(skills), chat(REVIEW * 1000))


def test_a_long_history_is_embedded_only_in_part_and_its_end_still_fires(skills, embedder):
    matcher = Matcher(skills, embedder)
    embedder.seen.clear()
    choice = choose_skills(matcher, chat(*(f"note {n}" for n in range(1000)), SQL))
    assert placed(choice) == [("sql-tuning", 2000)]
    assert len(embedder.seen) <= 10


def test_past_the_cap_only_the_latest_message_is_matched(skills):
    matcher, notes = Matcher(skills), ["a note"] * MAX_MATCHED_MESSAGES
    assert placed(choose_skills(matcher, chat(*notes, SQL, "Thanks"))) == []
    latest = chat(*notes, "Thanks", SQL)
    assert placed(choose_skills(matcher, latest)) == [("sql-tuning", 2 * len(notes) + 2)]


def test_an_unseen_history_keeps_its_first_skill_its_keywords_and_its_clear_requests(build, skills):
    notes = [f"note {n}" for n in range(300)]
    texts = [REVIEW, *notes[:100], "Try helm", *notes[100:200], SQL, *notes[200:]]
    choice = choose_skills(build(skills), chat(*texts))
    assert placed(choice) == [("code-review", None), ("deploy", 202), ("sql-tuning", 404)]


def test_a_history_read_turn_by_turn_keeps_what_only_the_model_found(skills, embedder):
    matcher = Matcher(skills, embedder)
    texts = ["Hello", "supper dishes to bake", *(f"note {n}" for n in range(30))]
    for turns in range(2, len(texts) + 1):
        assert placed(choose_skills(matcher, chat(*texts[:turns]))) == [("cooking", 2)]


def test_a_skimmed_message_is_read_in_full_when_it_is_the_latest(skills, embedder):
    matcher, supper = Matcher(skills, embedder), "supper dishes to bake"
    assert placed(choose_skills(matcher, chat("Hi", supper, *map(str, range(30))))) == []
    assert placed(choose_skills(matcher, chat(supper))) == [("cooking", None)]


def test_a_reminder_in_its_own_content_part_fires_nothing(build, skills):
    texts = [f"<system-reminder>{REVIEW} with helm</system-reminder>", SQL]
    parts = [{"type": "text", "text": text} for text in texts]
    assert placed(choose_skills(build(skills), chat(parts))) == [("sql-tuning", None)]
