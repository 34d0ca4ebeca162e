"""The `[dropoff]` section: how the drop-off model is trained."""

from lendstream.config.section import Section


class DropoffSettings(Section):
    pass
