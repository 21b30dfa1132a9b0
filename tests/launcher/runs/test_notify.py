from functools import partial

import pytest

from launcher.common.errors import UsageError
from launcher.runs import notify
from launcher.secrets.store import SecretFolder
from tests.support.webhook import webhook


def test_a_plain_webhook_gets_the_text_in_order_from_a_secret(tmp_path):
    with webhook() as (url, received):
        SecretFolder(str(tmp_path)).set("HOOK", f"{url}\n".encode())
        notify.send(("HOOK",), partial(notify.look_up, str(tmp_path)), "first", "<b> & $x")
        notify.send(("HOOK",), {"HOOK": url}.get, "second", "body")
        notify.flush()
    assert [(post["title"], post["message"]) for post in received] == [
        ("tpu-stacks: first", "<b> & $x"),
        ("tpu-stacks: second", "body"),
    ]


def test_slacks_own_url_is_understood():
    url = "https://hooks.slack.com/services/T0000/B0000/abcdefghijklmnop"
    assert type(notify._notifier("HOOK", url)[0]).__name__ == "NotifySlack"


def test_a_failure_is_a_warning_that_does_not_show_the_url(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(notify.log, "propagate", True)
    with webhook(status=500) as (url, _):
        monkeypatch.setenv("HOOK", url)
        notify.send(("HOOK",), partial(notify.look_up, str(tmp_path)), "title", "body")
        notify.flush()
    assert "could not be sent" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_missing_or_malformed_url_is_refused_before_the_run(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="tpus secrets set HOOK"):
        notify.checked_urls(str(tmp_path), ("HOOK",))
    monkeypatch.setenv("HOOK", "hunter2")
    with pytest.raises(UsageError, match="does not hold a URL"):
        notify.checked_urls(str(tmp_path), ("HOOK",))
