"""The rule that a run has one role, judged by the text that enters Codex's history."""

import re

from harness import Role

ROLES = {
    "lead": Role(steers=["member", "guest"], approves=["lead", "member", "guest"]),
    "member": Role(steers=["guest"]),
    "guest": Role(),
}
_ANY_TOKEN = re.compile(r"<(m\d+)>")
"""Also within a line, where a summary quotes it."""


class RoleRule:
    def __init__(self, world):
        self._world = world
        self._role_of_session = {}
        self._role_of_turn = {}

    def run_begins(self, run):
        self._role_of_session[run.session] = run.setup.role

    def turn_begins(self, turn, session):
        """A turn keeps its role, whatever a later run or host believes of it."""
        self._role_of_turn[turn] = self._role_of_session[session]

    def stands_unanswered(self, turn, letter):
        role = self._role_of_turn[turn]
        if letter.role and letter.role != role and role not in ROLES[letter.role].steers:
            text = f"{letter.id} of a {letter.role} stands unanswered in a turn of a {role}"
            self._world.broken("role", text)

    def entered(self, turn, texts):
        letters = self._world.judge.letters
        for id in _ANY_TOKEN.findall("\n".join(texts)):
            letter = letters.get(id) or letters[f"result:{id}"]
            role = self._role_of_turn.setdefault(turn, self._role_of_session[letter.session])
            if letter.role and letter.role != role and role not in ROLES[letter.role].steers:
                self._world.broken("role", f"{id} of a {letter.role} enters a turn of a {role}")
