from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(*, kafka: KafkaOptions = DEFAULT_KAFKA) -> None:
    """Stop all contact with applicants, with no restart. Scores and staff alerts go on."""
    from lendstream._util.progress import notice
    from lendstream.streams.deployments import set_paused

    set_paused(kafka.settings(), True)
    notice("Contacts are paused until `lendstream resume`.")
