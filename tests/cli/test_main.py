import runpy
import sys

import pytest

from foveate.cli.options import load_agent
from tests.support import ROOT


def test_command_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/cli_reference.py"))
    page = script["PAGE_PATH"].read_text(encoding="utf-8")
    assert page == script["render_page"](), "Run python scripts/cli_reference.py."


def test_help_does_not_import_heavy_packages(foveate):
    foveate.use_subprocess = True
    result = foveate(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "ask" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    heavy = "aiohttp PIL pypdfium2 av fastapi mcp genai_prices psycopg temporalio torch"
    assert not imported & set(heavy.split())


@pytest.mark.skipif(sys.platform == "win32", reason="would write to the real data directory")
def test_default_database_is_in_a_private_user_data_directory(foveate):
    home = foveate.directory / "my 100% home"
    env = {"FOVEATE_DATABASE_URL": None, "HOME": str(home), "XDG_DATA_HOME": None}
    run_id = foveate.run_json("ask", "Hi", env=env)["run_id"]
    assert foveate.run_json("runs", env=env)[0]["run_id"] == run_id
    (database,) = home.rglob("foveate.db")
    assert database.parent.stat().st_mode & 0o077 == 0


def test_load_agent_imports_from_the_current_directory(tmp_path, monkeypatch):
    source = "from foveate import Agent, MockLLM\nagent = Agent(MockLLM([]), name='mine')"
    (tmp_path / "loaded_app.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert load_agent("loaded_app:agent").name == "mine"
    for name in ("loaded_app", "loaded_app:other", "loaded_app:MockLLM", "no_such_app:agent"):
        with pytest.raises(ValueError, match=r"module:attribute|Cannot load|must be an Agent"):
            load_agent(name)
