"""How an evaluation's runs are marked, so that they can be found."""

from sotto_app.models import Case, Evaluation

ORIGIN = "evaluation"
SOURCE = "source_run"


def labels_for(evaluation: Evaluation, case: Case, variant: str) -> dict[str, str]:
    source = {SOURCE: str(case.source_run_id)} if case.source_run_id else {}
    return {"evaluation": str(evaluation.pk), "variant": variant[:512], **source}
