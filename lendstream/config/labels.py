"""The `[labels]` section: when an outcome counts as known."""

from lendstream.config.section import Section


class LabelSettings(Section):
    pass
