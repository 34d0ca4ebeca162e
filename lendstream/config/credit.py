"""The `[credit]` section: how the credit model is trained."""

from lendstream.config.section import Section


class CreditSettings(Section):
    pass
