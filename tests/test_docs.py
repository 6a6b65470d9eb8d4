"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

import pytest
import torch
import typer
import typer.main
import writers
from markdown_it import MarkdownIt
from support import Codec, convnet, mlp, needs, sqnr_db
from torch.export import Dim

import ptekit
from ptekit.cli import app
from ptekit.fleet.orders import read_orders
from ptekit.rewrites import REWRITES
from ptekit.targets import choose_precision, find_target
from ptekit.worker import stop_workers

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
CLI = typer.main.get_command(app)


def tokens_of(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def code_blocks(page, language):
    return [token.content for token in tokens_of(page) if token.type == "fence" and token.info == language]


def run(block, **names):
    """Give the names that the block leaves. Those passed in stand for what it assumes."""
    exec(block, names)
    return names


@pytest.fixture(scope="module")
def importable(tmp_path_factory):
    """A folder for the examples that are modules. A worker keeps the path that it started with."""
    with pytest.MonkeyPatch.context() as changes:
        changes.syspath_prepend(folder := tmp_path_factory.mktemp("modules"))
        stop_workers()
        yield folder


@pytest.mark.usefixtures("importable")
class TestPython:
    """A test for each page, named after it. Each unpacks all of the page's blocks, so a new one cannot be missed."""

    @pytest.fixture
    def blocks(self, request, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        (page,) = (page for page in PAGES if self.name_for(page) == request.node.name)
        return code_blocks(page, "python")

    @staticmethod
    def name_for(page):
        return f"test_{Path(page).stem.lower().replace('-', '_')}"

    def test_every_page_with_an_example_has_a_test(self):
        assert [page for page in PAGES if code_blocks(page, "python") and not hasattr(self, self.name_for(page))] == []

    def test_readme(self, blocks):
        (example,) = blocks
        run(example)
        assert ptekit.check("model.pte").evidence == "ran"

    def test_cuda(self, blocks):
        for block in blocks:
            compile(block, "docs/cuda.md", "exec")
        pytest.skip("the examples of docs/cuda.md need a GPU, so only their syntax is checked")

    def test_devices(self, blocks):
        (example,) = blocks
        assert run(example)["outputs"][0].shape == (1, 2)

    def test_extending(self, blocks, importable):
        module, target, rewrite = blocks
        (importable / module.splitlines()[0].removeprefix("# ")).write_text(module)
        report = run(target)["program"].report
        assert (report.target, report.delegation.partitions, report.check.evidence) == ("narrow", 1, "ran")
        with patch.dict(REWRITES):
            assert run(rewrite)["program"].plan.rewrites[-1] == "square_as_product"

    def test_inputs(self, blocks):
        factory, methods = blocks
        net = convnet()
        net[-1] = torch.nn.Linear(8, 2)
        assert ptekit.export(run(factory, net=net)["build"]()).report.check.passed

        images, latents, scale = torch.randn(4, 2, 128), torch.randn(4, 3, 128), torch.randn(16)
        model = Scaled()
        given = {"image": images[0], "images": list(images), "latent": latents[0], "scale": scale}
        given |= {"latents": [{"x": x, "scale": scale} for x in latents]}
        run(methods, ptekit=ptekit, model=model, dynamic_shapes={"x": {0: Dim("n", max=4)}, "scale": None}, **given)
        assert sqnr_db(model.decode(latents[1], scale), ptekit.load("codec.pte").decode(latents[1], scale=scale)) > 50

    def test_language(self, blocks, tmp_path):
        generating, in_an_app = blocks
        module = writers.causal(tmp_path / "smol", num_hidden_layers=1)
        ptekit.export(tmp_path / "smol").save("smol.pte")
        prompt = writers.byte_tokenizer()("Why is the sky blue?").input_ids
        assert run(generating, ptekit=ptekit)["result"].tokens[:4] == writers.greedy(module, prompt, 4)
        # An app has no ptekit, and the runner prints from native code.
        done = subprocess.run([sys.executable, "-c", in_an_app], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0 and "Once upon" in done.stdout, done.stderr

    @needs(find_target("qnn:SM8650"))
    def test_targets(self, blocks):
        (training,) = blocks
        loader = [(torch.randn(32, 16), torch.randint(8, (32,))) for _ in range(4)]
        run(training, ptekit=ptekit, torch=torch, model=mlp(), example=loader[0][0][:1], loader=loader)
        plan = ptekit.inspect("model.pte").source.plan
        assert (plan.target, plan.precision) == ("qnn:SM8650", "int8")

    def test_tester(self, blocks):
        (example,) = blocks
        compare = ptekit.testing.Tester.run_method_and_compare_outputs
        with patch.object(ptekit.testing.Tester, compare.__name__, autospec=True, side_effect=compare) as compared:
            run(example)
        compared.assert_called_once()


class Scaled(Codec):
    def decode(self, x, scale):
        return super().decode(x, gain=scale)["y"]


def commands_of(page):
    """Give the arguments of each call of ptekit on a `$` line, also of one inside `$(...)`."""
    lines = (line for block in code_blocks(page, "console") for line in block.splitlines() if line.startswith("$ "))
    calls = (found for line in lines for found in re.finditer(r"(?:^\$ |&& )ptekit (.*)|\$\(ptekit ([^)]*)\)", line))
    return [shlex.split(call[1] or call[2], comments=True) for call in calls]


def parse(arguments):
    name, *rest = arguments
    options = CLI.commands[name].make_context(name, rest).params
    if options.get("target") not in (None, "cuda"):  # With no architecture, that one asks for a GPU.
        precision = options["precision"]
        choose_precision(find_target(options["target"]), None if precision == "auto" else precision)
    return options


@pytest.mark.parametrize("arguments", [x for page in PAGES for x in commands_of(page)], ids=" ".join)
def test_a_command_parses(arguments):
    assert parse(arguments)


@pytest.mark.parametrize("wrong", ["export m --no-such", "run", "run m --top x", "export m -t portable -p int8"])
def test_a_wrong_command_does_not(wrong):
    with pytest.raises((typer.TyperException, ptekit.PtekitError)):
        parse(wrong.split())


def test_every_command_has_a_row_and_all_but_targets_an_example():
    assert {arguments[0] for page in PAGES for arguments in commands_of(page)} | {"targets"} == set(CLI.commands)
    assert [name for name in CLI.commands if f"| `ptekit {name}" not in (ROOT / "docs/reference.md").read_text()] == []


def test_every_option_is_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    commands = CLI.commands.values()
    options = {name for command in commands for option in command.params for name in option.opts if name[:2] == "--"}
    assert {name for name in options if name not in manual} == set()


def test_the_documented_plan_opens():
    assert ptekit.Plan.from_json(code_blocks("docs/reference.md", "json")[0]).keep_float[0].module == "fc"


def test_the_documented_build_file_opens(tmp_path):
    (tmp_path / "photos").mkdir()
    (path := tmp_path / "ptekit.toml").write_text(code_blocks("docs/build.md", "toml")[0])
    assert "resnet18.a1_in1k.qnn-SM8650.int8" in [order.stem for order in read_orders(path)[1]]


def anchors_of(page):
    """As GitHub makes them."""
    tokens = tokens_of(page)
    headings = (tokens[at + 1].children for at, token in enumerate(tokens) if token.type == "heading_open")
    texts = ("".join(part.content for part in parts).lower() for parts in headings)
    return {re.sub(r"[^\w\- ]", "", text).replace(" ", "-") for text in texts}


def links_of(page):
    """Give the file and the anchor of each relative link and image."""
    parts = (part for token in tokens_of(page) for part in token.children or ())
    urls = (urlsplit(url) for part in parts if (url := part.attrGet("href") or part.attrGet("src")))
    here = ROOT / page
    return [(here.parent / unquote(url.path) if url.path else here, url.fragment) for url in urls if not url.scheme]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    broken = [(path, x) for path, x in links_of(page) if not path.exists() or (x and x not in anchors_of(path))]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set((ROOT / "docs").glob("*.md")) - {path for path, _ in links_of("README.md")} == set()
