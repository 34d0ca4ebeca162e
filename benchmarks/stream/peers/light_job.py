"""The light job: validate an event, update about 300 bytes of state with one GRU step, and emit a score."""

import math
import zlib
from datetime import datetime

import torch
from pydantic import BaseModel

VERBS, UNITS = 273, 64

torch.set_num_threads(1)
torch.manual_seed(0)
# The bare operator on reused buffers, and the head in numpy, take half the time of torch's modules.
_weights = [weight.detach() for weight in torch.nn.GRUCell(16, UNITS).parameters()]
_embeddings = list(torch.randn(VERBS, 1, 16))
_head = torch.randn(UNITS).numpy()
_hidden = torch.zeros(1, UNITS)
_hidden_bytes = _hidden.numpy().data.cast("B")
_NO_STATE = bytes(_hidden_bytes)
_for_good = torch.inference_mode()
_for_good.__enter__()


class Activity(BaseModel):
    event_id: str
    applicant_id: str
    time: datetime
    action: str
    application_id: str | None = None
    attributes: dict[str, bool | int | float | str | None] | None = None


def score(message: bytes, state: bytes | None) -> tuple[bytes, dict]:
    event = Activity.model_validate_json(message)
    _hidden_bytes[:] = state or _NO_STATE
    hidden = torch.gru_cell(_embeddings[zlib.crc32(event.action.encode()) % VERBS], _hidden, *_weights).numpy()[0]
    probability = 1 / (1 + math.exp(-_head.dot(hidden)))
    return hidden.tobytes(), {"id": event.event_id, "time": event.time.isoformat(), "p_dropoff": probability}
