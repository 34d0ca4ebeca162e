from pathlib import Path

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(
    *histories: Path,
    bundle: Path | None = None,
    out: Path | None = None,
    config: Path | None = None,
    overwrite: bool = False,
    speed: float | None = None,
    warm: bool = False,
    kafka: KafkaOptions = DEFAULT_KAFKA,
) -> None:
    """Score a history in process (--bundle and --out), or publish it to Kafka (--broker).

    Parameters
    ----------
    histories
        One history, or several to be read as one.
    bundle
        In process: the models to score with.
    out
        In process: the folder for one JSON Lines file per output topic.
    config
        In process: a TOML file with the policy.
    overwrite
        In process: replace the folder if it exists.
    speed
        To Kafka: how many times faster than real time. Unpaced without it.
    warm
        To Kafka: only fill the workers' state, with no outputs and no timers.
    """
    from lendstream._util.progress import notice
    from lendstream.errors import UserError
    from lendstream.history.reader import History

    if not (bundle or out or config):
        if not kafka.names_broker():
            raise UserError("say where to replay: --bundle BUNDLE --out FOLDER in process, or --broker HOST:PORT.")
        from lendstream.simulator.kafka_replay import publish_history

        publish_history(History.open(*histories), kafka.settings(), speed=speed, warm=warm)
        return
    if kafka.broker or speed is not None or warm:
        raise UserError(
            "--bundle, --out and --config replay in process; --broker, --speed and --warm go to Kafka. Choose one."
        )
    if bundle is None or out is None:
        raise UserError("an in-process replay needs both --bundle BUNDLE and --out FOLDER.")
    from lendstream.api.scoring import replay

    counts = replay(History.open(*histories), bundle, config, out=out, overwrite=overwrite).counts
    notice(
        f"Wrote {out}: " + (", ".join(f"{count:,} {topic}" for topic, count in sorted(counts.items())) or "no outputs")
    )
