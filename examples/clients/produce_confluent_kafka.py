"""Submits one application with confluent-kafka. Usage: produce_confluent_kafka.py HOST:PORT TOPIC APPLICANT_ID"""

import json
import sys
import time
import uuid

from confluent_kafka import Producer

broker, topic, applicant_id = sys.argv[1:]
application = {
    "event_id": str(uuid.uuid4()),
    "applicant_id": applicant_id,
    "application_id": str(uuid.uuid4()),
    "time": int(time.time() * 1000),
    "attributes": {"amount": 900, "income": 2100},
}

# With librdkafka's default partitioner, the workers would have to reroute most messages.
producer = Producer({"bootstrap.servers": broker, "partitioner": "murmur2_random", "enable.idempotence": True})
errors = []
producer.produce(topic, json.dumps(application), applicant_id, on_delivery=lambda error, _: errors.append(error))
if producer.flush(30) or any(errors):
    sys.exit(f"not delivered: {errors}")
