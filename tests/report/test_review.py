from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from harness.project import customers, weak
from promotion.registry.runs import Runs
from promotion.report.markdown import escape, with_code
from promotion.rounds.machine import Machine


@given(st.text(st.sampled_from(list("ab_*`<>[]()!&#;|~\\:/. \n"))))
def test_escaped_text_stays_text(text):
    tokens = MarkdownIt("commonmark").enable("strikethrough").parseInline(escape(text))[0].children
    assert {token.type for token in tokens} <= {"text"}
    assert "".join(token.content for token in tokens) == " ".join(text.split())


@given(st.text(st.sampled_from(list("ab_*`<>[]()!&#;|~\\:/. \n"))))
def test_text_with_commands_gains_no_other_markup(text):
    tokens = MarkdownIt("commonmark").parseInline(with_code(text))[0].children
    assert {token.type for token in tokens} <= {"text", "code_inline"}


def test_the_round_and_its_versions_tell_the_story_and_follow_a_rollback(project):
    project.setup(online={"segments": ["city"], "stages": ["shadow", "canary"]}).register(weak)
    project.write("recent.csv", customers(2000, 1).replace({"Oslo": "<script>"}))
    result = project.promote()
    run_id = project.state.latest.opened.run_id
    run, page = (
        project.client.get_run(run_id),
        Runs(project.store).read(run_id, "report.html").decode(),
    )

    assert page.count("<svg") == 6
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    for text in (
        page,
        run.data.tags["mlflow.note.content"],
        project.versions()[result.production].description,
    ):
        assert result.reason in text
    assert {given.dataset.name for given in run.inputs.dataset_inputs} == {
        "history.csv",
        "recent.csv",
    }
    chart = project.client.get_metric_history(run_id, f"lower/version {result.production}")
    last = max(chart, key=lambda point: point.step)
    assert (last.step, last.value) == (
        2000,
        next(c.lower for c in result.candidates if c.verdict == "promoted"),
    )

    Machine(project.config).roll_back()
    assert "Rolled back" in Runs(project.store).read(run_id, "report.html").decode()
    assert len(project.client.get_metric_history(run_id, last.key)) == len(chart)
