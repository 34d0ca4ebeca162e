"""The report's sections on the inputs' checks, and on those that were left out."""

from lendstream.models.credit.input_selection import Selection
from lendstream.models.credit.report.overview import omitted_by_cause
from lendstream.models.credit.training_set import TrainingSet
from lendstream.models.input_checks import InputProfile
from lendstream.reports import Section, tables


def checks_section(profile: InputProfile) -> Section:
    def limit(value: float | None) -> str:
        return "" if value is None else f"{value:,.15g}"

    rows: list[list[tables.Cell]] = [
        [
            name,
            field.kind,
            "yes" if field.required else "no",
            limit(field.min),
            limit(field.max),
            ", ".join(map(str, field.values or [])),
        ]
        for name, field in profile.fields.items()
    ]
    text = (
        "A live value outside these limits is an input issue. If the model or a rule reads the field, the application "
        "is referred. A `[fields.NAME]` section of the config changes a field's limits."
    )
    headers = ["Field", "Read as", "Required", "Lowest", "Highest", "Known values"]
    return Section("Input checks", [text, tables.table(headers, rows)])


def omissions_section(dataset: TrainingSet, selection: Selection, leak_warnings: list[str]) -> Section:
    rows = [[names, cause] for cause, names in omitted_by_cause(dataset, selection).items()]
    return Section(
        "Inputs left out",
        [
            "Protected attributes, such as sex, race, religion, marital status and age, are known by their usual "
            "column names. Unless `credit.allow_protected` names one, it is left out of both models and of the "
            "feature search.",
            tables.table(["Input", "Why"], rows) if rows else "No input was excluded or unusable.",
            *(leak_warnings or ["Suspected leaks: none was found."]),
        ],
    )
