from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(*, json: bool = False, kafka: KafkaOptions = DEFAULT_KAFKA) -> None:
    """Show how far the workers and ingest are behind in each partition, even when they are all down.

    Messages behind an open transaction count too, also on the output topics.

    Parameters
    ----------
    json
        Print JSON Lines in place of a table.
    """
    import msgspec

    from lendstream._util.progress import notice
    from lendstream.streams.lag import measure_lag

    lags = measure_lag(kafka.settings())
    if json:
        print(msgspec.json.Encoder().encode_lines(lags).decode(), end="")
    else:
        width = max(16, *(len(lag.topic) + 1 for lag in lags))
        print(f"{'topic':<{width}}{'partition':>9}{'messages':>12}{'seconds':>12}")
        for lag in lags:
            print(f"{lag.topic:<{width}}{lag.partition:>9}{lag.messages:>12}{lag.seconds:>12.1f}")
        total = sum(lag.messages for lag in lags)
        print(f"{'total':<{width + 9}}{total:>12}{max(lag.seconds for lag in lags):>12.1f}")
    for lag in lags:
        if lag.lost:
            notice(f"Retention deleted {lag.lost:,} unread messages of {lag.topic} partition {lag.partition}.")
