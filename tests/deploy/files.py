"""Reads deploy/."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def alerts():
    return {rule["alert"]: rule for group in read_yaml("prometheus/alerts.yml")["groups"] for rule in group["rules"]}


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/lendstream.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


def kubernetes_objects():
    names = read_yaml("kubernetes/kustomization.yaml")["resources"] + ["ingest.yaml"]
    return [one for name in names for one in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())]
