"""Loads every module of `support` as a plugin, so that its fixtures are available everywhere."""

import pkgutil

from hypothesis import HealthCheck, settings

from tests import support

pytest_plugins = [f"tests.support.{module.name}" for module in pkgutil.iter_modules(support.__path__)]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
