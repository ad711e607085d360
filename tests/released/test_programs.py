"""Programs that were written against a release run unchanged on the working tree."""

import ast
import asyncio
import re
import signal
from pathlib import Path

import aiohttp
import pytest

from tests.released.processes import output_of, started
from tests.surface import surface
from tests.test_docs import examples
from tests.waiting import PATIENCE
from tools.releases import WORKING_TREE as NEW


async def run_examples(page):
    Path("example.py").write_text("\n\n".join(examples(page)))
    return await output_of([NEW.python, "example.py"])


async def test_the_readmes_programs_print_what_they_did(old):
    message, last_epoch = (await run_examples(old.tree / "README.md")).splitlines()
    assert message == "actor-0 {'obs': array([0., 0., 0., 0.], dtype=float32), 'reward': 1.0}"
    row = ast.literal_eval(last_epoch)
    assert row["epoch"] == 3
    assert row["train_Sum_RMSE"] < 0.05


async def test_the_manuals_programs_pass_their_own_assertions(old, tmp_path, monkeypatch):
    pages = list(filter(examples, sorted(old.tree.glob("docs/*.md"))))
    assert pages
    for page in pages:
        (tmp_path / page.stem).mkdir()
        monkeypatch.chdir(tmp_path / page.stem)
        await run_examples(page)


def test_each_example_has_a_test_here(old):
    for example in old.tree.glob("examples/*.py"):
        assert any(name.startswith(f"test_{example.stem}_") for name in globals()), example


async def test_lennard_jones_learns_the_forces(old):
    output = await output_of([NEW.python, old.tree / "examples/lennard_jones.py", "run"])
    _, force, zero_force = map(float, re.findall(r": (\S+) meV", output))
    assert force < zero_force / 5


@pytest.mark.timeout(900)
async def test_pendulum_swings_upright(old):
    output = await output_of([NEW.python, old.tree / "examples/pendulum.py"])
    assert float(re.search(r"fresh episodes: (\S+)", output)[1]) >= -200


async def test_web_app_learns_from_its_rows(old):
    async with started([NEW.python, old.tree / "examples/web_app.py", "--port=0"]) as app:
        async with aiohttp.ClientSession((await app.line()).split()[-1]) as http:
            for n in range(400):
                x = [n % 3 - 1, n % 5 / 2 - 1, n % 7 / 3 - 1]
                async with http.post("/rows", json={"x": x, "y": 2 * x[0] - x[1]}) as response:
                    assert response.status == 201
            async with asyncio.timeout(PATIENCE):
                while (status := await (await http.get("/status")).json())["updates"] < 300:
                    await asyncio.sleep(0.05)
        assert status["rows"] == 400
        assert status["weight"][0] == pytest.approx([2, -1, 0], abs=0.05)
        app.process.send_signal(signal.SIGTERM)
        await app.output()


def parse(line):
    """Return a line without its arguments, those that have a position, and the others."""
    found = re.fullmatch(r"([\w.]+)\((.*)\)( async)?", line)
    if not found:
        return line, [], set()
    # A default such as <factory> is no Python.
    source = re.sub(r"<[^<>]*>", lambda default: repr(default[0]), found[2])
    arguments = ast.unparse(ast.parse(f"def f({source}): pass").body[0].args)
    words = re.split(r", (?=\w+(?:=|,|$)|\*|/)(?![^(\[{]*[)\]}])", arguments) if arguments else []
    star = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
    return f"{found[1]}(){found[3] or ''}", words[:star], set(words[star:]) - {"*"}


def still_holds(released, present):
    """A line may only gain defaults, and arguments that have them. None may change its position."""
    name, ordered, named = parse(released)
    new_name, new_ordered, new_named = parse(present)
    new_named = {
        word.partition("=")[0] if word.partition("=")[0] in named else word for word in new_named
    }
    gained = [*new_ordered[len(ordered) :], *(new_named - named)]
    shifts_varargs = len(new_ordered) > len(ordered) and any(re.match(r"\*\w", w) for w in named)
    return (
        (name, ordered) == (new_name, new_ordered[: len(ordered)])
        and named <= new_named
        and all("=" in argument for argument in gained)
        and not shifts_varargs
    )


@pytest.mark.parametrize(
    ("present", "holds"),
    [
        ("a.f(x, y=(1, 2), *, z=None) async", True),
        ("a.f(x, y=(1, 2), *, new=<factory>, z=None) async", True),
        ("a.f(x, y=(1, 2), new=0, *, z=None) async", True),
        ("a.f(x, new=0, y=(1, 2), *, z=None) async", False),
        ("a.f(x, y=(1, 2), *, z=None, new) async", False),
        ("a.f(x, y=(1, 3), *, z=None) async", False),
        ("a.f(x, y=(1, 2), *, z=0) async", False),
        ("a.f(x, *, y=(1, 2), z=None) async", False),
        ("a.f(x, y=(1, 2)) async", False),
        ("a.f(x, y=(1, 2), *, z=None)", False),
        ("a.f", False),
    ],
)
def test_a_line_may_only_gain_arguments_with_defaults(present, holds):
    assert still_holds("a.f(x, y=(1, 2), *, z=None) async", present) == holds


def test_a_required_keyword_may_gain_a_default_but_not_lose_one():
    assert still_holds("a.f(*, z)", "a.f(*, z=None)")
    assert not still_holds("a.f(*, z=None)", "a.f(*, z)")


def test_every_line_of_the_released_surface_holds(old):
    present = {parse(line)[0]: line for line in surface()}
    released = (old.tree / "tests/fixtures/surface.txt").read_text().splitlines()
    # Every call of this raised, so no working program makes one.
    released.remove("rbcore.TransitionBuffer.sample_windows(batch_size, **options)")
    assert len(released) > 500
    assert [x for x in released if not still_holds(x, present.get(parse(x)[0], ""))] == []
