"""Tune `fit` with Optuna, and end weak trials early."""

import optuna
import torch
from torch_geometric.data import Data
from torch_geometric.utils import stochastic_blockmodel_graph

from pyg_sage_ext import fit

torch.manual_seed(0)
optuna.logging.set_verbosity(optuna.logging.WARNING)

y = torch.arange(3).repeat_interleave(150)
edge_index = stochastic_blockmodel_graph([150] * 3, 0.004 + 0.05 * torch.eye(3))
data = Data(x=torch.eye(3)[y] + torch.randn(450, 3), edge_index=edge_index, y=y)
# With split_seed, all trials are judged on the same validation nodes, whatever their seed.
fixed = {"epochs": 15, "split_seed": 0, "progress": False}


def objective(trial):
    def on_epoch(record):
        trial.report(record["val"], record["epoch"])
        if trial.should_prune():
            raise optuna.TrialPruned

    settings = {
        "lr": trial.suggest_float("lr", 1e-4, 0.1, log=True),
        "dropout": trial.suggest_float("dropout", 0, 0.6),
        "hidden_channels": trial.suggest_categorical("hidden_channels", [16, 64]),
    }
    trained = fit(data, seed=trial.number, on_epoch=on_epoch, baselines=False, **fixed, **settings)
    return trained.report["val"]


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=3),
)
study.optimize(objective, n_trials=8)
print(f"best settings: {study.best_params}")

# The test score is read once, after all choices are made.
best = fit(data, seed=study.best_trial.number, **fixed, **study.best_params)
print(f"test accuracy: {best.report['test']:.3f}")
