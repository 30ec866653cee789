"""Rating a run. Each reviewer, and each end user of an application, has one rating of it."""

from django.contrib.auth.models import User

from sotto_app.models import Rating, Run
from sotto_app.models.fields import storable

LONGEST_NOTE = 10_000


def rate(run: Run, reviewer: User, score: int | None, note: str) -> None:
    """No score and no note take the rating back."""
    if score is None and not note:
        run.ratings.filter(reviewer=reviewer).delete()
        return
    said = {"author": reviewer.get_username(), "score": score, "note": storable(note)}
    run.ratings.update_or_create(reviewer=reviewer, defaults=said)


def record_feedback(run: Run, score: int | None, note: str, end_user: str | None) -> Rating:
    author = run.end_user if end_user is None else storable(end_user)
    said = {"score": score, "note": storable(note)}
    source = Rating.Source.APPLICATION
    return run.ratings.update_or_create(source=source, author=author, defaults=said)[0]
