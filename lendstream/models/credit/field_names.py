"""What a field's name says: its words for a customer, and which way risk usually goes with it."""

import re

from lendstream.models.credit.reason_writer import is_plural, slug

_WORD_BREAK = re.compile(r"_+|(?<=[a-z])(?=[A-Z0-9])|(?<=[0-9])(?=[A-Z][a-z])")
# Those that are usual in lenders' column names.
_ABBREVIATIONS = {
    **dict.fromkeys(("amt", "amnt"), "amount"),
    **dict.fromkeys(("mths", "mos"), "months"),
    "acct": "account",
    "avg": "average",
    "bal": "balance",
    "delinq": "delinquency",
    "dti": "debt-to-income ratio",
    "emp": "employment",
    "inc": "income",
    "inq": "inquiries",
    "ltv": "loan-to-value ratio",
    "num": "number of",
    "revol": "revolving",
    "util": "utilisation",
    "yrs": "years",
}
_UNIT = "(?:years|months|weeks|days)"
_REWORDINGS = [
    (rf"^(?:number of )?{_UNIT} (since|at|in|with)\b", r"time \1"),
    (rf"^((?:.* )?(?:history|employment|term|tenure|residence|relationship)) {_UNIT}$", r"length of \1"),
    (r"(?<=[sy])(?: last)? ([2-9]|[0-9]{2,}) ?(?:y|yrs|years)$", r" in the last \1 years"),
    (r"(?<=[sy])(?: last)? (3|6|9|12|18|24|36) ?(?:m|mths|months)$", r" in the last \1 months"),
]
_ADVERSE_EVENT = re.compile(
    r"\b(delinquen\w+|arrears|defaults?|derog\w*|bankrupt\w+|overdue|past due|days late|dpd|missed payments?"
    r"|charge ?offs?|inquir\w+|enquir\w+)\b"
)
# With one of these, more may well be better: `months_without_arrears`, `delinquency_score`.
_TURNS_THE_SENSE = re.compile(r"\b(no|non|not|never|without|free|clean|score|rating|age|date|until|to)\b")


def _words(name: str) -> str:
    return " ".join(_ABBREVIATIONS.get(word, word) for word in _WORD_BREAK.sub(" ", name).lower().split())


def stem_of(name: str) -> str:
    """The start of its reasons' codes."""
    return slug(_WORD_BREAK.sub(" ", name)) or "input"


def label_of(name: str, *, is_count: bool = False) -> str:
    """What a reason calls it. `is_count` says that its values are small whole numbers."""
    label = _words(name)
    for pattern, replacement in _REWORDINGS:
        label = re.sub(pattern, replacement, label)
    return f"number of {label}" if is_count and is_plural(label) else label


def usual_direction(name: str) -> int:
    """1 for an amount of adverse events, such as arrears, -1 for the time since one, and 0 for anything else."""
    words = _words(name)
    if not _ADVERSE_EVENT.search(words) or _TURNS_THE_SENSE.search(words):
        return 0
    return -1 if re.search(r"\b(since|ago|recency)\b", words) else 1
