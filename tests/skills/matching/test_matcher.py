from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sotto_app.skills.matching import Matcher
from sotto_app.skills.matching.scoring import Verdict
from sotto_app.skills.skill import Skill

REVIEW = "Please review this pull request"
PASTE = "The tide came in slowly over the grey sand and the gulls rose. " * 60


def fired(matcher, text, **options):
    return [match.skill.name for match in matcher.rank(text, **options) if match.fired]


def match_of(matcher, text, name):
    return next(match for match in matcher.rank(text, include=[name]) if match.skill.name == name)


def test_a_fitting_request_fires_its_skill_and_says_why(build, skills):
    best, *others = build(skills).rank(REVIEW)
    assert (best.skill.name, best.fired) == ("code-review", True)
    assert "“review”, “pull” and “request”" in best.reason
    assert not any(match.fired for match in others)


@pytest.mark.parametrize("text", ["What is the capital of Peru?", "yes, go on", "", " \n", "?"])
def test_a_request_that_needs_no_skill_fires_none(build, skills, text):
    assert fired(build(skills), text) == []


def test_an_empty_catalogue_ranks_nothing(build):
    assert build([]).rank(REVIEW) == []


def test_meaning_finds_what_words_miss(skills, embedder):
    words, hybrid = Matcher(skills), Matcher(skills, embedder)
    assert (words.kind, fired(words, "supper dishes to bake")) == ("words", [])
    assert (hybrid.kind, fired(hybrid, "supper dishes to bake")) == ("hybrid", ["cooking"])
    assert (hybrid.by_words.kind, fired(hybrid.by_words, "supper dishes to bake")) == ("words", [])


def test_a_model_whose_cosines_are_all_high_fires_the_same_skills(skills, embedder):
    def narrow(texts):
        return [[*vector, 30.0] for vector in embedder(texts)]

    assert fired(Matcher(skills, narrow), "supper dishes to bake") == ["cooking"]
    assert fired(Matcher(skills, narrow), "Name three rivers in Peru") == []


@pytest.mark.parametrize("size", [1, 2, 4])
def test_two_distinctive_words_fire_in_a_small_catalogue(skills, size):
    text = "Yesterday my colleague mentioned flaws, perhaps around security, in the billing module"
    assert fired(Matcher(skills[:size]), text) == ["code-review"]


@pytest.mark.parametrize("text", ["What is the answer?", "first question", "Return the number 5"])
def test_one_everyday_word_fires_nothing_even_for_a_lone_skill(text):
    shipping = Skill("shipping", "Answer questions about parcels and tracking numbers.", "")
    assert fired(Matcher([shipping]), text) == []


def test_scores_fall_down_the_list_and_agree_with_what_fires(build, skills):
    skills[0].by_name_only = skills[2].always_on = True
    ranked = build(skills).rank(f"{REVIEW} for bugs and security flaws, with helm")
    assert [match.score for match in ranked] == sorted((m.score for m in ranked), reverse=True)
    assert [m.skill.name for m in ranked if m.score >= 0.5] == ["deploy", "cooking"]


def test_a_request_with_two_parts_fires_a_skill_for_each(skills):
    text = "Review this pull request for security bugs, then add Postgres indexes"
    assert fired(Matcher(skills), text) == ["code-review", "sql-tuning"]


def test_a_skill_that_fits_less_well_names_the_winner(skills):
    matcher = Matcher([*skills, Skill("audit", "Audit vendors for security flaws and fraud.", "")])
    loser = match_of(matcher, "Review this pull request for bugs and security flaws", "audit")
    assert loser.verdict is Verdict.OUTRANKED
    assert "“code-review” fits it better" in loser.reason


def test_what_a_description_rules_out_does_not_fire_it(build):
    skill = Skill("notes", "Writes release notes. Do NOT use for database migrations.", "")
    assert fired(build([skill]), "plan the database migrations") == []


@pytest.mark.parametrize(
    ("keyword", "text", "fires"),
    [
        ("pr", "look at my PR.", True),
        ("pr", "print it", False),
        ("pr", "pr_number", False),
        ("C++", "in c++, please", True),
        ("c++", "in c, please", False),
        (".net", "a .NET service", True),
        ("pull request", "my Pull\r\n  Request", True),
        ("pull request", "pull the request", False),
        ("straße", "die STRASSE", True),
        ("café", "a cafe\u0301 nearby", True),
        ("отчёт", "Напиши Отчёт", True),
        ("翻译", "请翻译这段话", True),
        ("sql", "优化SQL查询", True),
        ("कम", "यह कमी है", False),
        ("🔥", "this is 🔥", True),
    ],
)
def test_a_keyword_counts_as_a_whole_word(keyword, text, fires):
    assert bool(fired(Matcher([Skill("a", "", "", [keyword])]), text)) is fires


def test_keywords_take_the_place_of_the_description(build, skills):
    match = match_of(build(skills), "Ship a release to production servers", "deploy")
    assert match.verdict is Verdict.NO_KEYWORD
    assert "“kubernetes” or “helm”" in match.reason


def test_words_match_in_a_script_without_spaces():
    assert fired(Matcher([Skill("a", "审查代码并发现安全漏洞", "")]), "请帮我审查代码") == ["a"]


@pytest.mark.parametrize("name", ["cooking", "deploy"])
@pytest.mark.parametrize("text", [REVIEW, "do it", "???", PASTE + "Well?"])
def test_adding_an_example_makes_that_request_fire_first(build, skills, name, text):
    skills = [replace(s, examples=[text]) if s.name == name else s for s in skills]
    assert fired(build(skills), f" {text.upper()}\r\n")[0] == name


