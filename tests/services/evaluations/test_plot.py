from sotto_app.admin.evaluations.plot import plot_of
from sotto_app.services.evaluations.report import Report, Score


def test_variants_that_tie_share_a_point_but_keep_their_letters_apart():
    scores = [Score(letter, "", 5, 10, 0, tokens=380, cost=None, seconds=1) for letter in "ABC"]
    plot = plot_of(Report(scores, [], [], ""))
    assert [tick.label for tick in plot.across] == ["0", "100", "200", "300", "400"]
    assert {(point.x, point.y) for point in plot.points} == {(468, plot.up[2].at)}
    assert len({point.letter_x for point in plot.points}) == 3
