import pytest

from training._errors import InputError
from training._recipes.cartpole import Settings
from training._recipes.settings import apply, apply_assignments, read_toml


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("env=Acrobot-v1", "Acrobot-v1"),
        ('env="Acrobot-v1"', "Acrobot-v1"),
        ("env=2048", "2048"),
        ("env=a=b # c", "a=b # c"),
        ("gamma = .5", 0.5),
        ("gamma=1", 1.0),
        ("max_env_steps=1e5", 100_000),
        ("max_env_steps=20_000", 20_000),
        ("seed=1e18", 10**18),
        ("hidden=[1e2, 8.0]", (100, 8)),
        ("seed=9007199254740993", 2**53 + 1),
        ("goal=-100", -100.0),
        ("goal=auto", "auto"),
        ("hidden=[32, 16]", (32, 16)),
    ],
)
def test_set_gives_a_value_of_the_settings_type(assignment, expected):
    key = assignment.partition("=")[0].strip()
    value = getattr(apply_assignments(Settings(), [assignment]), key)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("actors", "has no value"),
        ("batch-size=4", "Did you mean 'batch_size'"),
        ("zzz=4", "The settings are env, goal"),
        ("actors=1.5", "actors must be a whole number"),
        ("actors=true", "actors must be a whole number"),
        ("actors=inf", "actors must be a whole number"),
        ("actors=2\nseed=3", "actors must be a whole number"),
        ('actors="2"', "actors must be a whole number"),
        ("actors=\udce9", "actors must be a whole number"),
        ("seed=1e19", "seed must be a whole number"),
        ("require_tls=1", "require_tls must be true or false"),
        ("goal=-inf", "goal must be a number"),
        ("goal=true", "goal must be a number"),
        ("max_episode_steps=0", "max_episode_steps must be at least 1"),
        ("actors=-1", "actors must be at least 0"),
        ("gamma=nan", "gamma must be a number"),
        ("gamma=0,9", "gamma must be a number"),
        ("gamma=0", "gamma must be above 0"),
        ("gamma=1.01", "gamma must be at most 1"),
        ("goal=high", 'goal must be a number or "auto"'),
        ("hidden=64,64", "square brackets"),
        ("hidden=[64, 0]", "hidden must be at least 1"),
    ],
)
def test_a_wrong_assignment_names_the_setting_and_what_it_takes(assignment, message):
    with pytest.raises(InputError, match=message):
        apply_assignments(Settings(), [assignment])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_its_editor_saved_it(tmp_path, encoding, newline):
    path = tmp_path / "mine.toml"
    path.write_text('actors = 3\n# é\nenv = "Acrobot-v1"', encoding=encoding, newline=newline)
    assert apply(Settings(), read_toml(path), "") == Settings(actors=3, env="Acrobot-v1")


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"a = 1\nb = \n", "line 2"), (b"# \xe9\n", "UTF-8"), (b"#" * (2**20 + 1), "1 MiB")],
    ids=["syntax", "encoding", "size"],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, contents, message):
    path = tmp_path / "mine.toml"
    path.write_bytes(contents)
    with pytest.raises(InputError, match=rf"mine\.toml.*{message}"):
        read_toml(path)


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("actors =\u00a03", r"'actors =\xa03'. Outside text, use only plain spaces"),
        ("env = \u201cPong\u201d", r"'env = \u201cPong\u201d'"),
        ("goal = \u2212200", r"'goal = \u2212200'"),
        ("\u200bseed = 1", r"'\u200bseed = 1'"),
        ("secret = \u201chunter2\u201d", r"'secret = \u201c*******\u201d'"),
        ("seed =", "'seed ='."),
    ],
)
@pytest.mark.parametrize("ending", ["", "\r\ngamma = 1\r\n"])
def test_a_line_that_is_not_toml_is_shown_escaped(tmp_path, line, shown, ending):
    path = tmp_path / "mine.toml"
    path.write_bytes(f"# one\u2028line\r\n{line}{ending}".encode())
    with pytest.raises(InputError) as caught:
        read_toml(path)
    assert f"The line has {shown}" in str(caught.value)