@pytest.mark.parametrize(("position", "text"), [(0, REVIEW), (3, "Who is at the helm?")])
def test_adding_a_counter_example_stops_that_request(build, skills, position, text):
    name = skills[position].name
    assert fired(build(skills), text) == [name]
    skills[position].counter_examples = [text]
    assert match_of(build(skills), text, name).verdict is Verdict.COUNTER_EXAMPLE


def test_a_counter_example_stops_its_like_and_no_more(build, skills):
    skills[3].counter_examples = ["Who stands at the helm of the ship?"]
    assert fired(build(skills), "Who stands at the helm of that old ship") == []
    assert fired(build(skills), "Upgrade the helm chart") == ["deploy"]
    assert fired(build(skills), "Who stands at the helm of the kubernetes ship?") == ["deploy"]


def test_a_by_name_only_skill_never_fires(build, skills):
    skills[0].by_name_only = True
    assert match_of(build(skills), REVIEW, "code-review").verdict is Verdict.BY_NAME_ONLY


def test_only_allowed_skills_are_ranked(build, skills):
    ranked = build(skills).rank(f"{REVIEW} helm", allowed=frozenset({"cooking"}))
    assert [match.skill.name for match in ranked] == ["cooking"]


def test_skills_past_the_cap_say_so():
    ranked = Matcher([Skill(f"s{n}", "", "", ["go"]) for n in range(4)]).rank("go")
    assert [match.verdict for match in ranked] == [Verdict.KEYWORD] * 3 + [Verdict.OVER_CAP]


@pytest.mark.parametrize("gap", ["\n\n", "\n", ". ", " "])
def test_a_request_at_either_end_of_a_long_paste_fires(build, skills, gap):
    request = "Review this pull request for bugs"
    assert fired(build(skills), request + gap + PASTE * 500) == ["code-review"]
    assert fired(build(skills), PASTE * 500 + gap + request) == ["code-review"]


def test_a_skill_is_found_among_many_and_any_can_be_asked_about(build, skills):
    crowd = [Skill(f"n{n}", f"Review the request form number {n}", "") for n in range(600)]
    ranked = build(crowd + skills).rank(f"{REVIEW} for bugs", limit=3, include=["cooking"])
    assert [ranked[0].skill.name, ranked[3].skill.name] == ["code-review", "cooking"]


def test_stored_vectors_spare_all_embedding(skills, embedder):
    first = Matcher(skills, embedder)
    embedder.seen.clear()
    second = Matcher(skills, embedder, stored=first.vectors)
    assert embedder.seen == []
    assert second.rank(REVIEW) == first.rank(REVIEW)


def test_a_rebuild_embeds_only_the_edit_and_ranks_as_a_fresh_matcher_does(skills, embedder):
    first = Matcher(skills, embedder)
    first.rank(REVIEW)
    edited = [replace(skills[0], examples=["check my diff"]), *skills[2:]]
    embedder.seen.clear()
    ranked = Matcher(edited, embedder, previous=first).rank(REVIEW)
    assert embedder.seen == ["check my diff"]
    assert ranked == Matcher(edited, embedder).rank(REVIEW)


def test_an_embedder_that_drops_texts_is_reported(skills):
    with pytest.raises(ValueError, match="one vector for each text"):
        Matcher(skills, lambda texts: [[1.0]])


@settings(max_examples=60)
@given(st.text(st.characters(), min_size=1).filter(str.strip), st.text(), st.integers(1, 90))
def test_any_text_can_be_an_example(text, description, repeats):
    matcher = Matcher([Skill("a", description, "", examples=[text * repeats])])
    assert fired(matcher, text * repeats) == ["a"]


def test_only_a_doubtful_request_reaches_a_model_that_has_a_token_table(skills, embedder):
    embedder.token_embedder = type(embedder)()
    matcher = Matcher(skills, embedder)
    embedder.seen.clear()
    assert fired(matcher, f"{REVIEW} for bugs and security flaws") == ["code-review"]
    assert fired(matcher, "Name three rivers in Peru") == []
    assert embedder.seen == []
    doubtful = "supper dishes tonight"
    assert fired(matcher, doubtful) == ["cooking"]
    assert embedder.seen == [doubtful]


def test_a_counter_example_stops_only_what_is_nearer_to_it_than_to_the_skill(skills, embedder):
    text = "Print dinner recipes on laminated cards for the hotel lobby before Friday evening"
    assert fired(Matcher(skills, embedder), text) == ["cooking"]
    skills[2].counter_examples = [
        "Order laminated cards showing dinner recipes, framed nicely, from whichever "
        "local shop delivers to the hotel quickest after lunch"
    ]
    matcher = Matcher(skills, embedder)
    assert match_of(matcher, text, "cooking").verdict is Verdict.COUNTER_EXAMPLE
    assert fired(matcher, "Dinner recipes") == ["cooking"]
    assert match_of(matcher, "Where is the shop?", "cooking").verdict is Verdict.TOO_WEAK


def test_the_model_confirms_a_counter_example_that_tokens_find(skills, embedder):
    skills[2].counter_examples = ["Sell printed recipes for dinner and cooking online"]
    embedder.token_embedder = type(embedder)()
    matcher, text = Matcher(skills, embedder), "Sell recipes for dinner and cooking online"
    assert match_of(matcher, text, "cooking").verdict is Verdict.COUNTER_EXAMPLE
    assert text in embedder.seen
