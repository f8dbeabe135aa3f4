import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from spanmem.cli import demo

pytestmark = pytest.mark.slow


def test_the_full_demo_spills_and_checks_itself(device, tmp_path):
    pytest.importorskip("torch_geometric")
    size = "128MiB" if device == "cuda" else "32MiB"  # where the larger takes a minute more
    command = [sys.executable, "-m", "spanmem", "demo", "--full", "--size", size]
    command += ["--workers", "2", "--device", device]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("  checked: ") == 7
    assert f"16.00 MiB of {'device' if device == 'cuda' else 'host'} memory" in done.stdout
    assert len(re.findall(r"spilled [\d.]+ MiB", done.stdout)) >= 2


def test_the_pipelines_checks_see_small_changes(tmp_path):
    pytest.importorskip("torch_geometric")
    from spanmem.cli.examples import pipeline

    for part in range(2):
        pipeline.make_up(part, tmp_path, parts=2, users=60)
    rows = pipeline.features_in(tmp_path / "users/0000.parquet", "cpu")
    whole, digest = pipeline.digest_rows(rows), pipeline.digest_rows
    assert (digest(rows[:7]) + digest(rows[7:], 7) + digest(rows[:0], 60)) % 2**64 == whole
    assert digest(rows[::-1]) != whole
    rows.view("u4")[5, 5] ^= 1
    assert digest(rows) != whole

    edges, follows = pipeline.expected_edges(tmp_path), tmp_path / "follows"
    (follows / "again.parquet").write_bytes((follows / "0000.parquet").read_bytes())
    assert pipeline.expected_edges(tmp_path) == edges
    (follows / "0001.parquet").unlink()
    assert pipeline.expected_edges(tmp_path) != edges
    with pytest.raises(SystemExit, match="FAILED: a claim"):
        pipeline.check(False, "a claim")
    with pytest.raises(ValueError, match="cannot run 30MiB on 2; give 2 workers or more"):
        pipeline.main("30MiB", workers=2)


def test_without_torch_it_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; from spanmem.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "demo", "--full"], capture_output=True)
    assert done.returncode == 1
    assert done.stderr == b"spanmem: torch is missing; run pip install torch torch-geometric\n"


@pytest.mark.parametrize(
    ("words", "complaint"), [("--size 1GB", "needs --full"), ("--full --scale 1", "give --size")]
)
def test_the_two_demos_refuse_each_others_options(words, complaint):
    done = CliRunner().invoke(demo.command, words)
    assert done.exit_code == 2 and complaint in done.output


def test_the_pipeline_uses_only_public_names():
    import spanmem as sm

    source = Path(demo.__file__).with_name("examples").joinpath("pipeline.py").read_text()
    assert set(re.findall(r"\bsm\.(\w+)", source)) <= {*sm.__all__}
    assert re.findall(r"(?:from|import) spanmem\.(\S+)", source) == ["pyg", "torch"]
    assert not re.search(r"\._[a-z]", source)
