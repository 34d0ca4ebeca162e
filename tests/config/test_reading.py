import pytest

from lendstream.config import Config, load_config
from lendstream.errors import UserError

CLEAN = '[credit]\nexclude = ["région"]\n'


def load(folder, content):
    (folder / "config.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(folder / "config.toml")


@pytest.mark.parametrize("content", [CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\r").strip()])
def test_a_file_as_editors_save_it(tmp_path, capsys, content):
    assert load(tmp_path, content).credit.exclude == ["région"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"```toml\n{CLEAN}```", "line 1, .*Found: ```toml"),
        (CLEAN.replace("= ", "=\N{NO-BREAK SPACE}"), "line 2, .*\n.*NO-BREAK SPACE"),
        (CLEAN.replace('"', "\N{LEFT DOUBLE QUOTATION MARK}"), "LEFT DOUBLE QUOTATION MARK"),
        ('file = "C:\\data\\loans.csv"\n', "single quotes"),
        ("[engine]\nmax_lateness = 7d\n", "Found: max_lateness = 7d$"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        load(tmp_path, content)


def test_a_file_that_lost_its_settings_is_pointed_out(tmp_path, capsys):
    assert load(tmp_path, "") == Config()
    assert "has no settings" in capsys.readouterr().err
