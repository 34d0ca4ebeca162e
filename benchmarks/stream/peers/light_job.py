"""The light job: validate an event, update about 300 bytes of state with one GRU step, and emit a score."""

import zlib
from datetime import datetime

import numpy as np
import torch
from pydantic import BaseModel

VERBS, UNITS = 273, 64

torch.set_num_threads(1)
torch.set_grad_enabled(False)
torch.manual_seed(0)
_cell, _head = torch.nn.GRUCell(16, UNITS), torch.nn.Linear(UNITS, 1)
_embeddings = list(torch.randn(VERBS, 1, 16))


class Activity(BaseModel):
    event_id: str
    applicant_id: str
    time: datetime
    action: str
    application_id: str | None = None
    attributes: dict[str, bool | int | float | str | None] | None = None


def score(message: bytes, state: bytes | None) -> tuple[bytes, dict]:
    event = Activity.model_validate_json(message)
    hidden = torch.from_numpy(np.frombuffer(state, np.float32).copy()[None]) if state else None
    hidden = _cell(_embeddings[zlib.crc32(event.action.encode()) % VERBS], hidden)
    output = {"id": event.event_id, "time": event.time.isoformat(), "p_dropoff": _head(hidden).sigmoid().item()}
    return hidden.numpy().tobytes(), output
