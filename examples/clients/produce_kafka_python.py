"""Submits one application with kafka-python. Usage: produce_kafka_python.py HOST:PORT TOPIC APPLICANT_ID"""

import json
import sys
import time
import uuid

from kafka import KafkaProducer

broker, topic, applicant_id = sys.argv[1:]
application = {
    "event_id": str(uuid.uuid4()),
    "applicant_id": applicant_id,
    "application_id": str(uuid.uuid4()),
    "time": int(time.time() * 1000),
    "attributes": {"amount": 900, "income": 2100},
}

# Its default partitioner is Java's murmur2, as Lendstream expects.
producer = KafkaProducer(bootstrap_servers=broker)
producer.send(topic, key=applicant_id.encode(), value=json.dumps(application).encode()).get(timeout=30)
producer.close()
