"""What keeps several hosts apart, and the edits that take it out."""

from tests.simulation.mutation import Safeguard

SQL_EDITS = {
    "fence": [("PERFORM midturn.require_term(me);", ""), ("IF FOUND THEN", "IF false THEN")],
    "commit-once": [("IF commit_number <= host.last_commit THEN", "IF false THEN")],
}
"""To the function `midturn.commit`."""

HOST_SAFEGUARDS = {
    "fence": Safeguard("", "", "", "one owner", "freeze_in_commit", first_seed=1),
    "commit-once": Safeguard("", "", "", "prompts", "lost_answer"),
    "stop-before-the-lease-ends": Safeguard(
        "harness.cluster.lease",
        "return self._renewed_at + self.lease_s * _WORKING_SHARE",
        "return self._renewed_at + self.lease_s * 3",
        "one run",
    ),
    "take-up-an-orphan": Safeguard(
        "harness.cluster.ownership", "if claim.has_work}", "if False}", "stuck", "kill"
    ),
}
