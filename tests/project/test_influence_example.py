import pytest

from tests.support.forking import ROOT, run_forked


def test_the_relevant_passage_ranks_first_under_both_attentions(tmp_path):
    passages = tmp_path / "passages.txt"
    passages.write_text(
        "Violins have four strings.\n\nThe gravity of the Moon\ncauses the tides.\n"
    )
    lines = run_forked(ROOT / "examples" / "influence.py", "--passages", passages).splitlines()
    ranked = [line.split(maxsplit=2) for line in lines if line.lstrip().startswith(("+", "-"))]
    assert [text.split()[0] for _, _, text in ranked] == ["The", "Violins"]
    for ours, eager, _ in ranked:
        assert float(ours) == pytest.approx(float(eager), abs=2e-4)
    assert [line.split()[0] for line in lines if line.endswith("MiB")] == [
        "func_attention",
        "eager",
    ]
