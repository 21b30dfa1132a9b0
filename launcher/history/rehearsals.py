"""Telling a rehearsal's runs from real ones."""

import re

from launcher.history.events import Spec


def is_rehearsal(spec: Spec) -> bool:
    """By the names that `rehearse` gives to its temporary stack and its runs, as every release has."""
    return bool(re.search(r"-r[0-9a-f]{4}$", spec.cluster.stack)) and spec.run.endswith(("-unbroken", "-preempted"))
