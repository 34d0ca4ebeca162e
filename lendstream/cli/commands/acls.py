from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(*, json: bool = False, kafka: KafkaOptions = DEFAULT_KAFKA) -> None:
    """List the Kafka ACLs that each service needs. It connects to nothing.

    `operator` is whoever runs the other commands. A subscriber needs only Read on its topic and on its group.

    Parameters
    ----------
    json
        Print JSON Lines in place of tables.
    """
    from dataclasses import asdict

    import msgspec

    from lendstream._util.terminal import text_table
    from lendstream.streams.acls import acls_by_service

    for service, acls in acls_by_service(kafka.settings()).items():
        if json:
            print(
                msgspec.json.Encoder().encode_lines([{"service": service} | asdict(acl) for acl in acls]).decode(),
                end="",
            )
        else:
            rows = [(acl.operation, acl.resource, acl.name, "prefixed" if acl.prefixed else "literal") for acl in acls]
            print(text_table(service, ("operation", "resource", "name", "pattern"), rows, text_columns=4), end="\n\n")
