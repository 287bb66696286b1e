-- Deletes up to `most` rows of each kind that are too old, and says how many.

CREATE FUNCTION midturn.prune(
    keep_events bigint, receipts_s float8, sessions_s float8, attachment_bytes bigint,
    history_s float8, most integer,
    OUT events bigint, OUT receipts bigint, OUT sessions bigint, OUT attachments bigint,
    OUT history bigint, OUT posts bigint
) LANGUAGE plpgsql AS $$
DECLARE
    store midturn.store;
    now float8;
    up_to bigint;
    stale record;
BEGIN
    -- With this lock, no commit can touch a session that is about to go.
    SELECT * INTO store FROM midturn.store FOR UPDATE;
    PERFORM midturn.set_clock();
    now := midturn.clock();

    up_to := least(store.last_seq - keep_events, store.pruned_seq + most);
    WITH gone AS (
        DELETE FROM midturn.events WHERE seq > store.pruned_seq AND seq <= up_to
        RETURNING session, seq
    ), noted AS (
        INSERT INTO midturn.sessions (session, touched, pruned_seq)
        SELECT session, now, max(seq) FROM gone GROUP BY session
        ON CONFLICT (session) DO UPDATE SET pruned_seq = excluded.pruned_seq)
    SELECT count(*) INTO events FROM gone;
    UPDATE midturn.store SET pruned_seq = up_to WHERE pruned_seq < up_to;

    DELETE FROM midturn.messages WHERE ctid = ANY (ARRAY (
        SELECT ctid FROM midturn.messages WHERE settled_at < now - receipts_s
        ORDER BY settled_at LIMIT most));
    GET DIAGNOSTICS receipts = ROW_COUNT;

    DELETE FROM midturn.posts WHERE number = ANY (ARRAY (
        SELECT number FROM midturn.posts WHERE settled_at < now - receipts_s
        ORDER BY settled_at LIMIT most FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS posts = ROW_COUNT;

    DELETE FROM midturn.attachments WHERE number IN (
        SELECT number FROM (
            SELECT session, id, number, stored_at,
                sum(octet_length(data)) OVER (ORDER BY number DESC) AS with_newer
            FROM midturn.attachments) AS file
        WHERE (stored_at < now - receipts_s OR with_newer > attachment_bytes) AND NOT EXISTS (
            SELECT FROM midturn.posts WHERE attachment = file.id AND session = file.session
            AND (state = 'waiting' OR state = 'given_up' AND with_newer <= attachment_bytes)));
    GET DIAGNOSTICS attachments = ROW_COUNT;

    -- Rows are in the order of their ages.
    DELETE FROM midturn.history WHERE number = ANY (ARRAY (
        SELECT number FROM (SELECT * FROM midturn.history ORDER BY number LIMIT most) AS oldest
        WHERE stored_at <= now - history_s));
    GET DIAGNOSTICS history = ROW_COUNT;

    sessions := 0;
    FOR stale IN SELECT session, pruned_seq FROM midturn.sessions AS known
        WHERE touched < now - sessions_s AND NOT midturn.has_work(session)
            AND NOT EXISTS (SELECT FROM midturn.owners WHERE session = known.session)
        ORDER BY touched LIMIT most
    LOOP
        DELETE FROM midturn.transcripts WHERE session = stale.session;
        DELETE FROM midturn.usage WHERE session = stale.session;
        DELETE FROM midturn.sessions WHERE session = stale.session;
        UPDATE midturn.store SET unowned_seq = stale.pruned_seq WHERE unowned_seq < stale.pruned_seq;
        sessions := sessions + 1;
    END LOOP;
END $$;
