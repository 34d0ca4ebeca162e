"""Prints credit scores with confluent-kafka. Usage: subscribe_confluent_kafka.py HOST:PORT TOPIC"""

import json
import sys

from confluent_kafka import Consumer, KafkaException

broker, topic = sys.argv[1:]

consumer = Consumer(
    {
        "bootstrap.servers": broker,
        "group.id": f"{topic}.example",
        "isolation.level": "read_committed",
        "auto.offset.reset": "earliest",
    }
)
consumer.subscribe([topic])
try:
    while True:
        if (message := consumer.poll(1)) is None:
            continue
        if message.error():
            raise KafkaException(message.error())
        score = json.loads(message.value())
        print(score["application_id"], score["p_default"], flush=True)
finally:
    consumer.close()
