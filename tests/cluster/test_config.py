import re
from pathlib import Path

import pytest

from shoal_core.config import OPTIONS, ModelOptions, ServerOptions, flag, gather
from shoal_core.errors import ConfigError

FILE = """\
port = 9000
threads = 1
ctx = 100
cache-tokens = 5000

[models."org/small"]
ctx = 200
alias = "small"
"""


def load_options(*sources):
    settings = gather(*sources)
    return ServerOptions.load(settings), ModelOptions.load(settings)


@pytest.fixture
def config(tmp_path):
    def write(text=FILE, encoding="utf-8"):
        (tmp_path / "shoal.toml").write_bytes(text.encode(encoding))
        return tmp_path / "shoal.toml"

    return write


def test_flags_override_variables_and_those_the_file(config, monkeypatch):
    monkeypatch.setenv("SHOAL_PORT", "9001")
    monkeypatch.setenv("SHOAL_THREADS", "2")
    monkeypatch.setenv("SHOAL_CONFIG", str(config()))
    server, model = load_options("org/small", {"threads": 3, "port": None})
    assert (server.port, model.threads, model.ctx, model.cache_tokens) == (9001, 3, 200, 5000)
    assert load_options("org/other", {})[1].ctx == 100


def test_a_file_with_a_bom_crlf_and_capitals_is_the_clean_file(config):
    clean = load_options("org/small", {}, config())
    saved = config(FILE.replace("\n", "\r\n").replace("ctx", "CTX"), "utf-8-sig")
    assert load_options("org/small", {}, saved) == clean


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("context = 5", "the file has no option context"),
        ("[models.other]\nport = 1", "has no option port"),
        ("models = 3", "models must be a table"),
        ("ctx = ", "shoal.toml: Invalid value"),
        ("ctx = 'many'", "shoal.toml: ctx: Input should be a valid integer"),
        ("ctx = 100\ncache_tokens = 99", "--cache-tokens is 99; it must be at least --ctx, 100"),
        ("api_key = ''", "api_key: a key is one or more"),
    ],
)
def test_a_mistake_is_named(config, text, cause):
    with pytest.raises(ConfigError, match=cause):
        load_options("org/small", {}, config(text))


def test_an_empty_variable_is_unset_unless_it_is_the_key(monkeypatch):
    monkeypatch.setenv("SHOAL_CTX", "")
    monkeypatch.setenv("SHOAL_API_KEY", "")
    assert ModelOptions.load(gather("m", {})).ctx is None
    with pytest.raises(ConfigError, match=r"^SHOAL_API_KEY: a key is"):
        ServerOptions.load(gather("m", {}))


def test_a_table_applies_however_its_path_is_spelled(config):
    assert ModelOptions.load(gather("./a.gguf", {}, config('[models."a.gguf"]\nctx = 7'))).ctx == 7


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "shoal.example"])
def test_another_address_needs_a_key_or_an_opt_out(host):
    with pytest.raises(ConfigError, match="set --api-key, or --allow-anonymous"):
        load_options("m", {"host": host})
    for way_out in ({"api_key": "k"}, {"allow_anonymous": True}):
        assert load_options("m", {"host": host} | way_out)[0].host == host


def test_the_key_is_in_no_message():
    with pytest.raises(ConfigError) as caught:
        load_options("m", {"api_key": "open sesame"})
    assert "sesame" not in f"{caught.value} {load_options('m', {'api_key': 'sesame'})}"


def test_the_manual_has_each_option_as_it_is_declared():
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    declared = [
        f"| `{flag(name)}` | {'' if field.default is None else f'`{field.default}`'} "
        f"| {field.description} |"
        for name, field in OPTIONS.items()
    ]
    assert re.findall(r"^\| `--.*", page, re.MULTILINE) == declared, "\n".join(declared)
