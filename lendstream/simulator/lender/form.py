"""The lender's application form: its pages, their fields, and the verbs that using it leaves in the log."""

from typing import NamedTuple


class Page(NamedTuple):
    name: str
    fields: str
    # Log-odds, against an ordinary page, of leaving at each field.
    hurdle: float = 0
    # The chance of having to come back later, say with a document.
    pause: float = 0.01
    # Verbs that belong to this page alone, and the chance of each.
    extras: tuple[tuple[str, float], ...] = ()


PAGES = (
    Page("loan", "amount term purpose payday", 0.0, extras=(("use_calculator", 0.4),)),
    Page("person", "first_name last_name birth_date gender marital_status dependants", -0.4, 0.05),
    Page("contact", "email phone password contact_hours", 0.2, 0.08, (("confirm_phone", 0.9),)),
    Page("identity", "ssn id_type id_number citizenship", 1.3, 0.2),
    Page("address", "street city state zip housing housing_cost move_in_date", -0.3, 0.04),
    Page("work", "employment employer industry job_title start_date work_phone", -0.5, 0.06),
    Page("income", "income pay_frequency other_income expenses debts", -0.2, 0.14),
    Page("bank", "bank_name account_type routing_number account_number", 0.0, 0.22, (("connect_bank", 0.7),)),
    Page("documents", "id_front id_back selfie pay_stub bank_statement", -0.5, 0.5, (("retake_photo", 0.3),)),
    Page("references", "reference_name reference_phone relationship education", -1.2, 0.08),
    Page("review", "autopay credit_check privacy terms signature", -1.0, 0.12, (("download_agreement", 0.3),)),
)
# Fields that take many people several tries.
AWKWARD_FIELDS = {
    "password", "ssn", "id_number", "start_date", "routing_number", "account_number", "id_front", "selfie", "pay_stub",
    "bank_statement",
}  # fmt: skip
OPTIONAL_FIELDS = {"gender", "marital_status", "contact_hours", "industry", "work_phone", "other_income", "education"}

VERBS = (
    *("start_application", "save_for_later", "resume_application", "submit_application"),
    *("view_rates", "view_faq", "open_chat"),
    *(f"{verb}_{page.name}" for page in PAGES for verb in ("view", "save", "back_to")),
    *(verb for page in PAGES for verb, _ in page.extras),
    *(
        f"{verb}_{field}"
        for page in PAGES
        for field in page.fields.split()
        for verb in ("focus", "enter", "error", "help")
    ),
)
