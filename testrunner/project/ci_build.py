"""What a CI service says that it is building."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from testrunner.model import Value


class Build(Value, frozen=True):
    """A field is empty where the service does not say."""

    branch: str = ""
    commit: str = ""
    default_branch: str = ""
    is_pull_request: bool = False

    def objection(self, head: str, *, detached: bool) -> str:
        """Why the commit that is checked out cannot count as a branch's, or "" if it can.

        The branch alone proves nothing. GitHub's `workflow_run` names the default branch whatever the
        workflow checks out, and a fork may call its own branch `main`.
        """
        if self.is_pull_request:
            return "CI is building a pull request"
        if self.commit and self.commit != head:
            return f"the checkout is at {head[:12]}, and CI names the commit {self.commit[:12]}"
        if detached and not (self.branch and self.commit):
            return "HEAD is detached, and CI does not name both its branch and its commit"
        return ""


def from_environment(environ: Mapping[str, str]) -> Build | None:
    """The build that these variables describe, or None outside CI."""

    def first(*names: str) -> str:
        return next(filter(None, map(environ.get, names)), "")

    if ref := first("GITHUB_REF"):
        return Build(
            ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else "",
            first("GITHUB_SHA"),
            _default_branch_on_github(first("GITHUB_EVENT_PATH")),
            ref.startswith("refs/pull/") or first("GITHUB_EVENT_NAME").startswith("pull_request"),
        )
    if commit := first("CI_COMMIT_SHA"):
        request = first("CI_MERGE_REQUEST_IID", "CI_EXTERNAL_PULL_REQUEST_IID")
        return Build(first("CI_COMMIT_BRANCH"), commit, first("CI_DEFAULT_BRANCH"), bool(request))
    if branch := first("BUILDKITE_BRANCH"):
        default, request = first("BUILDKITE_PIPELINE_DEFAULT_BRANCH"), first("BUILDKITE_PULL_REQUEST")
        return Build(branch, first("BUILDKITE_COMMIT"), default, request not in ("", "false"))
    if commit := first("CIRCLE_SHA1"):
        request = first("CIRCLE_PULL_REQUEST", "CIRCLE_PR_NUMBER")
        return Build(first("CIRCLE_BRANCH"), commit, "", bool(request))
    if first("JENKINS_URL", "JENKINS_HOME"):
        branch = first("BRANCH_NAME") or re.sub(r"^(refs/remotes/)?origin/", "", first("GIT_BRANCH"))
        default = branch if first("BRANCH_IS_PRIMARY") == "true" else ""
        request = first("CHANGE_ID", "ghprbPullId", "gitlabMergeRequestIid")
        return Build(branch, first("GIT_COMMIT"), default, bool(request))
    return Build() if first("CI", "TF_BUILD", "TEAMCITY_VERSION") not in ("", "0", "false") else None


def _default_branch_on_github(event_path: str) -> str:
    """actions/checkout leaves no origin/HEAD, so only the event's payload knows the default branch."""
    try:
        return str(json.loads(Path(event_path).read_bytes())["repository"]["default_branch"])
    except (OSError, ValueError, LookupError, TypeError):
        return ""
