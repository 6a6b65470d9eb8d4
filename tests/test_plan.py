import json

import pytest
import torch
from support import captured, mlp
from torch import nn

import ptekit
from ptekit.capture.names import node_refs
from ptekit.plan import NodeRef

OPTIONS = {"args": (torch.ones(1, 256),), "bare": True, "check": False}


def two_layers():
    return nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))


def test_a_saved_plan_replays_to_the_same_bytes(tmp_path):
    model = two_layers()
    first = ptekit.export(model, precision="int8-dynamic", **OPTIONS)
    first.save(tmp_path / "m.pte", plan=True)
    assert ptekit.export(model, plan=tmp_path / "m.plan.json", **OPTIONS).buffer == first.buffer


def test_an_edited_plan_is_obeyed_or_its_fault_named(tmp_path):
    plan = ptekit.export(two_layers(), precision="int8-dynamic", **OPTIONS).plan.to_dict()

    def replay(model=None, **edits):
        (tmp_path / "plan.json").write_text(json.dumps(plan | edits), encoding="utf-8-sig")
        return ptekit.export(model or two_layers(), plan=tmp_path / "plan.json", **OPTIONS)

    assert 5 < len(replay(keep_float=[{"module": "2", "operator": "aten::linear"}]).buffer) / 256**2 < 5.5
    for edits, message in [
        ({"keep_float": [{"module": "3", "operator": "aten::linear"}]}, "no such operation"),
        ({"rewrites": ["fold_constant"]}, "Nearest: fold_constants"),
        ({"rewrite": []}, "rewrite: unknown key"),
        ({"version": 2}, "a newer ptekit"),
        ({"model": nn.Linear(256, 256)}, "another graph"),
    ]:
        with pytest.raises(ptekit.PtekitError, match=message):
            replay(**edits)


def test_a_plan_and_other_options_may_not_disagree():
    plan = ptekit.Plan(target="xnnpack", precision="fp16", fingerprint="", rewrites=())
    with pytest.raises(ptekit.PtekitError, match="the plan is for fp16"):
        ptekit.export(mlp(), plan=plan, precision="fp32")


def test_a_report_and_plan_without_the_optional_fields_open():
    plan = {"target": "xnnpack", "precision": "fp32", "fingerprint": "0", "rewrites": [], "keep_float": []}
    report = {"version": 1, "model": "m", "target": "xnnpack", "precision": "fp32", "size_bytes": 1, "inputs": []}
    report |= {"delegation": {"partitions": 1, "delegated": 1, "on_cpu": []}, "check": {"evidence": "ran"}}
    opened = ptekit.Report.from_json(json.dumps(report | {"plan": plan, "notes": [], "seconds": {}}))
    assert (opened.plan.keep_on_cpu, opened.check.passed, opened.dry_run) == ((), True, False)
    assert ptekit.Report.from_json(opened.to_json()) == opened


def test_nodes_are_named_by_module_call_operator_and_ordinal():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(self.layer(x).sin()).sin()

    assert list(node_refs(captured(Twice(), torch.ones(1, 2)).graph.module.graph)) == [
        NodeRef(module="layer", call=0, operator="aten::linear"),
        NodeRef(module="", operator="aten::sin", ordinal=0),
        NodeRef(module="layer", call=1, operator="aten::linear"),
        NodeRef(module="", operator="aten::sin", ordinal=1),
    ]


def test_a_plans_precision_and_its_rewrites_must_agree():
    model, example = mlp(), (torch.randn(1, 16),)
    edited = ptekit.export(model, example, check=False).plan.model_copy(update={"precision": "fp16"})
    with pytest.raises(ptekit.PtekitError, match="End them with to_half"):
        ptekit.export(model, example, plan=edited)
