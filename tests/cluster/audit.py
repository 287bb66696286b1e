"""Has the database note each event that a term stores for a session which it does not own."""

from tests.postgres import run

_WRAPPER = """
CREATE TABLE midturn.trespasses (seq bigint, session text, writer text, owner text);
ALTER FUNCTION midturn.commit RENAME TO audited_commit;
CREATE FUNCTION midturn.commit({parameters}) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    before bigint := (SELECT last_seq FROM midturn.store FOR UPDATE);
    base bigint := midturn.audited_commit({names});
BEGIN
    INSERT INTO midturn.trespasses
    SELECT seq, convert_from(session, 'UTF8'), me, term
    FROM midturn.events LEFT JOIN midturn.owners USING (session)
    WHERE seq > before AND term IS DISTINCT FROM me;
    RETURN base;
END $$"""


def start_audit(url):
    """For a database that has its schema, and no host yet."""
    query = """SELECT pg_get_function_arguments(oid), proargnames FROM pg_proc
        WHERE oid = 'midturn.commit'::regproc"""
    [(parameters, names)] = run(url, query)
    run(url, _WRAPPER.format(parameters=parameters, names=", ".join(names)))


def trespasses(url):
    return [
        f"event {seq} of {session} was stored by {writer}, and its owner is {owner}"
        for seq, session, writer, owner in run(url, "SELECT * FROM midturn.trespasses")
    ]
