"""The options that several commands have."""

from argparse import ArgumentParser, ArgumentTypeError


def add_spending_cap(parser: ArgumentParser, default: float | None = None) -> None:
    parser.add_argument(
        "--spending-cap",
        type=_parse_cap,
        default=default,
        metavar="DOLLARS",
        help="or none, for a model with no price",
    )


def _parse_cap(text: str) -> float | None:
    if text == "none":
        return None
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError("give US dollars, such as 2.50, or none") from None
