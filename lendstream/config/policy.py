"""The `[policy]` section."""

from lendstream.config.section import Section


class Policy(Section):
    pass
