-- Terms, and what they own. harness/store/hosts.py says what each function promises.

CREATE TABLE midturn.hosts (
    term text PRIMARY KEY,
    name text NOT NULL,
    expires_at float8 NOT NULL,
    room bytea NOT NULL,
    -- Its last commit and the `seq` before that, for a host that did not hear the answer.
    last_commit bigint NOT NULL DEFAULT 0,
    last_base bigint NOT NULL DEFAULT 0
);

-- A session has a row while it has an owner or work, so finding work reads no finished work.
CREATE TABLE midturn.owners (
    session bytea PRIMARY KEY,
    term text REFERENCES midturn.hosts ON DELETE SET NULL,
    heir text REFERENCES midturn.hosts ON DELETE SET NULL
);
CREATE INDEX ON midturn.owners (term);
CREATE INDEX ON midturn.owners (heir) WHERE heir IS NOT NULL;

CREATE TABLE midturn.calls (
    id text PRIMARY KEY,
    number bigint GENERATED ALWAYS AS IDENTITY,
    caller text NOT NULL REFERENCES midturn.hosts ON DELETE CASCADE,
    owner text REFERENCES midturn.hosts ON DELETE SET NULL,
    request bytea NOT NULL,
    answer bytea
);
CREATE INDEX ON midturn.calls (owner, number);

CREATE TABLE midturn.duties (
    name bytea PRIMARY KEY,
    term text NOT NULL REFERENCES midturn.hosts ON DELETE CASCADE
);

-- A crash may empty this table, but must not set its numbers back.
CREATE SEQUENCE midturn.delta_numbers;
CREATE UNLOGGED TABLE midturn.deltas (
    number bigint PRIMARY KEY,
    after_seq bigint NOT NULL,
    term text NOT NULL,
    stored_at float8 NOT NULL,
    data bytea NOT NULL
);

-- The lock keeps the term from being ended until the caller's transaction is over.
CREATE FUNCTION midturn.require_term(me text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM midturn.hosts WHERE term = me AND expires_at > midturn.clock() FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'its lease has run out' USING ERRCODE = 'MT001';
    END IF;
END $$;

CREATE FUNCTION midturn.has_work(key bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM midturn.bodies WHERE session = key)
        OR EXISTS (SELECT FROM midturn.sessions WHERE session = key AND busy);
END $$;

CREATE FUNCTION midturn.set_clock() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE midturn.clock SET age_s = midturn.clock(), set_at = clock_timestamp()
    WHERE abs(extract(epoch FROM clock_timestamp() - set_at)) > 5;
END $$;

CREATE FUNCTION midturn.join(me text, host_name text, lease_s float8, my_room bytea)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM midturn.set_clock();
    INSERT INTO midturn.hosts VALUES (me, host_name, midturn.clock() + lease_s, my_room)
    ON CONFLICT DO NOTHING;
END $$;

-- A row for each other term, and then one with no term for each orphan.
CREATE FUNCTION midturn.renew(me text, lease_s float8, my_room bytea)
RETURNS TABLE (other text, data bytea) LANGUAGE plpgsql AS $$
DECLARE
    now float8;
BEGIN
    PERFORM midturn.set_clock();
    PERFORM midturn.require_term(me);
    now := midturn.clock();
    UPDATE midturn.hosts SET expires_at = now + lease_s, room = my_room WHERE term = me;
    DELETE FROM midturn.hosts WHERE term IN (
        SELECT term FROM midturn.hosts WHERE expires_at <= now FOR UPDATE SKIP LOCKED);
    DELETE FROM midturn.deltas WHERE number IN (
        SELECT number FROM midturn.deltas WHERE stored_at < now - 5 FOR UPDATE SKIP LOCKED);
    RETURN QUERY SELECT term, room FROM midturn.hosts WHERE term <> me;
    RETURN QUERY SELECT NULL, session FROM midturn.owners
        WHERE term IS NULL AND coalesce(heir, me) = me LIMIT 1000;
END $$;

CREATE FUNCTION midturn.claim(me text, keys bytea[])
RETURNS TABLE (key bytea, owner text, stored bytea, has_work boolean) LANGUAGE plpgsql AS $$
DECLARE
    free bytea;
BEGIN
    -- In order, so that two claims cannot wait for each other. With none free, nothing is written.
    FOR free IN SELECT wanted FROM unnest(keys) AS wanted ORDER BY 1 LOOP
        CONTINUE WHEN EXISTS (SELECT FROM midturn.owners WHERE session = free AND term IS NOT NULL);
        PERFORM midturn.require_term(me);
        INSERT INTO midturn.owners AS known VALUES (free, me)
        ON CONFLICT (session) DO UPDATE SET term = me, heir = NULL WHERE known.term IS NULL;
    END LOOP;
    FOREACH key IN ARRAY keys LOOP
        owner := (SELECT term FROM midturn.owners WHERE session = key);
        stored := (SELECT record FROM midturn.sessions WHERE session = key AND owner = me);
        has_work := owner = me AND midturn.has_work(key);
        IF owner IS NOT NULL THEN
            RETURN NEXT;
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION midturn.release(me text, keys bytea[], heirs text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    given record;
BEGIN
    PERFORM midturn.require_term(me);
    FOR given IN SELECT * FROM unnest(keys, heirs) AS pair (key, heir) ORDER BY key LOOP
        IF midturn.has_work(given.key) THEN
            UPDATE midturn.owners
            SET term = NULL,
                heir = (SELECT term FROM midturn.hosts WHERE term = given.heir FOR KEY SHARE)
            WHERE session = given.key AND term = me;
        ELSE
            DELETE FROM midturn.owners WHERE session = given.key AND term = me;
        END IF;
    END LOOP;
END $$;

-- Its caller is promised nothing until the answer comes, so this need not wait for the disk. A
-- NOTIFY in such a commit holds its lock for next to no time.
CREATE FUNCTION midturn.send(me text, recipient text, call_id text, data bytea, hint text)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    PERFORM midturn.require_term(me);
    PERFORM FROM midturn.hosts WHERE term = recipient FOR KEY SHARE;
    IF NOT FOUND THEN
        -- An earlier try may have got through.
        RETURN EXISTS (SELECT FROM midturn.calls WHERE id = call_id);
    END IF;
    INSERT INTO midturn.calls (id, caller, owner, request) VALUES (call_id, me, recipient, data)
    ON CONFLICT DO NOTHING;
    PERFORM pg_notify('midturn', hint);
    RETURN true;
END $$;

CREATE FUNCTION midturn.mail(me text, serving text[], awaited text[], done text[], most integer)
RETURNS TABLE (call_id text, is_call boolean, data bytea) LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM midturn.calls WHERE id = ANY (done);
    RETURN QUERY SELECT id, true, request FROM midturn.calls
        WHERE owner = me AND answer IS NULL AND id <> ALL (serving) ORDER BY number LIMIT most;
    RETURN QUERY SELECT wanted, false, answer
        FROM unnest(awaited) AS wanted LEFT JOIN midturn.calls ON id = wanted
        WHERE answer IS NOT NULL OR owner IS NULL;
END $$;

CREATE FUNCTION midturn.take_duty(me text, duty bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM midturn.duties WHERE name = duty) THEN
        PERFORM midturn.require_term(me);
        INSERT INTO midturn.duties VALUES (duty, me) ON CONFLICT DO NOTHING;
    END IF;
    RETURN EXISTS (SELECT FROM midturn.duties WHERE name = duty AND term = me);
END $$;
