"""Prints credit scores with the typed subscriber. Usage: subscribe_lendstream.py HOST:PORT PREFIX"""

import sys

from lendstream.config.kafka import KafkaSettings
from lendstream.events import CreditScore
from lendstream.streams.subscriber import Subscriber

broker, prefix = sys.argv[1:]

with Subscriber(CreditScore, KafkaSettings(broker=broker, prefix=prefix), group=f"{prefix}.example") as scores:
    for score in scores:
        print(score.application_id, score.p_default, flush=True)
