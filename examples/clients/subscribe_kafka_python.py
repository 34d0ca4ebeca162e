"""Prints credit scores with kafka-python. Usage: subscribe_kafka_python.py HOST:PORT TOPIC"""

import json
import sys

from kafka import KafkaConsumer

broker, topic = sys.argv[1:]

# By default it would also show the scores of aborted transactions.
scores = KafkaConsumer(topic, bootstrap_servers=broker, isolation_level="read_committed", auto_offset_reset="earliest")
for message in scores:
    score = json.loads(message.value)
    print(score["application_id"], score["p_default"], flush=True)
