from typing import Annotated

from cyclopts import Parameter, validators

from lendstream.cli.options import DEFAULT_KAFKA, KafkaOptions


def run(
    *,
    partitions: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=1024))] = None,
    replicas: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=16))] = None,
    kafka: KafkaOptions = DEFAULT_KAFKA,
) -> None:
    """Create the topics that are missing, and check them all. Safe to repeat.

    Parameters
    ----------
    partitions
        The most workers that can share the load. Default: that of the existing input topics, or 4.
    replicas
        Copies of each partition. Default: that of the existing input topics, or one per broker up to 3.
    """
    from lendstream.streams.topics import ensure_topics

    settings = kafka.settings()
    layout = ensure_topics(settings, partitions, replicas)
    width = max(len(settings.topic(name)) for name in layout.topics)
    print(f"{'topic':<{width}}  partitions  replicas  cleanup")
    for name, topic in layout.topics.items():
        cleanup = topic.config["cleanup.policy"]
        print(f"{settings.topic(name):<{width}}  {topic.partition_count:>10}  {topic.replicas:>8}  {cleanup}")
