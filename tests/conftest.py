from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# By default Hypothesis also samples constants from the imported modules, which would make a seeded test's
# examples depend on the tests that ran before it.
providers._get_local_constants = providers.Constants
