from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(*, kafka: KafkaOptions = DEFAULT_KAFKA) -> None:
    """Let contacts go on after a pause. Those that the pause suppressed are not sent."""
    from lendstream._util.progress import notice
    from lendstream.streams.deployments import set_paused

    set_paused(kafka.settings(), False)
    notice("Contacts are resumed.")
