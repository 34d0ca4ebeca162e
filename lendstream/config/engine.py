"""The `[engine]` section: how long the engine waits and remembers."""

from lendstream.config.section import Section, duration
from lendstream.times import Duration


class EngineSettings(Section):
    max_lateness_ms: Duration = duration(
        "max_lateness", "7d", description="How late an application may arrive and still be scored."
    )
    consent_memory_ms: Duration = duration(
        "consent_memory",
        "730d",
        description="Consent is forgotten after this long with no consent, application, outcome or nudge.",
    )
    entity_timeout_ms: Duration = duration(
        "entity_timeout",
        "15s",
        description="How long a live application waits for other partitions before it is referred.",
    )
