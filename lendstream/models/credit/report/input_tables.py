"""The report's sections on inputs: their importance, their checks, and those that were left out."""

import numpy as np

from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.description import Description
from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.input_selection import Selection
from lendstream.models.credit.recipes import Model
from lendstream.models.credit.report.overview import omitted_by_cause
from lendstream.models.credit.training_set import TrainingSet
from lendstream.models.input_checks import InputProfile
from lendstream.reports import Section, charts, tables

_MOST_CHARTED = 20
_FACTS = {
    "network": "Weight of the MSIS ensemble",
    "linear": "Weight of the direct path from each input",
    "trees": "Weight of the boosted trees",
    "approval_slope": "Change in log-odds for one deviation of the old policy's margin",
}


def importance_section(model: Model, description: Description, values: Floats) -> Section:
    bins = kernels.to_bins(values, model.encoder.is_category)
    importance = np.abs(np.array(description.usual_effects)[np.arange(bins.shape[1]), bins]).mean(axis=0)
    ranked = [
        (description.inputs[index], description.wordings[index], float(importance[index]))
        for index in np.argsort(-importance, kind="stable")
    ]
    text = (
        "A reason is an input that raises an application's risk above what it would be with that input at its typical "
        "value, all else unchanged. Typical is the median, or the commonest value, among all applicants. "
        "Importance is the mean size of that effect over applicants, in log-odds."
    )
    rows = [[item.name, wording.label, wording.write(wording.typical), size] for item, wording, size in ranked]
    return Section(
        "Importance and reasons",
        [
            text,
            charts.bars("The inputs that matter most", {item.name: size for item, _, size in ranked[:_MOST_CHARTED]}),
            tables.table(
                ["Part of the model", "Value"], [[_FACTS[name], value] for name, value in model.facts.items()]
            ),
            tables.folded(
                f"All {len(rows)} inputs", tables.table(["Input", "In reasons", "Typical", "Importance"], rows)
            ),
        ],
    )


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
