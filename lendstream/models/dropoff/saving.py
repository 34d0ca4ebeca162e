"""Writes a trained model as the files that `DropoffScorer` loads."""

from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from lendstream.models.dropoff.calibration import Calibration
from lendstream.models.dropoff.codes import STEP
from lendstream.models.dropoff.encoder import Encoder, Vocabulary
from lendstream.models.dropoff.memory import STATE
from lendstream.models.dropoff.network import MEMBERS, Network
from lendstream.models.dropoff.scorer import DESCRIPTION, GRAPH, Description
from lendstream.models.export import export_graph

# A GRU's state lies between -1 and 1, so 16-bit fixed point keeps it to 3e-5 in half the bytes.
_STATE_SCALE = np.iinfo(STATE).max - 1
_MOST_LOG_ODDS = 12


class _Step(nn.Module):
    """One action of each journey: the calibrated score, and the next state."""

    def __init__(self, network: Network, calibration: Calibration) -> None:
        super().__init__()
        self.network = network
        # Steps count from one.
        self.slopes = torch.tensor([0, *calibration.slopes / MEMBERS], dtype=torch.float32)
        self.shifts = torch.tensor([0, *calibration.shifts], dtype=torch.float32)

    def forward(self, codes: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        gates, context = self.network.embed(codes)
        state = self.network.advance(gates, state.transpose(0, 1).float() * (1 / _STATE_SCALE))
        # Added one by one, as a reduction's order depends on the number of rows.
        first, *others = self.network.judge(state, context).split(1)
        steps = codes[:, STEP]
        odds = sum(others, first) * self.slopes.index_select(0, steps) + self.shifts.index_select(0, steps)
        p_dropoff = torch.sigmoid(odds.clamp(-_MOST_LOG_ODDS, _MOST_LOG_ODDS))
        return p_dropoff.view(-1), (state * _STATE_SCALE).to(torch.int16).transpose(0, 1)


def save_model(folder: Path, network: Network, calibration: Calibration, vocabulary: Vocabulary) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    example = {
        "codes": torch.zeros(2, Encoder(vocabulary).width, dtype=torch.int32),
        "state": torch.zeros(2, MEMBERS, network.units, dtype=torch.int16),
    }
    export_graph(_Step(network, calibration), folder / GRAPH, example, ["p_dropoff", "next_state"])
    (folder / DESCRIPTION).write_bytes(msgspec.json.encode(Description(vocabulary, MEMBERS, network.units)))
