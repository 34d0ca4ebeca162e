"""Small valid messages, for tests of the Kafka clients and the services."""

import base64
import hashlib

from lendstream.times import HOUR_MS, format_time, now_ms


def event(event_id="e1", applicant_id="u1", **fields):
    return {"event_id": event_id, "applicant_id": applicant_id, "time": now_ms(), **fields}


def output(output_id, **fields):
    common = {"applicant_id": "u1", "application_id": "a1", "time": format_time(now_ms()), "bundle": "b", "policy": "p"}
    return {"id": output_id, **common, **fields}


def dropoff_score(output_id, **fields):
    return output(output_id, step=1, action="login", p_dropoff=0.25) | fields


def credit_score(output_id, **fields):
    score = {"p_approve": 0.5, "p_draw": 0.5, "p_default": 0.125, "targets": {}, "features": {}, "model": "msis"}
    return output(output_id, **score, incomplete_features=[], reasons=[]) | fields


def intervention(output_id, **fields):
    rule = {"rule": "stalled", "trigger": "stalled", "channel": "sms", "reason": "silent", "arm": "contact"}
    return output(output_id, **rule, status="send", replayed=False, expires=format_time(now_ms() + HOUR_MS)) | fields


def dead_letter(letter_id, topic, message, offset=0, partition=0, error="set aside"):
    return {
        "id": letter_id,
        "topic": topic,
        "partition": partition,
        "offset": offset,
        "error": error,
        "original": base64.b64encode(message[: 64 * 1024]).decode(),
        "length": len(message),
        "sha256": hashlib.sha256(message).hexdigest(),
    }
