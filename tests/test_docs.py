"""The manual's commands have flags that exist, and its links lead somewhere."""

import contextlib
import importlib
import io
import re
from functools import cache

import pytest
import tyro
from accelerate.commands.launch import launch_command_parser

import benchmark
import benchmark_loader
from console.main import main
from console.new import files_of
from console.tasks import tasks
from tests import scaling, soak
from tests.support.running import ROOT, options

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
PAGES["a copy's README"] = files_of("vae")["README.md"]
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def in_help(show):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        show()
    listed = re.findall(r"(?m)^[│ ]{0,3}(?:-h, )?(--.*?)(?:  |$)", printed.getvalue())
    assert listed
    return set(FLAG.findall(" ".join(listed)))


@cache
def flags_of(program):
    if program.startswith("train_"):
        return in_help(lambda: options(program, "--help"))
    if program.startswith("predict_"):
        module = importlib.import_module(program.replace("predict_", "inference."))
        return in_help(lambda: tyro.cli(module.Options, args=["--help"]))
    if program == "launch":
        return {
            flag for action in launch_command_parser()._actions for flag in action.option_strings
        }
    if program == "new":
        return in_help(lambda: main(["new", "--help"]))
    module = {m.__name__: m for m in (benchmark, benchmark_loader, scaling, soak)}[program]
    return in_help(lambda: tyro.cli(getattr(module, "Options", module.main), args=["--help"]))


def commands(page):
    """Each line of a block of shell, and each stretch of code in the text."""
    text = PAGES[page].replace("\\\n", " ")
    blocks = re.findall(r"```bash\n(.*?)```", text, re.DOTALL)
    lines = [line.partition(" # ")[0] for block in blocks for line in block.splitlines()]
    return lines + re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", text))


def programs(command, page):
    """Each of ours that a command names, or the launcher, with the flags that it is given."""
    task = page.removeprefix("docs/").removesuffix(".md")
    predictors = [f"predict_{name}" for name in ([task] if task in tasks() else tasks())]
    command = re.sub(
        rf"visionloops train(.*?) ({'|'.join(tasks())})\b",
        r"accelerate launch\1 train_\2.py",
        command,
    )
    names = r"accelerate (launch)|(train_\w+|predict|benchmark\w*)\.py|-m (tests\.\w+)"
    found = [*re.finditer(rf"{names}|(?:visionloops|console) (predict|new)\b", command)]
    for match, end in zip(found, [*(m.start() for m in found[1:]), None], strict=False):
        name = match[match.lastindex]
        yield predictors if name == "predict" else [name], FLAG.findall(command[match.end() : end])


def test_every_flag_in_a_command_exists():
    checked, unknown = 0, []
    for page in PAGES:
        for command in commands(page):
            for names, flags in programs(command, page):
                checked += len(flags)
                if flags and not any(set(flags) <= flags_of(name) for name in names):
                    unknown.append((page, command))
    assert checked > 100 and unknown == []


@pytest.mark.parametrize("task", tasks())
def test_every_flag_that_a_tasks_page_names_exists(task):
    text = re.sub(r"(?m)^\| `[^|]*\|", "", PAGES[f"docs/{task}.md"])  # the originals' column
    named = {f for code in re.findall(r"`(--[^`]+)`", text) for f in FLAG.findall(code)}
    named = {flag for flag in named if "_" not in flag}  # as they spell theirs
    related = {"gan": ["segment"], "segment": ["gan"]}.get(task, [])
    ours = [f"{kind}_{name}" for kind in ("train", "predict") for name in [task, *related]]
    assert (
        named
        and named - set().union(*map(flags_of, [*ours, "launch", "benchmark_loader"])) == set()
    )


@pytest.mark.parametrize("page", [page for page in PAGES if page.endswith(".md")])
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r'(?:\]\(|src=")([^)" ]+)', PAGES[page]):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles], link
