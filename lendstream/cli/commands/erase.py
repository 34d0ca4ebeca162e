from pathlib import Path

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(
    applicant_id: str,
    /,
    *,
    history: Path | None = None,
    monitor_dir: Path | None = None,
    wait: float = 120,
    kafka: KafkaOptions = DEFAULT_KAFKA,
) -> None:
    """Erase one person for good, check that they are gone, and print a receipt as JSON.

    The workers, the recorder and the monitor each act on the request. The options say where to check.

    Parameters
    ----------
    applicant_id
        The person.
    history
        The recorder's --out.
    monitor_dir
        The monitor's --data-dir.
    wait
        Seconds to wait for all of them.
    """
    import msgspec

    from lendstream.analysis.privacy.erasure import erase
    from lendstream.analysis.privacy.export import places_of
    from lendstream.errors import UserError

    settings = kafka.settings()
    with places_of(settings, applicant_id, [history] if history else [], monitor_dir) as places:
        receipt = erase(settings, applicant_id, places, history, wait)
    print(msgspec.json.format(msgspec.json.encode(receipt)).decode())
    if receipt.not_yet_erased:
        raise UserError(
            f"after {wait:g} s, data remains in: {', '.join(receipt.not_yet_erased)}. The request stands, and is "
            "carried out when their services run. Repeat the command to check again."
        )
