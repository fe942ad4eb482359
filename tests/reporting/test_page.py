import json
from collections import Counter
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rllib_llm.cli.main import main
from rllib_llm.reporting.page import rollouts
from tests.reporting.results import HOSTILE, language_model_result, write_lines


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def episode(group, number, completion="Ada", score=1.0, later=()):
    messages = [("user", "Who sent it?"), ("assistant", completion), *later]
    return {
        "group_id": group,
        "episode_id": f"{group}/{number}",
        "prompt": "user: Who sent it?",
        "completion": completion,
        "score": score,
        "advantage": None if score is None else score - 0.5,
        "finish_reason": "stop",
        "source": HOSTILE,
        "row_index": group,
        "messages": json.dumps([{"role": role, "content": text} for role, text in messages]),
        "reward_parts": json.dumps({HOSTILE: score}),
        "error": HOSTILE if score is None else None,
    }


@pytest.fixture
def page_of(tmp_path):
    def build(rollout_files, results=({"training_iteration": 1, "reward": 0.5},)):
        trial = tmp_path / "<img src=x>"
        write_lines(trial / "result.json", results)
        (trial / "rollouts" / "evaluation").mkdir(parents=True)
        for name, rows in rollout_files.items():
            file = trial / "rollouts" / f"{name}.parquet"
            if rows is None:
                file.write_bytes(b"PAR1")
            else:
                pq.write_table(pa.Table.from_pylist(rows), file)
        assert main(["report", str(trial), "--html", str(tmp_path / "out" / "page.html")]) == 0
        return Page(tmp_path / "out" / "page.html")

    return build


def test_the_page_has_curves_and_hints_fetches_nothing_and_keeps_text_as_text(page_of):
    changes = {"response_length__clip_ratio": 0.9, f"reward__{HOSTILE}__mean": 1.0}
    page = page_of(
        {"iteration_000001": [episode(0, 0, HOSTILE), episode(0, 1, score=None)]},
        results=[language_model_result(n, **changes) for n in (1, 2, 3)],
    )
    assert page.tags["svg"] >= 5
    assert "90% of replies are cut off" in page.text
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)
    assert r"\x1b]0;title\x07 <script>alert(1)</script>" in page.text
    assert "\x1b" not in page.text and "\u202e" not in page.text


def test_rollouts_are_grouped_by_iteration_and_group(page_of):
    tool_use = episode(1, 0, "Let me look.", later=[("tool", "order 417"), ("assistant", "Bo")])
    page = page_of(
        {
            "iteration_000001": [episode(0, 0, "wrong", 0.0), episode(0, 1), tool_use, tool_use],
            "iteration_000002": None,
            "evaluation/iteration_000000": [episode(0, 0, "held out")],
        }
    )
    expected = [
        *("Iteration 1 mean score 0.667, 2 groups", "Group 0 mean 0.500", "Ada", "wrong"),
        *("Group 1", "Let me look.", "order 417", "Bo", "Iteration 2 cannot be read"),
        *("Evaluation", "Iteration 0", "held out"),
    ]
    positions = [page.text.index(text) for text in expected]
    assert positions == sorted(positions)
    assert page.text.count("order 417") == 1


def test_a_large_run_is_sampled_and_says_so(page_of, monkeypatch):
    monkeypatch.setattr(rollouts, "_MAX_ITERATIONS", 2)
    monkeypatch.setattr(rollouts, "_CHARACTERS_PER_PAGE", 1000)
    rows = [episode(group, 0, "x" * 30_000) for group in range(3)]
    text = page_of({f"iteration_00000{n}": rows for n in (1, 2, 3)}).text
    assert "2 of 3 iterations" in text and "1 of 3 groups" in text
    assert "Iteration 3" in text and "Iteration 2" not in text
    assert "10,000 characters left out" in text
