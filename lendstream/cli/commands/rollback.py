from lendstream.cli.kafka_options import DEFAULT_KAFKA, KafkaOptions


def run(*, wait: float = 60, kafka: KafkaOptions = DEFAULT_KAFKA) -> None:
    """Have the running workers go back to the bundle that served before this one.

    Parameters
    ----------
    wait
        Seconds to wait for the workers to confirm.
    """
    from lendstream._util.progress import notice
    from lendstream.events.control import Rollback
    from lendstream.streams.commanding import command_workers

    command_workers(kafka.settings(), Rollback(), wait)
    notice("The previous bundle is serving again.")
