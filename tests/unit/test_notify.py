"""What the real Apprise delivers, over a series of runs."""

import pytest

from mlrack.lifecycle.notify import tell
from tests.support.webhook import webhook


@pytest.fixture
def hook(tmp_path, monkeypatch):
    monkeypatch.setenv("MLRACK_HOME", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with webhook() as server:
        yield server


def run(hook, command="plan", error=None, due=(), urls=..., is_whole=True):
    """The kinds of the messages that this run sends."""
    changes = [{"action": "change", "subject": subject} for subject in due]
    report = {"command": command, "success": not error, "error": error, "changes": changes}
    before = len(hook.messages)
    tell(report, [hook.url] if urls is ... else urls, is_whole=is_whole)
    return [message["type"] for message in hook.messages[before:]]


def test_a_failure_is_told_once_then_a_new_cause_then_the_recovery(hook):
    assert run(hook, "rebuild") == []
    assert run(hook, "rebuild", "pod mysql-7d9f4 is not ready after 90 s") == ["failure"]
    assert run(hook, "rebuild", "pod mysql-5c2ab is not ready after 1800 s") == []
    assert run(hook, "plan") == []
    assert run(hook, "rebuild", "cannot reach https://admin:hunter2secret@example.com") == [
        "failure"
    ]
    assert run(hook, "rebuild") == ["success"]
    assert run(hook, "rebuild") == []
    assert "hunter2secret" not in str(hook.messages)


def test_only_new_drift_is_told(hook):
    assert run(hook, due=["Deployment/a"]) == ["warning"]
    assert run(hook, due=["Deployment/a"]) == []
    assert run(hook, is_whole=False) == []
    assert run(hook, due=["Deployment/a", "Deployment/b"]) == ["warning"]
    assert "Deployment/a" not in hook.messages[-1]["message"]
    assert run(hook) == ["success"]


def test_a_notifier_that_is_down_is_tried_again_and_the_others_are_not(hook, caplog):
    with webhook() as down:
        down.status, urls = 500, [down.url, "nonsense://secret-token", hook.url]
        assert run(hook, error="broken", urls=urls) == ["failure"]
        down.status = 200
        assert run(hook, error="broken", urls=urls[::2]) == []
        assert len(down.messages) == 1
    assert "Entry 2 of `notify`" in caplog.text and "secret-token" not in caplog.text


def test_the_last_urls_hear_of_it_when_the_settings_are_lost(hook, tmp_path):
    run(hook)
    assert run(hook, error="teams is not set", urls=None) == ["failure"]
    assert {file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.json")} == {0o600}
    run(hook, urls=None)
    assert run(hook, error="something else", urls=None) == []
