"""The `[engine]` section: how long the engine waits and remembers."""

from lendstream.config.section import Section, duration
from lendstream.times import Duration


class EngineSettings(Section):
    max_lateness_ms: Duration = duration("max_lateness", "7d")
    consent_memory_ms: Duration = duration("consent_memory", "730d")
    entity_timeout_ms: Duration = duration("entity_timeout", "15s")
