-- A session's transcript is its rows of `transcripts`, less those that are listed here: a draft's
-- items, and discarded ones that wait for `sweep`. So replacing a transcript touches no large row.
CREATE TABLE midturn.hidden_items (
    session bytea,
    number bigint,
    is_draft boolean NOT NULL,
    PRIMARY KEY (session, number)
);

CREATE VIEW midturn.shown_items AS SELECT * FROM midturn.transcripts AS stored WHERE NOT EXISTS (
    SELECT FROM midturn.hidden_items WHERE session = stored.session AND number = stored.number
    OFFSET 0);

-- Each row also has the number of the transcript's last item.
CREATE FUNCTION midturn.transcript_page(key bytea, after bigint, most integer, most_bytes integer)
RETURNS TABLE (place bigint, data bytea, last bigint) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT number INTO last FROM midturn.shown_items WHERE session = key
    ORDER BY number DESC LIMIT 1;
    RETURN QUERY SELECT number, item, last FROM (
        SELECT number, item, sum(octet_length(item)) OVER (ORDER BY number) AS size_so_far
        FROM midturn.shown_items WHERE session = key AND number > after ORDER BY number LIMIT most
    ) AS counted WHERE size_so_far - octet_length(item) < most_bytes ORDER BY number;
END $$;

-- Deletes a session's first discarded items, within the bounds of harness/store/records.py.
CREATE FUNCTION midturn.delete_discarded(key bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    discarded bigint;
    size bigint;
    total bigint := 0;
BEGIN
    FOR discarded IN SELECT number FROM midturn.hidden_items
        WHERE session = key AND NOT is_draft ORDER BY number LIMIT 1000
    LOOP
        DELETE FROM midturn.hidden_items WHERE session = key AND number = discarded;
        DELETE FROM midturn.transcripts WHERE session = key AND number = discarded
        RETURNING octet_length(item) INTO size;
        total := total + coalesce(size, 0);
        EXIT WHEN total >= 4 * 1024 * 1024;
    END LOOP;
END $$;

CREATE FUNCTION midturn.sweep() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    key bytea;
BEGIN
    IF NOT EXISTS (SELECT FROM midturn.hidden_items) THEN
        RETURN false;
    END IF;
    -- With this lock, no commit can wait for these rows while it holds others.
    PERFORM FROM midturn.store FOR UPDATE;
    -- A draft whose session has no owner was left by a host that has gone.
    UPDATE midturn.hidden_items AS hidden SET is_draft = false WHERE is_draft AND NOT EXISTS (
        SELECT FROM midturn.owners WHERE session = hidden.session AND term IS NOT NULL);
    SELECT session INTO key FROM midturn.hidden_items WHERE NOT is_draft LIMIT 1;
    PERFORM midturn.delete_discarded(key);
    RETURN key IS NOT NULL;
END $$;

CREATE FUNCTION midturn.change_transcripts(changes json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    change record;
BEGIN
    FOR change IN SELECT * FROM json_to_recordset(changes)
        AS each (session bytea, edit text, items bytea[])
    LOOP
        IF change.edit = 'drop_draft' THEN
            UPDATE midturn.hidden_items SET is_draft = false
            WHERE session = change.session AND is_draft;
        END IF;
        IF change.edit IN ('replace', 'adopt_draft') THEN
            INSERT INTO midturn.hidden_items
            SELECT session, number, false FROM midturn.transcripts WHERE session = change.session
            ON CONFLICT DO NOTHING;
            PERFORM midturn.delete_discarded(change.session);
        END IF;
        IF change.edit = 'adopt_draft' THEN
            DELETE FROM midturn.hidden_items WHERE session = change.session AND is_draft;
        END IF;
        WITH added AS (
            INSERT INTO midturn.transcripts (session, item)
            SELECT change.session, unnest(change.items) RETURNING session, number)
        INSERT INTO midturn.hidden_items
        SELECT session, number, true FROM added WHERE change.edit = 'add_to_draft';
    END LOOP;
END $$;

-- Returns the `seq` before the first of its events.
CREATE OR REPLACE FUNCTION midturn.save(
    forgotten json, events json, usage json, posts json, bounds json, resolved json, history json,
    copies json, messages json, sessions json, attachments json, transcripts json
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    base bigint;
    now float8;
    spent midturn.usage;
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
    IF transcripts IS NOT NULL THEN
        PERFORM midturn.change_transcripts(transcripts);
    END IF;
    RETURN base;
END $$;
