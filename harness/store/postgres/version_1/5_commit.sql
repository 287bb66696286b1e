-- A commit is one statement: it takes one round trip, and never waits for a host while it holds a
-- lock. Each argument is a list of rows as harness/store/postgres/batches.py makes them, or null.

-- An event of the same batch has no `seq` yet, and is named by its place there, negated.
CREATE FUNCTION midturn.seq_of(given bigint, base bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN CASE WHEN given < 0 THEN base - given ELSE given END;

CREATE FUNCTION midturn.forget(key bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM midturn.messages WHERE session = key;
    DELETE FROM midturn.bodies WHERE session = key;
    DELETE FROM midturn.sessions WHERE session = key;
    DELETE FROM midturn.transcripts WHERE session = key;
    DELETE FROM midturn.attachments WHERE session = key;
    DELETE FROM midturn.history WHERE session = key;
    DELETE FROM midturn.usage WHERE session = key;
    DELETE FROM midturn.events WHERE session = key;
    PERFORM midturn.forget_posts(key);
END $$;

CREATE FUNCTION midturn.save_messages(changes json, base bigint, now float8)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    change record;
    settled float8;
BEGIN
    -- Row by row, since a join may be planned as a scan while the table is small, and stay so.
    FOR change IN SELECT * FROM json_to_recordset(changes) AS each (
        session bytea, id bytea, receipt bytea, receipt_seq bigint, progress bytea, body bytea,
        seq bigint, at float8)
    LOOP
        settled := NULL;
        IF change.progress IS NULL THEN
            settled := now;
            DELETE FROM midturn.bodies WHERE session = change.session AND id = change.id;
        ELSIF change.body IS NOT NULL THEN
            INSERT INTO midturn.bodies VALUES (
                change.session, change.id, change.body, midturn.seq_of(change.seq, base), change.at)
            ON CONFLICT (session, id) DO UPDATE
            SET body = excluded.body, seq = excluded.seq, at = excluded.at;
        END IF;
        INSERT INTO midturn.messages VALUES (
            change.session, change.id, change.receipt, midturn.seq_of(change.receipt_seq, base),
            change.progress, settled)
        ON CONFLICT (session, id) DO UPDATE
        SET receipt = excluded.receipt, receipt_seq = excluded.receipt_seq,
            progress = excluded.progress, settled_at = excluded.settled_at;
    END LOOP;
END $$;

CREATE FUNCTION midturn.copy_history(source bytea, target bytea, before_run bytea, now float8)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    cut bigint := (SELECT min(number) FROM midturn.history WHERE session = source AND run = before_run);
BEGIN
    INSERT INTO midturn.history (session, seq, id, run, mark, stored_at, item)
    SELECT target, seq, id, run, mark, now, item FROM midturn.history
    WHERE session = source AND (cut IS NULL OR number < cut) ORDER BY number;
END $$;

-- Returns the `seq` before the first of its events.
CREATE FUNCTION midturn.save(
    forgotten json, events json, usage json, posts json, bounds json, resolved json, history json,
    copies json, messages json, sessions json, attachments json, transcripts json
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    base bigint;
    now float8;
    spent midturn.usage;
    part record;
BEGIN
    SELECT last_seq INTO base FROM midturn.store FOR UPDATE;
    now := midturn.clock();
    IF forgotten IS NOT NULL THEN
        PERFORM midturn.forget(session) FROM json_to_recordset(forgotten) AS each (session bytea);
    END IF;
    IF events IS NOT NULL THEN
        WITH added AS (
            INSERT INTO midturn.events SELECT base + place, session, data
            FROM json_to_recordset(events) AS each (place bigint, session bytea, data bytea)
            RETURNING seq)
        UPDATE midturn.store SET last_seq = (SELECT max(seq) FROM added);
    END IF;
    FOR spent IN SELECT * FROM json_populate_recordset(NULL::midturn.usage, usage) LOOP
        INSERT INTO midturn.usage AS known VALUES (spent.*)
        ON CONFLICT (session, spender) DO UPDATE
        SET input = known.input + excluded.input, cached = known.cached + excluded.cached,
            output = known.output + excluded.output;
    END LOOP;
    IF posts IS NOT NULL THEN
        PERFORM midturn.add_posts(
            posts, base, json_populate_record(NULL::midturn.post_bounds, bounds));
    END IF;
    IF resolved IS NOT NULL THEN
        PERFORM midturn.close_request(session, request, reason)
        FROM json_to_recordset(resolved) AS each (session bytea, request bytea, reason bytea);
    END IF;
    IF history IS NOT NULL THEN
        INSERT INTO midturn.history (session, seq, id, run, mark, stored_at, item, failed)
        SELECT session, midturn.seq_of(seq, base), id, run, mark, now, item, failed
        FROM json_populate_recordset(NULL::midturn.history, history);
    END IF;
    IF copies IS NOT NULL THEN
        PERFORM midturn.copy_history(source, target, run, now)
        FROM json_to_recordset(copies) AS each (source bytea, target bytea, run bytea);
    END IF;
    IF messages IS NOT NULL THEN
        PERFORM midturn.save_messages(messages, base, now);
    END IF;
    IF sessions IS NOT NULL THEN
        INSERT INTO midturn.sessions SELECT session, record, thread, busy, now
        FROM json_populate_recordset(NULL::midturn.sessions, sessions)
        ON CONFLICT (session) DO UPDATE
        SET record = excluded.record, thread = excluded.thread, busy = excluded.busy, touched = now;
    END IF;
    IF attachments IS NOT NULL THEN
        INSERT INTO midturn.attachments (session, id, stored_at, data)
        SELECT session, id, now, data
        FROM json_populate_recordset(NULL::midturn.attachments, attachments);
    END IF;
    FOR part IN SELECT * FROM json_to_recordset(transcripts)
        AS each (session bytea, replaces boolean, items bytea[])
    LOOP
        DELETE FROM midturn.transcripts WHERE part.replaces AND session = part.session;
        INSERT INTO midturn.transcripts (session, item) SELECT part.session, unnest(part.items);
    END LOOP;
    RETURN base;
END $$;

-- The same behind the fence: only for a term that has its lease, and owns all of `touched`.
CREATE FUNCTION midturn.commit(
    me text, commit_number bigint, touched json, is_durable boolean, deltas json,
    forgotten json, events json, usage json, posts json, bounds json, resolved json, history json,
    copies json, messages json, sessions json, attachments json, transcripts json
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    host midturn.hosts;
    base bigint;
BEGIN
    IF NOT is_durable THEN
        SET LOCAL synchronous_commit = off;
    END IF;
    PERFORM FROM midturn.store FOR UPDATE;
    PERFORM midturn.require_term(me);
    SELECT * INTO host FROM midturn.hosts WHERE term = me;
    -- A lower number is a try that its host gave up on, and that has come late.
    IF commit_number <= host.last_commit THEN
        RETURN host.last_base;
    END IF;
    PERFORM FROM json_to_recordset(touched) AS each (key bytea)
    WHERE (SELECT term FROM midturn.owners WHERE session = key) IS DISTINCT FROM me;
    IF FOUND THEN
        RAISE 'it has written for a session that is not its own' USING ERRCODE = 'MT001';
    END IF;
    base := midturn.save(
        forgotten, events, usage, posts, bounds, resolved, history, copies, messages, sessions,
        attachments, transcripts);
    INSERT INTO midturn.deltas
    SELECT nextval('midturn.delta_numbers'), base + after, me, midturn.clock(), data
    FROM json_to_recordset(deltas) AS each (after bigint, data bytea);
    UPDATE midturn.hosts SET last_commit = commit_number, last_base = base WHERE term = me;
    RETURN base;
END $$;
