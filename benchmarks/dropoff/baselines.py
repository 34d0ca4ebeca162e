"""What the model is compared with. Each takes training and test rows, and scores every test row."""

from copy import deepcopy

import numpy as np
import polars as pl
import torch
import xgboost
from torch import nn
from torch.nn import functional

from lendstream.events.outputs import MAX_JOURNEY_STEPS

_CHECKED_SHARE = 0.15
_BATCH, _MOST_EPOCHS, _PATIENCE = 64, 30, 3
_POSTS_CLASS_WEIGHT = 3.06

_TIME = pl.col("time")
_TIMINGS = {"gap": _TIME.diff().over("journey"), "elapsed": _TIME - _TIME.first().over("journey")}
_NUMBERS = pl.col("^number:.*$").forward_fill().over("journey")


def _tokens(training, steps):
    """Actions by number, with zero for those that training lacks."""
    actions = training["action"].unique().sort()
    return steps["action"].replace_strict(actions, range(1, len(actions) + 1), default=0).to_numpy(), len(actions) + 1


def _checked(count, seed):
    """The journeys that decide when to stop."""
    return np.random.default_rng(seed).random(count) < _CHECKED_SHARE


def _journey_of_row(steps):
    return steps["journey"].rle_id().to_numpy().astype(np.int64)


def boosted_counts(training, test, seed):
    """XGBoost on the count of each action so far, the last action, the timings and the numeric attributes."""

    def inputs(steps):
        tokens, count = _tokens(training, steps)
        last = pl.from_numpy(np.eye(count, dtype=np.int32)[tokens])
        counts = last.select(pl.all().cum_sum().over(steps["journey"]))
        return np.hstack([last, counts, steps.select("step", _NUMBERS, **_TIMINGS)])

    rows, labels, journeys = inputs(training), training["label"].to_numpy(), _journey_of_row(training)
    checked = _checked(journeys[-1] + 1, seed)[journeys]
    settings = {"max_depth": 5, "learning_rate": 0.05, "subsample": 0.8, "colsample_bytree": 0.8, "n_jobs": 1}
    trial = xgboost.XGBClassifier(n_estimators=1000, early_stopping_rounds=30, random_state=seed, **settings)
    trial.fit(rows[~checked], labels[~checked], eval_set=[(rows[checked], labels[checked])], verbose=False)
    model = xgboost.XGBClassifier(n_estimators=trial.best_iteration + 1, random_state=seed, **settings)
    return model.fit(rows, labels).predict_proba(inputs(test))[:, 1]


class _Gru(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gru = nn.GRU(width, 30, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(30, 1))

    def forward(self, inputs):
        return self.head(self.gru(inputs)[0]).squeeze(2)


class _Cnn(nn.Module):
    """Causal, and dilated so that the last step sees all the others."""

    def __init__(self, width):
        super().__init__()
        self.first = nn.Conv1d(width, 32, 1)
        self.layers = nn.ModuleList(nn.Conv1d(32, 32, 3, dilation=2**depth) for depth in range(4))
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Conv1d(32, 1, 1))

    def forward(self, inputs):
        hidden = self.first(inputs.transpose(1, 2))
        for layer in self.layers:
            hidden = hidden + layer(functional.pad(hidden, (2 * layer.dilation[0], 0))).relu()
        return self.head(hidden).squeeze(1)


def posts_gru(training, test, seed):
    """One-hot actions, 30 units, a class weight of 3.06, and a loss on each journey's last step only."""
    inputs = [np.eye(count)[tokens] for tokens, count in (_tokens(training, steps) for steps in (training, test))]
    return _fit(_Gru, training, test, inputs, seed, every_step=False, class_weight=_POSTS_CLASS_WEIGHT)


def cnn(training, test, seed):
    """Trained on every step, with the timings and the numeric attributes."""

    def logs(steps):
        numbers = steps.select("step", _NUMBERS, **_TIMINGS).fill_null(0).to_numpy()
        return np.sign(numbers) * np.log1p(np.abs(numbers))

    def inputs(steps):
        tokens, count = _tokens(training, steps)
        return np.hstack([np.eye(count)[tokens], (logs(steps) - seen.mean(axis=0)) / seen.std(axis=0)])

    seen = logs(training)
    return _fit(_Cnn, training, test, [inputs(training), inputs(test)], seed, every_step=True, class_weight=1.0)


def _padded(steps, rows):
    """The rows as [journey, step, ...], and which places hold one."""
    journeys = _journey_of_row(steps)
    taken = torch.tensor(np.arange(MAX_JOURNEY_STEPS) < np.bincount(journeys)[:, None])
    padded = torch.zeros(*taken.shape, *rows.shape[1:])
    padded[taken] = torch.tensor(rows, dtype=torch.float32)
    return padded, taken


def _fit(make_network, training, test, inputs, seed, every_step, class_weight):
    torch.manual_seed(seed)
    (rows, taken), (labels, _) = _padded(training, inputs[0]), _padded(training, training["label"].to_numpy())
    counted = taken if every_step else taken & ~functional.pad(taken[:, 1:], (0, 1))
    network = make_network(rows.shape[2])
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    cross_entropy = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(class_weight))

    def loss(journeys):
        return cross_entropy(network(rows[journeys])[counted[journeys]], labels[journeys][counted[journeys]])

    checked = torch.tensor(_checked(len(rows), seed))
    fitted, epochs = torch.where(~checked)[0], []
    while len(epochs) < _MOST_EPOCHS:
        network.train()
        for batch in fitted[torch.randperm(len(fitted))].split(_BATCH):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()
        network.eval()
        epochs.append((loss(checked).item(), len(epochs), deepcopy(network)))
        _, best_epoch, best = min(epochs)
        if len(epochs) > best_epoch + _PATIENCE:
            break
    test_rows, test_taken = _padded(test, inputs[1])
    return best(test_rows)[test_taken].sigmoid().detach().numpy()
