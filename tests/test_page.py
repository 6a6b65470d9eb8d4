"""The report as a page, and the figures of each layer in it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
import writers
from support import Function, mlp
from torch import nn

import ptekit
from ptekit.report import Detail

NAME = '</title><script>document.title="run"</script>"><img src=x>'
_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
_FLAGS += " --disable-component-update --disable-sync"
_DRIVER = """<script>
  const type = (input, value) => {
    input.value = value;
    input.dispatchEvent(new Event("input", { bubbles: true }));
  };
  const canvas = document.querySelector(".canvas"), narrow = canvas.offsetWidth;
  type(document.querySelector("[data-zooms]"), 2);
  type(document.querySelector("[data-filters]"), "BLOCK.49.");
  const shown = document.querySelectorAll(".all tbody tr:not([hidden])").length;
  [...document.querySelectorAll(".canvas a.time")].at(7).click();
  document.body.dataset.seen = JSON.stringify({
    zoom: Math.round(canvas.offsetWidth / narrow), shown, heading: document.querySelector("h1").textContent,
    chosen: document.querySelector("details[open] .chosen td").textContent, images: document.images.length,
  });
</script>"""


@pytest.fixture(scope="module")
def report():
    """One layer needs a wider type, and one operation the CPU."""
    torch.manual_seed(0)
    quiet, loud = nn.Linear(64, 64), nn.Linear(64, 64)
    module = Function(lambda x, quiet, loud: (0.01 * quiet(x) + loud(x)).cumsum(1), quiet=quiet, loud=loud)
    model, data = ptekit.Model(module, (torch.randn(256, 64),), name=NAME), list(torch.randn(8, 256, 64))
    return ptekit.export(model, precision="int4", data=data, min_sqnr=32, detail=True).report


def test_each_layer_has_its_place_type_error_and_time(report):
    layers = {layer.module or layer.operator: layer for layer in report.detail.layers}
    quiet, loud, total = layers["quiet"], layers["loud"], layers["aten::cumsum"]
    assert [(x.place, x.widened_to) for x in (quiet, loud, total)] == [
        ("delegate", None),
        ("delegate", "int8-dynamic"),
        ("cpu", None),
    ]
    assert 15 < quiet.sqnr_db < 28 < 35 < loud.sqnr_db and quiet.shape == "[256, 64]" and min(loud.ms, total.ms) > 0
    first, *_ = report.search
    (chosen,) = (step for step in report.search if step.is_chosen)
    assert (first.widened, chosen.widened) == (0, 1) and chosen.loss <= 1 < first.loss and chosen.time > first.time
    assert ptekit.Report.from_json(report.to_json()) == report


def test_a_language_models_layers_are_followed_through_its_cache(tmp_path):
    writers.causal(tmp_path, num_hidden_layers=1)
    program = ptekit.export(tmp_path, precision="int8-dynamic", context=16, data="random", detail=True)
    (attention,) = (x for x in program.report.detail.layers if x.operator == "ptekit::attend")
    assert (attention.module, attention.place) == ("model.layers.0.self_attn", "cpu")
    assert attention.ms > 0 and 20 < attention.sqnr_db < 60


def test_the_page_needs_nothing_else_and_a_notebook_shows_it(report):
    page = report.to_html()
    assert NAME not in page and not re.search(r"<link|<img|https?:|url\(|@import", page)
    assert html.unescape(re.search('srcdoc="([^"]*)"', report._repr_html_())[1]) == page
    assert "detail=True" in ptekit.export(mlp(), (torch.ones(1, 16),), check=False)._repr_html_()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_names_stay_text_and_5000_operations_stay_usable(report, tmp_path):
    layer = report.detail.layers[0]
    layers = [layer.model_copy(update={"module": f"block.{n // 100}.{NAME}{n}", "ms": 1 + n % 7}) for n in range(5000)]
    large = report.model_copy(update={"detail": Detail(layers=layers, by_operator=())})
    (page := tmp_path / "report.html").write_text(large.to_html().replace("</html>", _DRIVER))
    flags = [*_FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = subprocess.run(["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search('data-seen="([^"]*)"', dom.stdout)[1]))
    assert seen == {"zoom": 4, "shown": 100, "heading": NAME, "chosen": f"block.0.{NAME}7", "images": 0}
