"""Single faults for `Forked(prepare=...)`: each function returns one that runs in the worker."""

from functools import partial


def fail_on_action(action):
    """A bug in the engine that one message sets off."""
    return partial(_fail_on_action, action)


def damage_batches_holding(text):
    """Bytes that rot between the broker's disk and the worker."""
    return partial(_damage_batches_holding, text)


def _fail_on_action(action):
    from lendstream.engine.applicants import Applicants

    apply = Applicants.apply

    def buggy_apply(self, arrivals):
        if any(getattr(part, "action", None) == action for arrival in arrivals for part in arrival):
            raise ZeroDivisionError
        apply(self, arrivals)

    Applicants.apply = buggy_apply


def _damage_batches_holding(text):
    from lendstream.streams.worker import fetcher

    read = fetcher.read_committed
    fetcher.read_committed = lambda data, *rest: read(data.replace(text, text.upper()), *rest)
