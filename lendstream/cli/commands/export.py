from pathlib import Path

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(
    applicant_id: str,
    /,
    *,
    history: list[Path] | None = None,
    monitor_dir: Path | None = None,
    kafka: KafkaOptions = DEFAULT_KAFKA,
) -> None:
    """Print, as JSON, all that the workers' state, the histories and the monitor hold on one person.

    Parameters
    ----------
    applicant_id
        The person.
    history
        A history, recorded or imported. May be repeated.
    monitor_dir
        The monitor's --data-dir.
    """
    import msgspec

    from lendstream.analysis.privacy.export import export, places_of

    with places_of(kafka.settings(), applicant_id, history or [], monitor_dir) as places:
        print(msgspec.json.format(msgspec.json.encode(export(applicant_id, places))).decode())
