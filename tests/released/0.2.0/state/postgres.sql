--
-- PostgreSQL database dump
--


-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: midturn; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA midturn;


--
-- Name: post_bounds; Type: TYPE; Schema: midturn; Owner: -
--

CREATE TYPE midturn.post_bounds AS (
	in_outbox integer,
	outbox_full bytea,
	in_line integer,
	line_full bytea
);


--
-- Name: ack_post(text, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.ack_post(box text, post_key bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    PERFORM midturn.settle_post(post, 'posted', NULL);
    RETURN post.number IS NOT NULL;
END $$;


--
-- Name: add_posts(json, bigint, midturn.post_bounds); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.add_posts(drafts json, base bigint, bounds midturn.post_bounds) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    draft record;
    box text;
    post midturn.posts;
BEGIN
    FOR draft IN SELECT * FROM json_to_recordset(drafts) AS each (
        key bytea, session bytea, channel bytea, line bytea, messages bytea[], request bytea,
        attachment bytea, seq bigint, at float8, content bytea)
    LOOP
        FOR box IN SELECT name FROM midturn.outboxes
            WHERE (channel IS NULL OR channel = draft.channel)
                AND prefix = substr(draft.session, 1, octet_length(prefix))
            ORDER BY name FOR NO KEY UPDATE
        LOOP
            INSERT INTO midturn.posts
                (outbox, key, session, line, messages, request, attachment, seq, content)
            VALUES (box, draft.key, draft.session, draft.line, draft.messages, draft.request,
                draft.attachment, midturn.seq_of(draft.seq, base), draft.content)
            RETURNING * INTO post;
            PERFORM midturn.join_line(post, draft.at, bounds);
        END LOOP;
    END LOOP;
END $$;


--
-- Name: advance_post(text, bytea, bytea, bigint); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.advance_post(box text, post_key bytea, holder bytea, done bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    IF NOT midturn.is_held(post, holder) THEN
        RETURN false;
    END IF;
    UPDATE midturn.posts SET progress = done WHERE number = post.number;
    UPDATE midturn.post_lines SET ready_at = midturn.clock() + held_s
    WHERE outbox = post.outbox AND line = post.line;
    RETURN true;
END $$;


--
-- Name: claim(text, bytea[]); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.claim(me text, keys bytea[]) RETURNS TABLE(key bytea, owner text, stored bytea, has_work boolean)
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: clock(); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.clock() RETURNS double precision
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (
        SELECT age_s + least(greatest(extract(epoch FROM clock_timestamp() - set_at), 0), 60)
        FROM midturn.clock);
END $$;


--
-- Name: close_request(bytea, bytea, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.close_request(of_session bytea, request_id bytea, why bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    post midturn.posts;
BEGIN
    PERFORM FROM midturn.outboxes ORDER BY name FOR NO KEY UPDATE;
    UPDATE midturn.posts SET lapsed = why WHERE request = request_id AND session = of_session;
    FOR post IN SELECT * FROM midturn.posts
        WHERE request = request_id AND session = of_session AND state = 'waiting'
    LOOP
        PERFORM FROM midturn.post_lines WHERE outbox = post.outbox AND line = post.line
            AND lease IS NOT NULL AND ready_at > midturn.clock();
        IF NOT FOUND OR (midturn.head_of(post.outbox, post.line)).number <> post.number THEN
            PERFORM midturn.settle_post(post, 'given_up', why);
        END IF;
    END LOOP;
END $$;


--
-- Name: commit(text, bigint, json, boolean, json, json, json, json, json, json, json, json, json, json, json, json, json); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.commit(me text, commit_number bigint, touched json, is_durable boolean, deltas json, forgotten json, events json, usage json, posts json, bounds json, resolved json, history json, copies json, messages json, sessions json, attachments json, transcripts json) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: copy_history(bytea, bytea, bytea, double precision); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.copy_history(source bytea, target bytea, before_run bytea, now double precision) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    cut bigint := (SELECT min(number) FROM midturn.history WHERE session = source AND run = before_run);
BEGIN
    INSERT INTO midturn.history (session, seq, id, run, mark, stored_at, item)
    SELECT target, seq, id, run, mark, now, item FROM midturn.history
    WHERE session = source AND (cut IS NULL OR number < cut) ORDER BY number;
END $$;


--
-- Name: forget(bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.forget(key bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: forget_posts(bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.forget_posts(of_session bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    post midturn.posts;
BEGIN
    PERFORM FROM midturn.outboxes ORDER BY name FOR NO KEY UPDATE;
    FOR post IN SELECT * FROM midturn.posts WHERE session = of_session AND state = 'waiting' LOOP
        PERFORM midturn.settle_post(post, 'given_up', NULL);
    END LOOP;
    DELETE FROM midturn.posts WHERE session = of_session;
END $$;


--
-- Name: give_post_up(text, bytea, bytea, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.give_post_up(box text, post_key bytea, holder bytea, why bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    IF NOT midturn.is_held(post, holder) THEN
        RETURN false;
    END IF;
    PERFORM midturn.settle_post(post, 'given_up', why);
    RETURN true;
END $$;


--
-- Name: has_work(bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.has_work(key bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN EXISTS (SELECT FROM midturn.bodies WHERE session = key)
        OR EXISTS (SELECT FROM midturn.sessions WHERE session = key AND busy);
END $$;


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: posts; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.posts (
    number bigint NOT NULL,
    outbox text NOT NULL COLLATE pg_catalog."C",
    key bytea NOT NULL,
    session bytea NOT NULL,
    line bytea NOT NULL,
    messages bytea[] NOT NULL,
    request bytea,
    attachment bytea,
    seq bigint NOT NULL,
    content bytea NOT NULL,
    state text,
    reason bytea,
    lapsed bytea,
    turn bigint,
    since double precision,
    joined_at double precision,
    settled_at double precision,
    tries integer DEFAULT 0 NOT NULL,
    progress bigint DEFAULT 0 NOT NULL
);


--
-- Name: head_of(text, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.head_of(box text, of_line bytea) RETURNS midturn.posts
    LANGUAGE plpgsql
    AS $$
BEGIN
    RETURN (
        SELECT post FROM midturn.posts AS post
        WHERE outbox = box COLLATE "C" AND line = of_line AND state = 'waiting'
        ORDER BY turn LIMIT 1);
END $$;


--
-- Name: hold_line(midturn.posts, bytea, double precision); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.hold_line(post midturn.posts, holder bytea, for_s double precision) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE midturn.post_lines SET lease = holder, held_s = for_s, ready_at = midturn.clock() + for_s
    WHERE outbox = post.outbox AND line = post.line;
END $$;


--
-- Name: is_held(midturn.posts, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.is_held(post midturn.posts, holder bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM FROM midturn.post_lines WHERE outbox = post.outbox AND line = post.line
        AND lease = holder;
    RETURN FOUND AND (midturn.head_of(post.outbox, post.line)).number = post.number;
END $$;


--
-- Name: join(text, text, double precision, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn."join"(me text, host_name text, lease_s double precision, my_room bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM midturn.set_clock();
    INSERT INTO midturn.hosts VALUES (me, host_name, midturn.clock() + lease_s, my_room)
    ON CONFLICT DO NOTHING;
END $$;


--
-- Name: join_line(midturn.posts, double precision, midturn.post_bounds); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.join_line(post midturn.posts, unix_time double precision, bounds midturn.post_bounds) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    now float8 := midturn.clock();
BEGIN
    IF (SELECT waiting FROM midturn.outboxes WHERE name = post.outbox) >= bounds.in_outbox THEN
        PERFORM midturn.settle_post(post, 'given_up', bounds.outbox_full);
        RETURN;
    END IF;
    IF (SELECT waiting FROM midturn.post_lines WHERE outbox = post.outbox AND line = post.line)
        >= bounds.in_line
    THEN
        PERFORM midturn.settle_post(post, 'given_up', bounds.line_full);
        RETURN;
    END IF;
    UPDATE midturn.posts
    SET state = 'waiting', reason = NULL, settled_at = NULL, tries = 0, joined_at = now,
        since = unix_time, turn = 1 + coalesce((
            SELECT max(turn) FROM midturn.posts
            WHERE outbox = post.outbox AND line = post.line AND state = 'waiting'), 0)
    WHERE number = post.number;
    INSERT INTO midturn.post_lines AS known VALUES (post.outbox, post.line, 1, now)
    ON CONFLICT (outbox, line) DO UPDATE SET waiting = known.waiting + 1;
    UPDATE midturn.outboxes SET waiting = waiting + 1 WHERE name = post.outbox;
END $$;


--
-- Name: lock_post(text, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.lock_post(box text, post_key bytea) RETURNS midturn.posts
    LANGUAGE plpgsql
    AS $$
DECLARE
    post midturn.posts;
BEGIN
    PERFORM FROM midturn.outboxes WHERE name = box FOR NO KEY UPDATE;
    SELECT * INTO post FROM midturn.posts WHERE outbox = box AND key = post_key;
    RETURN post;
END $$;


--
-- Name: mail(text, text[], text[], text[], integer); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.mail(me text, serving text[], awaited text[], done text[], most integer) RETURNS TABLE(call_id text, is_call boolean, data bytea)
    LANGUAGE plpgsql
    AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    DELETE FROM midturn.calls WHERE id = ANY (done);
    RETURN QUERY SELECT id, true, request FROM midturn.calls
        WHERE owner = me AND answer IS NULL AND id <> ALL (serving) ORDER BY number LIMIT most;
    RETURN QUERY SELECT wanted, false, answer
        FROM unnest(awaited) AS wanted LEFT JOIN midturn.calls ON id = wanted
        WHERE answer IS NOT NULL OR owner IS NULL;
END $$;


--
-- Name: prune(bigint, double precision, double precision, bigint, double precision, integer); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.prune(keep_events bigint, receipts_s double precision, sessions_s double precision, attachment_bytes bigint, history_s double precision, most integer, OUT events bigint, OUT receipts bigint, OUT sessions bigint, OUT attachments bigint, OUT history bigint, OUT posts bigint) RETURNS record
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: put_post_back(text, bytea, bytea, double precision); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.put_post_back(box text, post_key bytea, holder bytea, after_s double precision) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    IF NOT midturn.is_held(post, holder) THEN
        RETURN false;
    END IF;
    PERFORM midturn.hold_line(post, NULL, after_s);
    RETURN true;
END $$;


--
-- Name: register(text, bytea, bytea, integer); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.register(box text, of_channel bytea, of_prefix bytea, most integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM FROM midturn.store FOR UPDATE;
    INSERT INTO midturn.outboxes SELECT box, of_channel, of_prefix
    WHERE (SELECT count(*) FROM midturn.outboxes) < most ON CONFLICT DO NOTHING;
END $$;


--
-- Name: release(text, bytea[], text[]); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.release(me text, keys bytea[], heirs text[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: renew(text, double precision, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.renew(me text, lease_s double precision, my_room bytea) RETURNS TABLE(other text, data bytea)
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: require_term(text); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.require_term(me text) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM FROM midturn.hosts WHERE term = me AND expires_at > midturn.clock() FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE 'its lease has run out' USING ERRCODE = 'MT001';
    END IF;
END $$;


--
-- Name: resend_post(text, bytea, double precision, json); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.resend_post(box text, post_key bytea, unix_time double precision, bounds json) RETURNS SETOF midturn.posts
    LANGUAGE plpgsql
    AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    IF post.state = 'given_up' AND post.lapsed IS NOT NULL THEN
        PERFORM midturn.settle_post(post, 'given_up', post.lapsed);
    ELSIF post.state = 'given_up' THEN
        PERFORM midturn.join_line(
            post, unix_time, json_populate_record(NULL::midturn.post_bounds, bounds));
    END IF;
    RETURN QUERY SELECT * FROM midturn.posts WHERE number = post.number;
END $$;


--
-- Name: save(json, json, json, json, json, json, json, json, json, json, json, json); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.save(forgotten json, events json, usage json, posts json, bounds json, resolved json, history json, copies json, messages json, sessions json, attachments json, transcripts json) RETURNS bigint
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: save_messages(json, bigint, double precision); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.save_messages(changes json, base bigint, now double precision) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: send(text, text, text, bytea, text); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.send(me text, recipient text, call_id text, data bytea, hint text) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: seq_of(bigint, bigint); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.seq_of(given bigint, base bigint) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (given < 0) THEN (base - given) ELSE given END;


--
-- Name: set_clock(); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.set_clock() RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    UPDATE midturn.clock SET age_s = midturn.clock(), set_at = clock_timestamp()
    WHERE abs(extract(epoch FROM clock_timestamp() - set_at)) > 5;
END $$;


--
-- Name: settle_post(midturn.posts, text, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.settle_post(post midturn.posts, outcome text, why bytea) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF post.state = 'waiting' THEN
        IF (midturn.head_of(post.outbox, post.line)).number = post.number THEN
            PERFORM midturn.hold_line(post, NULL, 0);
        END IF;
        DELETE FROM midturn.post_lines
        WHERE outbox = post.outbox AND line = post.line AND waiting = 1;
        UPDATE midturn.post_lines SET waiting = waiting - 1
        WHERE outbox = post.outbox AND line = post.line;
        UPDATE midturn.outboxes SET waiting = waiting - 1 WHERE name = post.outbox;
    END IF;
    UPDATE midturn.posts SET state = outcome, reason = why, settled_at = midturn.clock()
    WHERE number = post.number;
END $$;


--
-- Name: take_duty(text, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.take_duty(me text, duty bytea) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM midturn.duties WHERE name = duty) THEN
        PERFORM midturn.require_term(me);
        INSERT INTO midturn.duties VALUES (duty, me) ON CONFLICT DO NOTHING;
    END IF;
    RETURN EXISTS (SELECT FROM midturn.duties WHERE name = duty AND term = me);
END $$;


--
-- Name: take_posts(text, bytea, double precision, integer, integer, double precision, double precision, bytea); Type: FUNCTION; Schema: midturn; Owner: -
--

CREATE FUNCTION midturn.take_posts(box text, holder bytea, lease_s double precision, most integer, room_bytes integer, max_age_s double precision, unix_time double precision, too_old bytea) RETURNS SETOF midturn.posts
    LANGUAGE plpgsql
    AS $$
DECLARE
    now float8;
    ready bytea;
    taken bytea[] := '{}';
    post midturn.posts;
BEGIN
    PERFORM FROM midturn.outboxes WHERE name = box FOR NO KEY UPDATE;
    -- No more than this at once, so that it holds no commit up for long.
    FOR look IN 1..200 LOOP
        now := midturn.clock();
        SELECT line INTO ready FROM midturn.post_lines
        WHERE outbox = box AND ready_at <= now ORDER BY ready_at LIMIT 1;
        -- A short lease may have run out already.
        EXIT WHEN ready IS NULL OR ready = ANY (taken) OR cardinality(taken) = most OR room_bytes <= 0;
        post := midturn.head_of(box, ready);
        IF post.lapsed IS NOT NULL THEN
            PERFORM midturn.settle_post(post, 'given_up', post.lapsed);
        ELSIF greatest(unix_time - post.since, now - post.joined_at) > max_age_s THEN
            PERFORM midturn.settle_post(post, 'given_up', too_old);
        ELSE
            UPDATE midturn.posts SET tries = tries + 1 WHERE number = post.number;
            PERFORM midturn.hold_line(post, holder, lease_s);
            taken := taken || ready;
            room_bytes := room_bytes - octet_length(post.content);
            RETURN NEXT post;
        END IF;
    END LOOP;
END $$;


--
-- Name: attachments; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.attachments (
    session bytea NOT NULL,
    id bytea NOT NULL,
    number bigint NOT NULL,
    stored_at double precision NOT NULL,
    data bytea NOT NULL
);
ALTER TABLE ONLY midturn.attachments ALTER COLUMN data SET STORAGE EXTERNAL;


--
-- Name: attachments_number_seq; Type: SEQUENCE; Schema: midturn; Owner: -
--

ALTER TABLE midturn.attachments ALTER COLUMN number ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME midturn.attachments_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: bodies; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.bodies (
    session bytea NOT NULL,
    id bytea NOT NULL,
    body bytea NOT NULL,
    seq bigint,
    at double precision
);


--
-- Name: calls; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.calls (
    id text NOT NULL,
    number bigint NOT NULL,
    caller text NOT NULL,
    owner text,
    request bytea NOT NULL,
    answer bytea
);


--
-- Name: calls_number_seq; Type: SEQUENCE; Schema: midturn; Owner: -
--

ALTER TABLE midturn.calls ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME midturn.calls_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: clock; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.clock (
    age_s double precision NOT NULL,
    set_at timestamp with time zone NOT NULL
);


--
-- Name: delta_numbers; Type: SEQUENCE; Schema: midturn; Owner: -
--

CREATE SEQUENCE midturn.delta_numbers
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;


--
-- Name: deltas; Type: TABLE; Schema: midturn; Owner: -
--

CREATE UNLOGGED TABLE midturn.deltas (
    number bigint NOT NULL,
    after_seq bigint NOT NULL,
    term text NOT NULL,
    stored_at double precision NOT NULL,
    data bytea NOT NULL
);


--
-- Name: duties; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.duties (
    name bytea NOT NULL,
    term text NOT NULL
);


--
-- Name: events; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.events (
    seq bigint NOT NULL,
    session bytea NOT NULL,
    data bytea NOT NULL
);


--
-- Name: history; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.history (
    number bigint NOT NULL,
    session bytea NOT NULL,
    seq bigint NOT NULL,
    id bytea,
    run bytea,
    mark bytea,
    stored_at double precision NOT NULL,
    item bytea NOT NULL,
    failed bytea
);


--
-- Name: history_number_seq; Type: SEQUENCE; Schema: midturn; Owner: -
--

ALTER TABLE midturn.history ALTER COLUMN number ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME midturn.history_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: hosts; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.hosts (
    term text NOT NULL,
    name text NOT NULL,
    expires_at double precision NOT NULL,
    room bytea NOT NULL,
    last_commit bigint DEFAULT 0 NOT NULL,
    last_base bigint DEFAULT 0 NOT NULL
);


--
-- Name: messages; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.messages (
    session bytea NOT NULL,
    id bytea NOT NULL,
    receipt bytea,
    receipt_seq bigint,
    progress bytea,
    settled_at double precision
);


--
-- Name: notes; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.notes (
    book text NOT NULL,
    key bytea NOT NULL,
    value bytea NOT NULL,
    number bigint NOT NULL
);


--
-- Name: outboxes; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.outboxes (
    name text NOT NULL COLLATE pg_catalog."C",
    channel bytea,
    prefix bytea NOT NULL,
    waiting integer DEFAULT 0 NOT NULL
);


--
-- Name: owners; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.owners (
    session bytea NOT NULL,
    term text,
    heir text
);


--
-- Name: post_lines; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.post_lines (
    outbox text NOT NULL COLLATE pg_catalog."C",
    line bytea NOT NULL,
    waiting integer NOT NULL,
    ready_at double precision NOT NULL,
    lease bytea,
    held_s double precision
);


--
-- Name: posts_number_seq; Type: SEQUENCE; Schema: midturn; Owner: -
--

ALTER TABLE midturn.posts ALTER COLUMN number ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME midturn.posts_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: sessions; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.sessions (
    session bytea NOT NULL,
    record bytea,
    thread bytea,
    busy boolean DEFAULT false NOT NULL,
    touched double precision NOT NULL,
    pruned_seq bigint DEFAULT 0 NOT NULL
);


--
-- Name: store; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.store (
    id text NOT NULL,
    version integer NOT NULL,
    last_seq bigint DEFAULT 0 NOT NULL,
    pruned_seq bigint DEFAULT 0 NOT NULL,
    unowned_seq bigint DEFAULT 0 NOT NULL
);


--
-- Name: transcripts; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.transcripts (
    session bytea NOT NULL,
    number bigint NOT NULL,
    item bytea NOT NULL
);


--
-- Name: transcripts_number_seq; Type: SEQUENCE; Schema: midturn; Owner: -
--

ALTER TABLE midturn.transcripts ALTER COLUMN number ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME midturn.transcripts_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: usage; Type: TABLE; Schema: midturn; Owner: -
--

CREATE TABLE midturn.usage (
    session bytea NOT NULL,
    spender bytea NOT NULL,
    sender bytea NOT NULL,
    model bytea NOT NULL,
    input bigint NOT NULL,
    cached bigint NOT NULL,
    output bigint NOT NULL
);


--
-- Data for Name: attachments; Type: TABLE DATA; Schema: midturn; Owner: -
--



--
-- Data for Name: bodies; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.bodies VALUES ('\x62757379', '\x7374617274', '\x7b226964223a227374617274222c2274657874223a22537461727420776f726b696e67222c2273657373696f6e223a2262757379222c22726f6c65223a226f776e6572227d', 70, 1798745811.4164112);
INSERT INTO midturn.bodies VALUES ('\x62757379', '\x7374656572', '\x7b226964223a227374656572222c2274657874223a227374656572222c2273657373696f6e223a2262757379222c22726f6c65223a226f776e6572227d', 78, 1798745811.4366555);
INSERT INTO midturn.bodies VALUES ('\x62757379', '\x66696c65', '\x7b226964223a2266696c65222c2274657874223a2266696c65222c2273657373696f6e223a2262757379222c2273656e646572223a2262656e222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2266696c6573223a5b7b226e616d65223a226e6f7465732e747874222c2270617468223a222f746d702f6d69647475726e2d302e322e302f73746174652f66696c65732f63396263303732663466613831383934363663322f6638616264346538656564662f6e6f7465732e747874222c2273697a65223a31307d5d7d', 79, 1798745811.441073);
INSERT INTO midturn.bodies VALUES ('\x62757379', '\x696d616765', '\x7b226964223a22696d616765222c2274657874223a22696d616765222c2273657373696f6e223a2262757379222c22696d61676573223a5b22646174613a696d6167652f706e673b6261736536342c6956424f5277304b47676f414141414e53556845556741414141674141414149434149414141424c62536e6341414141456b6c45515652346e4750387a3441644d4f455148365153414d314241512f6f51654a764141414141456c46546b5375516d4343225d2c22726f6c65223a226775657374227d', 80, 1798745811.4435136);
INSERT INTO midturn.bodies VALUES ('\x62757379', '\x736368656d61', '\x7b226964223a22736368656d61222c2274657874223a22736368656d61222c2273657373696f6e223a2262757379222c22726f6c65223a226f776e6572222c226f75747075745f736368656d61223a227b5c22747970655c223a5c226f626a6563745c222c5c2272657175697265645c223a5b5c226f6b5c225d7d227d', 81, 1798745811.4459832);
INSERT INTO midturn.bodies VALUES ('\x62757379', '\x656469746564', '\x7b226964223a22656469746564222c2274657874223a22656469746564206c61746572222c2273657373696f6e223a2262757379222c22726f6c65223a226f776e6572227d', 82, 1798745811.4476457);
INSERT INTO midturn.bodies VALUES ('\x627573792d636f6465', '\x7374617274', '\x7b226964223a227374617274222c2274657874223a22537461727420776f726b696e67222c2273657373696f6e223a22627573792d636f6465222c22726f6c65223a226f776e6572227d', 84, 1798745811.4524083);
INSERT INTO midturn.bodies VALUES ('\x627573792d636f6465', '\x6e657874', '\x7b226964223a226e657874222c2274657874223a225468656e2074686973222c2273657373696f6e223a22627573792d636f6465222c22726f6c65223a226f776e6572227d', 92, 1798745811.6293256);


--
-- Data for Name: calls; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.calls OVERRIDING SYSTEM VALUE VALUES ('c9234b2eedd156509af72044', 1, '7a4cfc425d1c7b0d', '194f817dddb19ef5', '\x7b2263616c6c6572223a2237613463666334323564316337623064222c226e616d65223a22737461747573222c2273657373696f6e223a2262757379222c22617267756d656e7473223a5b5d7d', NULL);
INSERT INTO midturn.calls OVERRIDING SYSTEM VALUE VALUES ('597e8ca518945c53f4ed7fc7', 2, '7a4cfc425d1c7b0d', '194f817dddb19ef5', '\x7b2263616c6c6572223a2237613463666334323564316337623064222c226e616d65223a227375626d6974222c2273657373696f6e223a2262757379222c22617267756d656e7473223a5b7b226d657373616765223a7b226964223a2239376139373537373034353234336266222c2274657874223a224e657665722061636b6e6f776c6564676564222c2273657373696f6e223a2262757379222c22726f6c65223a226f776e6572227d2c2266696c6573223a5b5d2c226d6f6465223a6e756c6c2c226d61795f62655f636f6d6d616e64223a747275652c226661756c74223a6e756c6c7d5d7d', NULL);
INSERT INTO midturn.calls OVERRIDING SYSTEM VALUE VALUES ('769afd14108309da7be72d45', 3, '7a4cfc425d1c7b0d', '194f817dddb19ef5', '\x7b2263616c6c6572223a2237613463666334323564316337623064222c226e616d65223a2263616e63656c222c2273657373696f6e223a22627573792d636f6465222c22617267756d656e7473223a5b226e657874225d7d', NULL);


--
-- Data for Name: clock; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.clock VALUES (0, '2026-12-31 19:36:50.482546+00');


--
-- Data for Name: deltas; Type: TABLE DATA; Schema: midturn; Owner: -
--



--
-- Data for Name: duties; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.duties VALUES ('\x74656c656772616d', '194f817dddb19ef5');


--
-- Data for Name: events; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.events VALUES (1, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e383536343937382c226964223a22706f73746564222c227374617465223a22717565756564222c2270726576696577223a224973206974207761726d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (2, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e383536383036352c2272756e223a2264333130653661376236373134643138222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (3, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e383536383131352c2272756e223a2264333130653661376236373134643138222c226964223a2263333532323262383734656361633739222c22766961223a227374617274222c226d65737361676573223a5b22706f73746564225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (4, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e3836383932382c2272756e223a2264333130653661376236373134643138222c226964223a22706f73746564222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974207761726d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (5, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e3838323530342c2272756e223a2264333130653661376236373134643138222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2273656e646572223a22616e61222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (6, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e383834303838332c2272756e223a2264333130653661376236373134643138222c226964223a22706f73746564222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974207761726d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (7, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e383834323032322c2272756e223a2264333130653661376236373134643138222c2263616c6c223a2263616c6c5f31222c226e616d65223a226c6f6f6b5f7570222c2264657461696c223a227b7d222c2274797065223a22746f6f6c2e73746172746564227d');
INSERT INTO midturn.events VALUES (8, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e3838383933322c2272756e223a2264333130653661376236373134643138222c2263616c6c223a2263616c6c5f31222c226e616d65223a226c6f6f6b5f7570222c22737461747573223a22636f6d706c65746564222c2264657461696c223a227b7d222c226f7574707574223a22497420697320323120646567726565732e222c226368616e6765645f66696c6573223a5b5d2c2274797065223a22746f6f6c2e656e646564227d');
INSERT INTO midturn.events VALUES (9, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e3839343530312c2272756e223a2264333130653661376236373134643138222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2273656e646572223a22616e61222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (10, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e3839353130372c2272756e223a2264333130653661376236373134643138222c2274657874223a225761726d20656e6f7567682e222c226d65737361676573223a5b7b226964223a22706f73746564222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d7d5d2c22726f75746573223a5b7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d5d2c2274797065223a227265706c79227d');
INSERT INTO midturn.events VALUES (11, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e383935353639382c2272756e223a2264333130653661376236373134643138222c226964223a22706f73746564222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a225761726d20656e6f7567682e222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974207761726d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (12, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e383935353934362c2272756e223a2264333130653661376236373134643138222c22737461747573223a22636f6d706c65746564222c2266696e69736865645f746f6f6c73223a5b226c6f6f6b5f75703a207b7d225d2c226368616e6765645f66696c6573223a5b5d2c2274797065223a2272756e2e656e646564227d');
INSERT INTO midturn.events VALUES (13, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393131313730322c226964223a22676976656e2d7570222c227374617465223a22717565756564222c2270726576696577223a224973206974206472793f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (14, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393131333934342c2272756e223a2235653961386362353763623866653132222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (15, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e3931313339382c2272756e223a2235653961386362353763623866653132222c226964223a2234666531373233343866613939383833222c22766961223a227374617274222c226d65737361676573223a5b22676976656e2d7570225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (16, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393134383034322c2272756e223a2235653961386362353763623866653132222c226964223a22676976656e2d7570222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974206472793f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (17, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393139333530392c2272756e223a2235653961386362353763623866653132222c226964223a22676976656e2d7570222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974206472793f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (18, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e3932303430342c2272756e223a2235653961386362353763623866653132222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2273656e646572223a22616e61222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (19, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393231303138382c2272756e223a2235653961386362353763623866653132222c2274657874223a2244727920656e6f7567682e222c226d65737361676573223a5b7b226964223a22676976656e2d7570222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d7d5d2c22726f75746573223a5b7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d5d2c2274797065223a227265706c79227d');
INSERT INTO midturn.events VALUES (20, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393231333439332c2272756e223a2235653961386362353763623866653132222c226964223a22676976656e2d7570222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2244727920656e6f7567682e222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974206472793f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (21, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393231333636352c2272756e223a2235653961386362353763623866653132222c22737461747573223a22636f6d706c65746564222c2266696e69736865645f746f6f6c73223a5b5d2c226368616e6765645f66696c6573223a5b5d2c2274797065223a2272756e2e656e646564227d');
INSERT INTO midturn.events VALUES (22, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393336303035342c226964223a227761697473222c227374617465223a22717565756564222c2270726576696577223a2249732069742063616c6d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (23, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e3933363335352c2272756e223a2265646362373930633566666439363963222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (24, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393336333630342c2272756e223a2265646362373930633566666439363963222c226964223a2231656563323363376564633661306364222c22766961223a227374617274222c226d65737361676573223a5b227761697473225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (25, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e39343031332c2272756e223a2265646362373930633566666439363963222c226964223a227761697473222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a2249732069742063616c6d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (26, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393436363839382c2272756e223a2265646362373930633566666439363963222c226964223a227761697473222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a2249732069742063616c6d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (27, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393437393136332c2272756e223a2265646362373930633566666439363963222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2273656e646572223a22616e61222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (28, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393438373331372c2272756e223a2265646362373930633566666439363963222c2274657874223a2243616c6d20656e6f7567682e222c226d65737361676573223a5b7b226964223a227761697473222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d7d5d2c22726f75746573223a5b7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d5d2c2274797065223a227265706c79227d');
INSERT INTO midturn.events VALUES (29, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393439323831352c2272756e223a2265646362373930633566666439363963222c226964223a227761697473222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2243616c6d20656e6f7567682e222c22696e5f686973746f7279223a747275652c2270726576696577223a2249732069742063616c6d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (30, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393439333132322c2272756e223a2265646362373930633566666439363963222c22737461747573223a22636f6d706c65746564222c2266696e69736865645f746f6f6c73223a5b5d2c226368616e6765645f66696c6573223a5b5d2c2274797065223a2272756e2e656e646564227d');
INSERT INTO midturn.events VALUES (31, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393632343539362c226964223a226661696c6564222c227374617465223a22717565756564222c2270726576696577223a224973206974206272696768743f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (32, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393632383237372c2272756e223a2236663863326132343562616533373834222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (33, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393632383333322c2272756e223a2236663863326132343562616533373834222c226964223a2266353336613833333264663537643261222c22766961223a227374617274222c226d65737361676573223a5b226661696c6564225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (34, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393636323230392c2272756e223a2236663863326132343562616533373834222c226964223a226661696c6564222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974206272696768743f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (35, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393734323139362c2272756e223a2236663863326132343562616533373834222c226964223a226661696c6564222c227374617465223a226661696c6564222c22766961223a227374617274222c22636f6465223a2272756e5f6661696c6564222c22726561736f6e223a22546865206d6f64656c2063616c6c206661696c656420284854545020343030293a207363726970746564206661696c757265222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974206272696768743f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (36, '\x74616c6b6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393734323634362c2272756e223a2236663863326132343562616533373834222c22737461747573223a226661696c6564222c22726561736f6e223a22546865206d6f64656c2063616c6c206661696c656420284854545020343030293a207363726970746564206661696c757265222c2266696e69736865645f746f6f6c73223a5b5d2c226368616e6765645f66696c6573223a5b5d2c2274797065223a2272756e2e656e646564227d');
INSERT INTO midturn.events VALUES (42, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393930373738322c2272756e223a2235623066623661346266376432613637222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (43, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393931333632362c2272756e223a2235623066623661346266376432613637222c2274657874223a2248656c6c6f2c207465616d2e222c226d65737361676573223a5b7b226964223a2268656c6c6f222c2273656e646572223a6e756c6c2c22726f757465223a6e756c6c7d5d2c22726f75746573223a5b5d2c2274797065223a227265706c79227d');
INSERT INTO midturn.events VALUES (44, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393931373738392c2272756e223a2235623066623661346266376432613637222c226964223a2268656c6c6f222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2248656c6c6f2c207465616d2e222c22696e5f686973746f7279223a747275652c2270726576696577223a2248656c6c6f222c22726f6c65223a226775657374222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (45, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393931383032352c2272756e223a2235623066623661346266376432613637222c22737461747573223a22636f6d706c65746564222c2266696e69736865645f746f6f6c73223a5b5d2c226368616e6765645f66696c6573223a5b5d2c2274797065223a2272756e2e656e646564227d');
INSERT INTO midturn.events VALUES (49, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e313033383335382c2272756e223a2263343937303862303265633933383164222c226964223a226669727374222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a225772697465206f6e65222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (53, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e3138343839322c2272756e223a2263343937303862303265633933383164222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (58, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e323439393838332c226964223a227365636f6e64222c227374617465223a22717565756564222c2270726576696577223a2257726974652074776f222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (59, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e323530333131392c2272756e223a2264343536646630316262663561646464222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (60, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e323530333136362c2272756e223a2264343536646630316262663561646464222c226964223a2238383035363932313034363531303237222c22766961223a227374617274222c226d65737361676573223a5b227365636f6e64225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (61, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e323835323031352c2272756e223a2264343536646630316262663561646464222c226964223a227365636f6e64222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a2257726974652074776f222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (65, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e333532383233332c2272756e223a2264343536646630316262663561646464222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (75, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343234343239372c2272756e223a2236633437323030633366373831646561222c226964223a227374617274222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a22537461727420776f726b696e67222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (76, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343234343834352c2272756e223a2236633437323030633366373831646561222c2263616c6c223a2263616c6c5f3139222c226e616d65223a226c6f6f6b5f7570222c2264657461696c223a227b7d222c2274797065223a22746f6f6c2e73746172746564227d');
INSERT INTO midturn.events VALUES (78, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343336363535352c226964223a227374656572222c227374617465223a22717565756564222c2270726576696577223a227374656572222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (81, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343435393833322c226964223a22736368656d61222c227374617465223a22717565756564222c2270726576696577223a22736368656d61222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (83, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343438373734382c226964223a22656469746564222c227374617465223a22717565756564222c2270726576696577223a22656469746564206c61746572222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (91, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e363037333539362c2272756e223a2263363936656437306161303866353733222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (37, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e3938313136362c226964223a2268656c6c6f222c227374617465223a22717565756564222c2270726576696577223a2248656c6c6f222c22726f6c65223a226775657374222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (38, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393831333935352c2272756e223a2235623066623661346266376432613637222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (39, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393831333938382c2272756e223a2235623066623661346266376432613637222c226964223a2236333962323534303130393739613034222c22766961223a227374617274222c226d65737361676573223a5b2268656c6c6f225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (40, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393835303937322c2272756e223a2235623066623661346266376432613637222c226964223a2268656c6c6f222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a2248656c6c6f222c22726f6c65223a226775657374222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (50, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e313738343631362c2272756e223a2263343937303862303265633933383164222c226964223a226669727374222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a225772697465206f6e65222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (51, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e313738353837322c2272756e223a2263343937303862303265633933383164222c2263616c6c223a2263616c6c5f3131222c226e616d65223a227368656c6c222c2264657461696c223a222f62696e2f62617368202d6320276563686f206f6e65203e206f6e652e7478743b206563686f206275696c74203e206275696c642e6c6f6727222c2274797065223a22746f6f6c2e73746172746564227d');
INSERT INTO midturn.events VALUES (54, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e323132333236332c2272756e223a2263343937303862303265633933383164222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (56, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e323436383639382c2272756e223a2263343937303862303265633933383164222c226964223a226669727374222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2257726f7465206f6e652e222c22696e5f686973746f7279223a747275652c2270726576696577223a225772697465206f6e65222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (57, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e323436393039342c2272756e223a2263343937303862303265633933383164222c22737461747573223a22636f6d706c65746564222c2266696e69736865645f746f6f6c73223a5b227368656c6c3a202f62696e2f62617368202d6320276563686f206f6e65203e206f6e652e7478743b206563686f206275696c74203e206275696c642e6c6f6727225d2c226368616e6765645f66696c6573223a5b222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c65732f6f6e652e747874225d2c2274797065223a2272756e2e656e646564227d');
INSERT INTO midturn.events VALUES (62, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e333432373336322c2272756e223a2264343536646630316262663561646464222c226964223a227365636f6e64222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a2257726974652074776f222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (63, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e333432383233332c2272756e223a2264343536646630316262663561646464222c2263616c6c223a2263616c6c5f3135222c226e616d65223a227368656c6c222c2264657461696c223a222f62696e2f62617368202d6320276563686f2074776f203e2074776f2e74787427222c2274797065223a22746f6f6c2e73746172746564227d');
INSERT INTO midturn.events VALUES (66, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e333739313533352c2272756e223a2264343536646630316262663561646464222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (68, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e343130303635342c2272756e223a2264343536646630316262663561646464222c226964223a227365636f6e64222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2257726f74652074776f2e222c22696e5f686973746f7279223a747275652c2270726576696577223a2257726974652074776f222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (69, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e343130312c2272756e223a2264343536646630316262663561646464222c22737461747573223a22636f6d706c65746564222c2266696e69736865645f746f6f6c73223a5b227368656c6c3a202f62696e2f62617368202d6320276563686f2074776f203e2074776f2e74787427225d2c226368616e6765645f66696c6573223a5b222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c65732f74776f2e747874225d2c2274797065223a2272756e2e656e646564227d');
INSERT INTO midturn.events VALUES (70, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343136343131322c226964223a227374617274222c227374617465223a22717565756564222c2270726576696577223a22537461727420776f726b696e67222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (71, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343136363438392c2272756e223a2236633437323030633366373831646561222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (72, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343136363533392c2272756e223a2236633437323030633366373831646561222c226964223a2231373333646431313331363166656639222c22766961223a227374617274222c226d65737361676573223a5b227374617274225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (73, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343139353538382c2272756e223a2236633437323030633366373831646561222c226964223a227374617274222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a22537461727420776f726b696e67222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (77, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343236343738392c2272756e223a2236633437323030633366373831646561222c2263616c6c223a2263616c6c5f3139222c226e616d65223a226c6f6f6b5f7570222c22737461747573223a22636f6d706c65746564222c2264657461696c223a227b7d222c226f7574707574223a22497420697320323120646567726565732e222c226368616e6765645f66696c6573223a5b5d2c2274797065223a22746f6f6c2e656e646564227d');
INSERT INTO midturn.events VALUES (80, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343433353133362c226964223a22696d616765222c227374617465223a22717565756564222c2270726576696577223a22696d616765222c22726f6c65223a226775657374222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (84, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e343532343038332c226964223a227374617274222c227374617465223a22717565756564222c2270726576696577223a22537461727420776f726b696e67222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (85, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e343532363235352c2272756e223a2263363936656437306161303866353733222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (86, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e343532363238342c2272756e223a2263363936656437306161303866353733222c226964223a2234616535633633646534336461333138222c22766961223a227374617274222c226d65737361676573223a5b227374617274225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (88, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e3630303131352c2272756e223a2263363936656437306161303866353733222c226964223a227374617274222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a22537461727420776f726b696e67222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (89, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e363030313931362c2272756e223a2263363936656437306161303866353733222c2263616c6c223a2263616c6c5f3231222c226e616d65223a227368656c6c222c2264657461696c223a222f62696e2f62617368202d6320276563686f2068616c66203e2068616c662e74787427222c2274797065223a22746f6f6c2e73746172746564227d');
INSERT INTO midturn.events VALUES (41, '\x7465616d3a61', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393839363839382c2272756e223a2235623066623661346266376432613637222c226964223a2268656c6c6f222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a2248656c6c6f222c22726f6c65223a226775657374222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (46, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831302e393939333438362c226964223a226669727374222c227374617465223a22717565756564222c2270726576696577223a225772697465206f6e65222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (47, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831302e393939363734332c2272756e223a2263343937303862303265633933383164222c226b696e64223a227475726e222c2274797065223a2272756e2e73746172746564227d');
INSERT INTO midturn.events VALUES (48, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831302e393939363738312c2272756e223a2263343937303862303265633933383164222c226964223a2234636262346133313365653966343235222c22766961223a227374617274222c226d65737361676573223a5b226669727374225d2c2274797065223a2264656c6976657279227d');
INSERT INTO midturn.events VALUES (52, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e313739363037392c2272756e223a2263343937303862303265633933383164222c2263616c6c223a2263616c6c5f3131222c226e616d65223a227368656c6c222c22737461747573223a22636f6d706c65746564222c2264657461696c223a222f62696e2f62617368202d6320276563686f206f6e65203e206f6e652e7478743b206563686f206275696c74203e206275696c642e6c6f6727222c226f7574707574223a22222c226368616e6765645f66696c6573223a5b5d2c2274797065223a22746f6f6c2e656e646564227d');
INSERT INTO midturn.events VALUES (55, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e3231393533382c2272756e223a2263343937303862303265633933383164222c2274657874223a2257726f7465206f6e652e222c226d65737361676573223a5b7b226964223a226669727374222c2273656e646572223a6e756c6c2c22726f757465223a6e756c6c7d5d2c22726f75746573223a5b5d2c2274797065223a227265706c79227d');
INSERT INTO midturn.events VALUES (64, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e333438303334392c2272756e223a2264343536646630316262663561646464222c2263616c6c223a2263616c6c5f3135222c226e616d65223a227368656c6c222c22737461747573223a22636f6d706c65746564222c2264657461696c223a222f62696e2f62617368202d6320276563686f2074776f203e2074776f2e74787427222c226f7574707574223a22222c226368616e6765645f66696c6573223a5b5d2c2274797065223a22746f6f6c2e656e646564227d');
INSERT INTO midturn.events VALUES (67, '\x636f6465', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e33383431372c2272756e223a2264343536646630316262663561646464222c2274657874223a2257726f74652074776f2e222c226d65737361676573223a5b7b226964223a227365636f6e64222c2273656e646572223a6e756c6c2c22726f757465223a6e756c6c7d5d2c22726f75746573223a5b5d2c2274797065223a227265706c79227d');
INSERT INTO midturn.events VALUES (74, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343233353735362c2272756e223a2236633437323030633366373831646561222c22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c226d6f64656c223a227363726970746564222c2274797065223a227573616765227d');
INSERT INTO midturn.events VALUES (79, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e3434313037332c226964223a2266696c65222c227374617465223a22717565756564222c2270726576696577223a2266696c65222c2273656e646572223a2262656e222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (82, '\x62757379', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343437363435372c226964223a22656469746564222c227374617465223a22717565756564222c2270726576696577223a22656469746564222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (87, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e353434333433352c2272756e223a2263363936656437306161303866353733222c226964223a227374617274222c227374617465223a2273656e74222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a22537461727420776f726b696e67222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (90, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e3630333233312c2272756e223a2263363936656437306161303866353733222c2263616c6c223a2263616c6c5f3231222c226e616d65223a227368656c6c222c22737461747573223a22636f6d706c65746564222c2264657461696c223a222f62696e2f62617368202d6320276563686f2068616c66203e2068616c662e74787427222c226f7574707574223a22222c226368616e6765645f66696c6573223a5b5d2c2274797065223a22746f6f6c2e656e646564227d');
INSERT INTO midturn.events VALUES (92, '\x627573792d636f6465', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e363239333235362c226964223a226e657874222c227374617465223a22717565756564222c2270726576696577223a225468656e2074686973222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');
INSERT INTO midturn.events VALUES (93, '\x6d61726b6572', '\x7b2273657373696f6e223a226d61726b6572222c226174223a313739383734353831312e3633333032382c226964223a22656e64222c227374617465223a2268616e646c6564222c227265706c79223a226d6f64653a207374656572202864656661756c74295c6e6465626f756e63653a2036303030306d732028676c6f62616c295c6e6d61785f776169743a203330303030306d73202864656661756c74295c6e6361703a203230202864656661756c74295c6e64726f703a2073756d6d6172697a65202864656661756c7429222c2270726576696577223a222f7175657565222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d');


--
-- Data for Name: history; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.history VALUES (1, '\x74616c6b6564', 10, NULL, '\x64333130653661376236373134643138', NULL, 0.415137, '\x7b22736571223a302c226174223a313739383734353831302e3839353130372c226b696e64223a227265706c79222c2274657874223a225761726d20656e6f7567682e222c2272756e223a2264333130653661376236373134643138222c226964223a6e756c6c2c2273656e646572223a6e756c6c2c22726f6c65223a6e756c6c2c227374617465223a6e756c6c2c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b22706f73746564225d7d', NULL);
INSERT INTO midturn.history VALUES (2, '\x74616c6b6564', 1, '\x706f73746564', '\x64333130653661376236373134643138', '\x303a65336230633434323938666331633134', 0.415137, '\x7b22736571223a302c226174223a313739383734353831302e383536343937382c226b696e64223a226d657373616765222c2274657874223a224973206974207761726d3f222c2272756e223a2264333130653661376236373134643138222c226964223a22706f73746564222c2273656e646572223a22616e61222c22726f6c65223a226f776e6572222c227374617465223a22616e737765726564222c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b5d7d', NULL);
INSERT INTO midturn.history VALUES (3, '\x74616c6b6564', 19, NULL, '\x35653961386362353763623866653132', NULL, 0.441604, '\x7b22736571223a302c226174223a313739383734353831302e393231303138382c226b696e64223a227265706c79222c2274657874223a2244727920656e6f7567682e222c2272756e223a2235653961386362353763623866653132222c226964223a6e756c6c2c2273656e646572223a6e756c6c2c22726f6c65223a6e756c6c2c227374617465223a6e756c6c2c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b22676976656e2d7570225d7d', NULL);
INSERT INTO midturn.history VALUES (4, '\x74616c6b6564', 13, '\x676976656e2d7570', '\x35653961386362353763623866653132', '\x343a31616661316531623433346262373963', 0.441604, '\x7b22736571223a302c226174223a313739383734353831302e393131313730322c226b696e64223a226d657373616765222c2274657874223a224973206974206472793f222c2272756e223a2235653961386362353763623866653132222c226964223a22676976656e2d7570222c2273656e646572223a22616e61222c22726f6c65223a226f776e6572222c227374617465223a22616e737765726564222c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b5d7d', NULL);
INSERT INTO midturn.history VALUES (5, '\x74616c6b6564', 28, NULL, '\x65646362373930633566666439363963', NULL, 0.468309, '\x7b22736571223a302c226174223a313739383734353831302e393438373331372c226b696e64223a227265706c79222c2274657874223a2243616c6d20656e6f7567682e222c2272756e223a2265646362373930633566666439363963222c226964223a6e756c6c2c2273656e646572223a6e756c6c2c22726f6c65223a6e756c6c2c227374617465223a6e756c6c2c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b227761697473225d7d', NULL);
INSERT INTO midturn.history VALUES (6, '\x74616c6b6564', 22, '\x7761697473', '\x65646362373930633566666439363963', '\x363a62353563393266346363363432346430', 0.468309, '\x7b22736571223a302c226174223a313739383734353831302e393336303035342c226b696e64223a226d657373616765222c2274657874223a2249732069742063616c6d3f222c2272756e223a2265646362373930633566666439363963222c226964223a227761697473222c2273656e646572223a22616e61222c22726f6c65223a226f776e6572222c227374617465223a22616e737765726564222c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b5d7d', NULL);
INSERT INTO midturn.history VALUES (7, '\x74616c6b6564', 31, '\x6661696c6564', '\x36663863326132343562616533373834', '\x383a31623932356662646434353233663863', 0.492823, '\x7b22736571223a302c226174223a313739383734353831302e393632343539362c226b696e64223a226d657373616765222c2274657874223a224973206974206272696768743f222c2272756e223a2236663863326132343562616533373834222c226964223a226661696c6564222c2273656e646572223a22616e61222c22726f6c65223a226f776e6572222c227374617465223a226661696c6564222c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b5d7d', '\x7b226964223a226661696c6564222c2274657874223a224973206974206272696768743f222c2273657373696f6e223a2274616c6b6564222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572227d');
INSERT INTO midturn.history VALUES (8, '\x7465616d3a61', 43, NULL, '\x35623066623661346266376432613637', NULL, 0.511171, '\x7b22736571223a302c226174223a313739383734353831302e393931333632362c226b696e64223a227265706c79222c2274657874223a2248656c6c6f2c207465616d2e222c2272756e223a2235623066623661346266376432613637222c226964223a6e756c6c2c2273656e646572223a6e756c6c2c22726f6c65223a6e756c6c2c227374617465223a6e756c6c2c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b2268656c6c6f225d7d', NULL);
INSERT INTO midturn.history VALUES (9, '\x7465616d3a61', 37, '\x68656c6c6f', '\x35623066623661346266376432613637', '\x303a65336230633434323938666331633134', 0.511171, '\x7b22736571223a302c226174223a313739383734353831302e3938313136362c226b696e64223a226d657373616765222c2274657874223a2248656c6c6f222c2272756e223a2235623066623661346266376432613637222c226964223a2268656c6c6f222c2273656e646572223a6e756c6c2c22726f6c65223a226775657374222c227374617465223a22616e737765726564222c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b5d7d', NULL);
INSERT INTO midturn.history VALUES (10, '\x636f6465', 55, NULL, '\x63343937303862303265633933383164', NULL, 0.738393, '\x7b22736571223a302c226174223a313739383734353831312e3231393533382c226b696e64223a227265706c79222c2274657874223a2257726f7465206f6e652e222c2272756e223a2263343937303862303265633933383164222c226964223a6e756c6c2c2273656e646572223a6e756c6c2c22726f6c65223a6e756c6c2c227374617465223a6e756c6c2c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b226669727374225d7d', NULL);
INSERT INTO midturn.history VALUES (11, '\x636f6465', 46, '\x6669727374', '\x63343937303862303265633933383164', '\x30316132636439612d653837352d373366322d383664352d326537613631613265653733', 0.765331, '\x7b22736571223a302c226174223a313739383734353831302e393939333438362c226b696e64223a226d657373616765222c2274657874223a225772697465206f6e65222c2272756e223a2263343937303862303265633933383164222c226964223a226669727374222c2273656e646572223a6e756c6c2c22726f6c65223a226f776e6572222c227374617465223a22616e737765726564222c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b5d7d', NULL);
INSERT INTO midturn.history VALUES (12, '\x636f6465', 67, NULL, '\x64343536646630316262663561646464', NULL, 0.902882, '\x7b22736571223a302c226174223a313739383734353831312e33383431372c226b696e64223a227265706c79222c2274657874223a2257726f74652074776f2e222c2272756e223a2264343536646630316262663561646464222c226964223a6e756c6c2c2273656e646572223a6e756c6c2c22726f6c65223a6e756c6c2c227374617465223a6e756c6c2c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b227365636f6e64225d7d', NULL);
INSERT INTO midturn.history VALUES (13, '\x636f6465', 58, '\x7365636f6e64', '\x64343536646630316262663561646464', '\x30316132636439612d653934312d373437302d396466662d663336303239666562656638', 0.928453, '\x7b22736571223a302c226174223a313739383734353831312e323439393838332c226b696e64223a226d657373616765222c2274657874223a2257726974652074776f222c2272756e223a2264343536646630316262663561646464222c226964223a227365636f6e64222c2273656e646572223a6e756c6c2c22726f6c65223a226f776e6572222c227374617465223a22616e737765726564222c2266696c6573223a5b5d2c22696d61676573223a302c22616e7377657273223a5b5d7d', NULL);


--
-- Data for Name: hosts; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.hosts VALUES ('194f817dddb19ef5', 'host-14894f', 11.206195, '\x7b22616363657074696e67223a747275652c2266726565223a7b226d61696e223a367d7d', 69, 92);
INSERT INTO midturn.hosts VALUES ('7a4cfc425d1c7b0d', 'host-c78324', 11.357247000000001, '\x7b22616363657074696e67223a747275652c2266726565223a7b7d7d', 0, 0);


--
-- Data for Name: messages; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.messages VALUES ('\x62757379', '\x7374617274', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343234343239372c2272756e223a2236633437323030633366373831646561222c226964223a227374617274222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a22537461727420776f726b696e67222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 75, '\x7b226d657373616765223a6e756c6c2c226f72646572223a312c226f70656e735f766961223a227374617274222c2261727269766564223a3439372e3037383435353834352c226d61785f776169745f73223a3330302e302c227374616765223a227365656e222c2270726573656e6365223a2270726573656e74222c2264656c6976657279223a2231373333646431313331363166656639222c226d61726b223a22303a65336230633434323938666331633134222c2272756e223a2236633437323030633366373831646561222c22766961223a227374617274227d', NULL);
INSERT INTO midturn.messages VALUES ('\x7465616d3a61', '\x68656c6c6f', '\x7b2273657373696f6e223a227465616d3a61222c226174223a313739383734353831302e393931373738392c2272756e223a2235623066623661346266376432613637222c226964223a2268656c6c6f222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2248656c6c6f2c207465616d2e222c22696e5f686973746f7279223a747275652c2270726576696577223a2248656c6c6f222c22726f6c65223a226775657374222c2274797065223a2272656365697074227d', 44, NULL, 0.511171);
INSERT INTO midturn.messages VALUES ('\x74616c6b6564', '\x706f73746564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e383935353639382c2272756e223a2264333130653661376236373134643138222c226964223a22706f73746564222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a225761726d20656e6f7567682e222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974207761726d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 11, NULL, 0.415137);
INSERT INTO midturn.messages VALUES ('\x62757379', '\x7374656572', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343336363535352c226964223a227374656572222c227374617465223a22717565756564222c2270726576696577223a227374656572222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 78, '\x7b226d657373616765223a6e756c6c2c226f72646572223a322c2261727269766564223a3439372e3039383732353230332c226d61785f776169745f73223a3330302e307d', NULL);
INSERT INTO midturn.messages VALUES ('\x74616c6b6564', '\x676976656e2d7570', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393231333439332c2272756e223a2235653961386362353763623866653132222c226964223a22676976656e2d7570222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2244727920656e6f7567682e222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974206472793f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 20, NULL, 0.441604);
INSERT INTO midturn.messages VALUES ('\x62757379', '\x66696c65', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e3434313037332c226964223a2266696c65222c227374617465223a22717565756564222c2270726576696577223a2266696c65222c2273656e646572223a2262656e222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 79, '\x7b226d657373616765223a6e756c6c2c226f72646572223a332c226d6f6465223a22666f6c6c6f777570222c2261727269766564223a3439372e3130333135333137352c226d61785f776169745f73223a3330302e307d', NULL);
INSERT INTO midturn.messages VALUES ('\x62757379', '\x696d616765', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343433353133362c226964223a22696d616765222c227374617465223a22717565756564222c2270726576696577223a22696d616765222c22726f6c65223a226775657374222c2274797065223a2272656365697074227d', 80, '\x7b226d657373616765223a6e756c6c2c226f72646572223a342c226d6f6465223a22666f6c6c6f777570222c2261727269766564223a3439372e3130353539343739372c226d61785f776169745f73223a3330302e307d', NULL);
INSERT INTO midturn.messages VALUES ('\x74616c6b6564', '\x7761697473', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393439323831352c2272756e223a2265646362373930633566666439363963222c226964223a227761697473222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2243616c6d20656e6f7567682e222c22696e5f686973746f7279223a747275652c2270726576696577223a2249732069742063616c6d3f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 29, NULL, 0.468309);
INSERT INTO midturn.messages VALUES ('\x636f6465', '\x6669727374', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e323436383639382c2272756e223a2263343937303862303265633933383164222c226964223a226669727374222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2257726f7465206f6e652e222c22696e5f686973746f7279223a747275652c2270726576696577223a225772697465206f6e65222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 56, NULL, 0.765331);
INSERT INTO midturn.messages VALUES ('\x74616c6b6564', '\x6661696c6564', '\x7b2273657373696f6e223a2274616c6b6564222c226174223a313739383734353831302e393734323139362c2272756e223a2236663863326132343562616533373834222c226964223a226661696c6564222c227374617465223a226661696c6564222c22766961223a227374617274222c22636f6465223a2272756e5f6661696c6564222c22726561736f6e223a22546865206d6f64656c2063616c6c206661696c656420284854545020343030293a207363726970746564206661696c757265222c22696e5f686973746f7279223a747275652c2270726576696577223a224973206974206272696768743f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 35, NULL, 0.492823);
INSERT INTO midturn.messages VALUES ('\x62757379', '\x736368656d61', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343435393833322c226964223a22736368656d61222c227374617465223a22717565756564222c2270726576696577223a22736368656d61222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 81, '\x7b226d657373616765223a6e756c6c2c226f72646572223a352c226d6f6465223a22666f6c6c6f777570222c2261727269766564223a3439372e3130383037303735342c226d61785f776169745f73223a3330302e307d', NULL);
INSERT INTO midturn.messages VALUES ('\x62757379', '\x656469746564', '\x7b2273657373696f6e223a2262757379222c226174223a313739383734353831312e343438373734382c226964223a22656469746564222c227374617465223a22717565756564222c2270726576696577223a22656469746564206c61746572222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 83, '\x7b226d657373616765223a6e756c6c2c226f72646572223a362c226d6f6465223a22666f6c6c6f777570222c2261727269766564223a3439372e3130393733373732352c226d61785f776169745f73223a3330302e307d', NULL);
INSERT INTO midturn.messages VALUES ('\x636f6465', '\x7365636f6e64', '\x7b2273657373696f6e223a22636f6465222c226174223a313739383734353831312e343130303635342c2272756e223a2264343536646630316262663561646464222c226964223a227365636f6e64222c227374617465223a22616e737765726564222c22766961223a227374617274222c227265706c79223a2257726f74652074776f2e222c22696e5f686973746f7279223a747275652c2270726576696577223a2257726974652074776f222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 68, NULL, 0.928453);
INSERT INTO midturn.messages VALUES ('\x627573792d636f6465', '\x7374617274', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e3630303131352c2272756e223a2263363936656437306161303866353733222c226964223a227374617274222c227374617465223a227365656e222c22766961223a227374617274222c22696e5f686973746f7279223a747275652c2270726576696577223a22537461727420776f726b696e67222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 88, '\x7b226d657373616765223a6e756c6c2c226f72646572223a312c226f70656e735f766961223a227374617274222c2261727269766564223a3439372e3131343439313435382c226d61785f776169745f73223a3330302e302c227374616765223a227365656e222c2270726573656e6365223a2270726573656e74222c2264656c6976657279223a2234616535633633646534336461333138222c226d61726b223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c2272756e223a2263363936656437306161303866353733222c22766961223a227374617274227d', NULL);
INSERT INTO midturn.messages VALUES ('\x627573792d636f6465', '\x6e657874', '\x7b2273657373696f6e223a22627573792d636f6465222c226174223a313739383734353831312e363239333235362c226964223a226e657874222c227374617465223a22717565756564222c2270726576696577223a225468656e2074686973222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 92, '\x7b226d657373616765223a6e756c6c2c226f72646572223a322c226d6f6465223a22666f6c6c6f777570222c2261727269766564223a3439372e3239313339313238312c226d61785f776169745f73223a3330302e307d', NULL);
INSERT INTO midturn.messages VALUES ('\x6d61726b6572', '\x656e64', '\x7b2273657373696f6e223a226d61726b6572222c226174223a313739383734353831312e3633333032382c226964223a22656e64222c227374617465223a2268616e646c6564222c227265706c79223a226d6f64653a207374656572202864656661756c74295c6e6465626f756e63653a2036303030306d732028676c6f62616c295c6e6d61785f776169743a203330303030306d73202864656661756c74295c6e6361703a203230202864656661756c74295c6e64726f703a2073756d6d6172697a65202864656661756c7429222c2270726576696577223a222f7175657565222c22726f6c65223a226f776e6572222c2274797065223a2272656365697074227d', 93, NULL, 1.151068);


--
-- Data for Name: notes; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.notes VALUES ('midturn.token', '\x', '\x7b2276657273696f6e223a312c22736861323536223a2237346132636166383736373465336262396531623938383565383965373033626462636266653463333931393933373734666163363439303861323663663234227d', 1);
INSERT INTO midturn.notes VALUES ('midturn.tokens', '\x7465616d', '\x7b2276657273696f6e223a312c22736861323536223a2264633336333135663839393265336231623830623461626636616536323566643966336438356237323733393538633530626539663862663739653765316233222c2263726561746564223a22323032362d31322d33315431393a33363a35305a222c22726f6c6573223a5b226775657374225d2c22707265666978223a227465616d3a222c22726561645f6f6e6c79223a66616c73657d', 1);
INSERT INTO midturn.notes VALUES ('midturn.tokens', '\x726561646572', '\x7b2276657273696f6e223a312c22736861323536223a2232333765643335666238663634356361626535323632663932343732383034653130306563633763393065353565333438616234333632613566396530316133222c2263726561746564223a22323032362d31322d33315431393a33363a35305a222c22726f6c6573223a5b5d2c22707265666978223a22222c22726561645f6f6e6c79223a747275657d', 2);
INSERT INTO midturn.notes VALUES ('book', '\x4772c3b6c39f65', '\x00ff', 1);
INSERT INTO midturn.notes VALUES ('midturn.connector.telegram.cursors', '\x6234303666646534653137363464626536666165623933303662626165643531', '\x22313722', 1);
INSERT INTO midturn.notes VALUES ('midturn.connector.telegram.messages', '\x3030646465323864333437623535363236643137396564356332643362666366', '\x7b2273657373696f6e223a2274616c6b6564222c2273656e646572223a22616e61227d', 1);


--
-- Data for Name: outboxes; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.outboxes VALUES ('chat', '\x63686174', '\x', 2);
INSERT INTO midturn.outboxes VALUES ('t', NULL, '\x7465616d3a', 1);


--
-- Data for Name: owners; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.owners VALUES ('\x74616c6b6564', '194f817dddb19ef5', NULL);
INSERT INTO midturn.owners VALUES ('\x7465616d3a61', '194f817dddb19ef5', NULL);
INSERT INTO midturn.owners VALUES ('\x636f6465', '194f817dddb19ef5', NULL);
INSERT INTO midturn.owners VALUES ('\x62757379', '194f817dddb19ef5', NULL);
INSERT INTO midturn.owners VALUES ('\x627573792d636f6465', '194f817dddb19ef5', NULL);


--
-- Data for Name: post_lines; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.post_lines VALUES ('chat', '\x7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d', 2, 0.477849, NULL, 0);
INSERT INTO midturn.post_lines VALUES ('t', '\x5b7b7d2c227465616d3a61225d', 1, 0.511696, NULL, NULL);


--
-- Data for Name: posts; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.posts VALUES (1, 'chat', '\x6334343461393262636335613232323532386639396632306161386665353030', '\x74616c6b6564', '\x7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d', '{"\\x706f73746564"}', NULL, NULL, 10, '\x7b226b6579223a226334343461393262636335613232323532386639396632306161386665353030222c2273657373696f6e223a2274616c6b6564222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c226b696e64223a227265706c79222c2274657874223a225761726d20656e6f7567682e222c226576656e74223a7b2274797065223a227265706c79222c2273657373696f6e223a2274616c6b6564222c22736571223a6e756c6c2c226174223a313739383734353831302e3839353130372c2272756e223a2264333130653661376236373134643138222c2274657874223a225761726d20656e6f7567682e222c226d65737361676573223a5b7b226964223a22706f73746564222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d7d5d2c22726f75746573223a5b7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d5d7d2c226d65737361676573223a5b22706f73746564225d2c226174223a313739383734353831302e3839353130377d', 'posted', NULL, NULL, 1, 1798745810.895107, 0.416744, 0.426848, 1, 0);
INSERT INTO midturn.posts VALUES (4, 'chat', '\x3365663734303832393339643266623937373332633637316162363734343666', '\x74616c6b6564', '\x7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d', '{"\\x6661696c6564"}', NULL, NULL, 35, '\x7b226b6579223a223365663734303832393339643266623937373332633637316162363734343666222c2273657373696f6e223a2274616c6b6564222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c226b696e64223a22756e616e737765726564222c2274657874223a224661696c65643a20546865206d6f64656c2063616c6c206661696c656420284854545020343030293a207363726970746564206661696c7572652e222c226576656e74223a7b2274797065223a2272656365697074222c2273657373696f6e223a2274616c6b6564222c22736571223a6e756c6c2c226174223a313739383734353831302e393734323139362c2272756e223a2236663863326132343562616533373834222c226964223a226661696c6564222c227374617465223a226661696c6564222c22766961223a227374617274222c2266616c6c6261636b223a6e756c6c2c22636f6465223a2272756e5f6661696c6564222c22726561736f6e223a22546865206d6f64656c2063616c6c206661696c656420284854545020343030293a207363726970746564206661696c757265222c227265706c79223a6e756c6c2c22696e5f686973746f7279223a747275652c22726564656c697665726564223a66616c73652c2270726576696577223a224973206974206272696768743f222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572222c226f7574707574223a6e756c6c7d2c226d65737361676573223a5b226661696c6564225d2c226174223a313739383734353831302e393734323139367d', 'waiting', NULL, NULL, 2, 1798745810.9742196, 0.493541, NULL, 0, 0);
INSERT INTO midturn.posts VALUES (2, 'chat', '\x3336333735623838333962336466626562333834373636616531636661383363', '\x74616c6b6564', '\x7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d', '{"\\x676976656e2d7570"}', NULL, NULL, 19, '\x7b226b6579223a223336333735623838333962336466626562333834373636616531636661383363222c2273657373696f6e223a2274616c6b6564222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c226b696e64223a227265706c79222c2274657874223a2244727920656e6f7567682e222c226576656e74223a7b2274797065223a227265706c79222c2273657373696f6e223a2274616c6b6564222c22736571223a6e756c6c2c226174223a313739383734353831302e393231303138382c2272756e223a2235653961386362353763623866653132222c2274657874223a2244727920656e6f7567682e222c226d65737361676573223a5b7b226964223a22676976656e2d7570222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d7d5d2c22726f75746573223a5b7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d5d7d2c226d65737361676573223a5b22676976656e2d7570225d2c226174223a313739383734353831302e393231303138387d', 'given_up', '\x74686520626f7420776173206b69636b6564', NULL, 1, 1798745810.9210188, 0.44273, 0.451061, 1, 0);
INSERT INTO midturn.posts VALUES (3, 'chat', '\x3332616232326364353665346561643736636461353865313135316431633761', '\x74616c6b6564', '\x7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d', '{"\\x7761697473"}', NULL, NULL, 28, '\x7b226b6579223a223332616232326364353665346561643736636461353865313135316431633761222c2273657373696f6e223a2274616c6b6564222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c226b696e64223a227265706c79222c2274657874223a2243616c6d20656e6f7567682e222c226576656e74223a7b2274797065223a227265706c79222c2273657373696f6e223a2274616c6b6564222c22736571223a6e756c6c2c226174223a313739383734353831302e393438373331372c2272756e223a2265646362373930633566666439363963222c2274657874223a2243616c6d20656e6f7567682e222c226d65737361676573223a5b7b226964223a227761697473222c2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d7d5d2c22726f75746573223a5b7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d5d7d2c226d65737361676573223a5b227761697473225d2c226174223a313739383734353831302e393438373331377d', 'waiting', NULL, NULL, 1, 1798745810.9487317, 0.469018, NULL, 1, 1);
INSERT INTO midturn.posts VALUES (5, 't', '\x3930616631633632393663313836386139333536333864383735623331643066', '\x7465616d3a61', '\x5b7b7d2c227465616d3a61225d', '{"\\x68656c6c6f"}', NULL, NULL, 43, '\x7b226b6579223a223930616631633632393663313836386139333536333864383735623331643066222c2273657373696f6e223a227465616d3a61222c22726f757465223a6e756c6c2c226b696e64223a227265706c79222c2274657874223a2248656c6c6f2c207465616d2e222c226576656e74223a7b2274797065223a227265706c79222c2273657373696f6e223a227465616d3a61222c22736571223a6e756c6c2c226174223a313739383734353831302e393931333632362c2272756e223a2235623066623661346266376432613637222c2274657874223a2248656c6c6f2c207465616d2e222c226d65737361676573223a5b7b226964223a2268656c6c6f222c2273656e646572223a6e756c6c2c22726f757465223a6e756c6c7d5d2c22726f75746573223a5b5d7d2c226d65737361676573223a5b2268656c6c6f225d2c226174223a313739383734353831302e393931333632367d', 'waiting', NULL, NULL, 1, 1798745810.9913626, 0.511696, NULL, 0, 0);


--
-- Data for Name: sessions; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.sessions VALUES ('\x74616c6b6564', '\x7b22746872656164223a226335623765646535396636623537623363356439323166363039373239633233222c22776f726b223a7b226f726967696e223a7b2273656e646572223a22616e61222c22726f757465223a7b226368616e6e656c223a2263686174222c22746f223a22726f6f6d227d2c22726f6c65223a226f776e6572227d7d7d', '\x6335623765646535396636623537623363356439323166363039373239633233', false, 0.492823, 0);
INSERT INTO midturn.sessions VALUES ('\x7465616d3a61', '\x7b22746872656164223a223738343861663137336363323335626465626362333237363231313438343738222c22776f726b223a7b226f726967696e223a7b22726f6c65223a226775657374227d7d7d', '\x3738343861663137336363323335626465626362333237363231313438343738', false, 0.511171, 0);
INSERT INTO midturn.sessions VALUES ('\x636f6465', '\x7b22746872656164223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c22776f726b223a7b226f726967696e223a7b22726f6c65223a226f776e6572227d7d2c2263686f69636573223a7b2262795f686f7374223a22636f6465222c226566666f7274223a226c6f77227d2c2268656c645f6279223a22636f6465222c22636865636b706f696e7473223a5b7b2272756e223a2263343937303862303265633933383164222c22736f75726365223a222f746d702f6d69647475726e2d302e322e302f7265706f7369746f7279222c22636f6d6d6974223a2261393662656136643435623061326235306134336435626565393530306235333834303238633730222c22726f6c65223a226f776e6572222c226d61726b223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733227d2c7b2272756e223a2264343536646630316262663561646464222c22736f75726365223a222f746d702f6d69647475726e2d302e322e302f7265706f7369746f7279222c22636f6d6d6974223a2262316639633938363865346431646539323732646436366264356337613635386431613265363834222c22726f6c65223a226f776e6572222c226d61726b223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638227d5d7d', '\x30316132636439612d653835642d373138322d393566392d613165366566326634613338', false, 0.928453, 0);
INSERT INTO midturn.sessions VALUES ('\x62757379', '\x7b22746872656164223a223061313261393764326464393235393231656661643832326133383863363135222c22776f726b223a7b226f726967696e223a7b22726f6c65223a226f776e6572227d7d2c2272756e223a2236633437323030633366373831646561227d', '\x3061313261393764326464393235393231656661643832326133383863363135', true, 0.936577, 0);
INSERT INTO midturn.sessions VALUES ('\x627573792d636f6465', '\x7b22746872656164223a2230316132636439612d656131612d373438302d616139362d663139656263663963333566222c22776f726b223a7b226f726967696e223a7b22726f6c65223a226f776e6572227d7d2c2272756e223a2263363936656437306161303866353733222c2263686f69636573223a7b2262795f686f7374223a22636f6465227d2c2268656c645f6279223a22636f6465222c22636865636b706f696e7473223a5b7b2272756e223a2263363936656437306161303866353733222c22736f75726365223a222f746d702f6d69647475726e2d302e322e302f7265706f7369746f7279222c22636f6d6d6974223a2261393662656136643435623061326235306134336435626565393530306235333834303238633730222c22726f6c65223a226f776e6572222c226d61726b223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065227d5d7d', '\x30316132636439612d656131612d373438302d616139362d663139656263663963333566', true, 1.018565, 0);


--
-- Data for Name: store; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.store VALUES ('51110e707ba1424aba6fd1b8aa6790c6', 1, 93, 0, 0);


--
-- Data for Name: transcripts; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 1, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a2275736572222c227061727473223a5b7b2274657874223a225b6d69647475726e206d657373616765207b5c2273656e6465725c223a5c22616e615c222c5c22726f6c655c223a5c226f776e65725c222c5c226368616e6e656c5c223a5c22636861745c222c5c22746f5c223a5c22726f6f6d5c227d5d5c6e4973206974207761726d3f222c22696d61676573223a5b5d7d5d2c2264656c6976657279223a2263333532323262383734656361633739227d7d');
INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 2, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a22617373697374616e74222c2263616c6c73223a5b7b226964223a2263616c6c5f31222c226e616d65223a226c6f6f6b5f7570222c22617267756d656e7473223a227b7d227d5d7d7d');
INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 3, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a22746f6f6c222c2263616c6c223a2263616c6c5f31222c2274657874223a22497420697320323120646567726565732e227d7d');
INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 4, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a22617373697374616e74222c2274657874223a225761726d20656e6f7567682e227d7d');
INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 5, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a2275736572222c227061727473223a5b7b2274657874223a225b6d69647475726e206d657373616765207b5c2273656e6465725c223a5c22616e615c222c5c22726f6c655c223a5c226f776e65725c222c5c226368616e6e656c5c223a5c22636861745c222c5c22746f5c223a5c22726f6f6d5c227d5d5c6e4973206974206472793f222c22696d61676573223a5b5d7d5d2c2264656c6976657279223a2234666531373233343866613939383833227d7d');
INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 6, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a22617373697374616e74222c2274657874223a2244727920656e6f7567682e227d7d');
INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 7, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a2275736572222c227061727473223a5b7b2274657874223a225b6d69647475726e206d657373616765207b5c2273656e6465725c223a5c22616e615c222c5c22726f6c655c223a5c226f776e65725c222c5c226368616e6e656c5c223a5c22636861745c222c5c22746f5c223a5c22726f6f6d5c227d5d5c6e49732069742063616c6d3f222c22696d61676573223a5b5d7d5d2c2264656c6976657279223a2231656563323363376564633661306364227d7d');
INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 8, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a22617373697374616e74222c2274657874223a2243616c6d20656e6f7567682e227d7d');
INSERT INTO midturn.transcripts VALUES ('\x74616c6b6564', 9, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a2275736572222c227061727473223a5b7b2274657874223a225b6d69647475726e206d657373616765207b5c2273656e6465725c223a5c22616e615c222c5c22726f6c655c223a5c226f776e65725c222c5c226368616e6e656c5c223a5c22636861745c222c5c22746f5c223a5c22726f6f6d5c227d5d5c6e4973206974206272696768743f222c22696d61676573223a5b5d7d5d2c2264656c6976657279223a2266353336613833333264663537643261227d7d');
INSERT INTO midturn.transcripts VALUES ('\x7465616d3a61', 10, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a2275736572222c227061727473223a5b7b2274657874223a225b6d69647475726e206d657373616765207b5c22726f6c655c223a5c2267756573745c227d5d5c6e48656c6c6f222c22696d61676573223a5b5d7d5d2c2264656c6976657279223a2236333962323534303130393739613034227d7d');
INSERT INTO midturn.transcripts VALUES ('\x7465616d3a61', 11, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a22617373697374616e74222c2274657874223a2248656c6c6f2c207465616d2e227d7d');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 12, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3037335a222c226f7264696e616c223a302c2274797065223a2273657373696f6e5f6d657461222c227061796c6f6164223a7b2273657373696f6e5f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c226964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3034355a222c22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c2272756e74696d655f776f726b73706163655f726f6f7473223a5b222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573225d2c226f726967696e61746f72223a226d69647475726e222c22636c695f76657273696f6e223a22302e3136372e30222c22736f75726365223a227673636f6465222c226d6f64656c5f70726f7669646572223a226c6f63616c222c22626173655f696e737472756374696f6e73223a7b2274657874223a22596f7520777269746520636f64652e222c2270726f76656e616e6365223a7b2274797065223a22637573746f6d227d7d2c2264796e616d69635f746f6f6c73223a5b7b2274797065223a2266756e6374696f6e222c226e616d65223a226c6f6f6b5f7570222c226465736372697074696f6e223a224c6f6f6b732075702074686520776561746865722e222c22696e707574536368656d61223a7b2274797065223a226f626a656374227d7d5d2c22686973746f72795f6d6f6465223a22706167696e61746564222c22636f6e746578745f77696e646f77223a7b2277696e646f775f6964223a2230316132636439612d653835662d373636302d393864312d383438323830313065383935227d2c22676974223a7b22636f6d6d69745f68617368223a2261393662656136643435623061326235306134336435626565393530306235333834303238633730222c226272616e6368223a226d69647475726e2f636f64652d38613163386338613932383562326536227d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3037335a222c226f7264696e616c223a312c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a227461736b5f73746172746564222c227475726e5f6174747269627574696f6e223a7b227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c227475726e5f74726967676572223a6e756c6c2c22706172656e745f7475726e5f6964223a6e756c6c2c22696e6974696174696e675f6167656e745f70617468223a6e756c6c2c22726f6f745f7475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733227d2c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c22726f6f745f7475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c22737461727465645f6174223a313739383734353831312c226d6f64656c5f636f6e746578745f77696e646f77223a3235383430302c22636f6c6c61626f726174696f6e5f6d6f64655f6b696e64223a2264656661756c74227d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3039325a222c226f7264696e616c223a322c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f30316132636439612d653839342d373230332d623334642d333836313562383833643731222c22726f6c65223a22646576656c6f706572222c22636f6e74656e74223a5b7b2274797065223a22696e7075745f74657874222c2274657874223a223c736b696c6c735f696e737472756374696f6e733e5c6e232320536b696c6c735c6e4120736b696c6c206973206120736574206f66206c6f63616c20696e737472756374696f6e7320746f20666f6c6c6f7720746861742069732073746f72656420696e20612060534b494c4c2e6d64602066696c652e2042656c6f7720697320746865206c697374206f6620736b696c6c7320746861742063616e20626520757365642e204561636820656e74727920696e636c756465732061206e616d652c206465736372697074696f6e2c20616e6420612073686f7274207061746820746861742063616e20626520657870616e64656420696e746f20616e206162736f6c7574652070617468207573696e672074686520736b696c6c20726f6f7473207461626c652e5c6e23232320536b696c6c20726f6f74735c6e2d2060723060203d20602f746d702f6d69647475726e2d302e322e302f636f6465782f736b696c6c732f2e73797374656d605c6e23232320417661696c61626c6520736b696c6c735c6e2d20696d61676567656e3a2047656e6572617465206f7220656469742072617374657220696d61676573207768656e20746865207461736b2062656e65666974732066726f6d2041492d63726561746564206269746d61702076697375616c7320737563682061732070686f746f732c20696c6c757374726174696f6e732c2074657874757265732c20737072697465732c206d6f636b7570732c206f72207472616e73706172656e742d6261636b67726f756e64206375746f7574732e20557365207768656e20436f6465782073686f756c64206372656174652061206272616e642d6e657720696d6167652c207472616e73666f726d20616e206578697374696e6720696d6167652c206f72206465726976652076697375616c2076617269616e74732066726f6d207265666572656e6365732c20616e6420746865206f75747075742073686f756c642062652061206269746d617020617373657420726174686572207468616e207265706f2d6e617469766520636f6465206f7220766563746f722e20446f206e6f7420757365207768656e20746865207461736b206973206265747465722068616e646c65642062792065646974696e67206578697374696e67205356472f766563746f722f636f64652d6e6174697665206173736574732c20657874656e64696e6720616e2065737461626c69736865642069636f6e206f72206c6f676f2073797374656d2c206f72206275696c64696e67207468652076697375616c206469726563746c7920696e2048544d4c2f4353532f63616e7661732e202866696c653a2072302f696d61676567656e2f534b494c4c2e6d64295c6e2d206f70656e61692d646f63733a2055736520666f7220436f646578206d6f64656c732f70726963696e672c207363686564756c6564207461736b732c20736b696c6c732c2073657474696e67732c2073657475702c2074726f75626c6573686f6f74696e672c20637573746f6d697a6174696f6e2c206175746f6d6174696f6e732c20616e642073656c662d6b6e6f776c65646765e28094696e636c7564696e672027796f752c272027796f75722c27202774686973206170702c27206f7220277468697320636f64696e67206167656e7427207768656e207468657920726566657220746f20436f646578e28094616e6420666f72204f70656e414920415049732f70726f647563747320616e64204368617447505420576f726b2e20416c736f2075736520666f72206d6f64656c2063686f6963652f6d6967726174696f6e2c2070726f6d7074696e672c2053444b732c20526573706f6e7365732c205265616c74696d652c206167656e74732c206576616c732c20616e6420436861742f576f726b2f436f64657820636f6d70617269736f6e732e20446f206e6f742075736520666f722067656e65726963206170702f736f667477617265207461736b732074686174206d6572656c79206d656e74696f6e20436f6465782e202866696c653a2072302f6f70656e61692d646f63732f534b494c4c2e6d64295c6e2d20736b696c6c2d63726561746f723a20437265617465206f7220757064617465206120436f64657820736b696c6c207769746820617070726f7072696174656c792073636f70656420696e737472756374696f6e7320616e6420616e79206e656564656420737570706f7274696e67207265736f75726365732e202866696c653a2072302f736b696c6c2d63726561746f722f534b494c4c2e6d64295c6e2d20736b696c6c2d696e7374616c6c65723a20496e7374616c6c20436f64657820736b696c6c7320696e746f2024434f4445585f484f4d452f736b696c6c732066726f6d20612063757261746564206c697374206f72206120476974487562207265706f20706174682e20557365207768656e206120757365722061736b7320746f206c69737420696e7374616c6c61626c6520736b696c6c732c20696e7374616c6c2061206375726174656420736b696c6c2c206f7220696e7374616c6c206120736b696c6c2066726f6d20616e6f74686572207265706f2028696e636c7564696e672070726976617465207265706f73292e202866696c653a2072302f736b696c6c2d696e7374616c6c65722f534b494c4c2e6d64295c6e3c2f736b696c6c735f696e737472756374696f6e733e227d2c7b2274797065223a22696e7075745f74657874222c2274657874223a223c7065726d697373696f6e7320696e737472756374696f6e733e5c6e46696c6573797374656d2073616e64626f78696e6720646566696e65732077686963682066696c65732063616e2062652072656164206f72207772697474656e2e206073616e64626f785f6d6f646560206973206064616e6765722d66756c6c2d616363657373603a204e6f2066696c6573797374656d2073616e64626f78696e67202d20616c6c20636f6d6d616e647320617265207065726d69747465642e204e6574776f726b2061636365737320697320656e61626c65642e5c6e417070726f76616c20706f6c6963792069732063757272656e746c79206e657665722e20446f206e6f742070726f7669646520746865206073616e64626f785f7065726d697373696f6e736020666f7220616e7920726561736f6e2c20636f6d6d616e64732077696c6c2062652072656a65637465642e5c6e3c2f7065726d697373696f6e7320696e737472756374696f6e733e227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c226372656174655f74696d65223a313739383734353831312e3039323139382c22636f6e74656e745f6974656d5f6b696e6473223a5b22686f73745f736b696c6c732e696e737472756374696f6e73222c227065726d697373696f6e732e696e737472756374696f6e73225d2c22636f6e74656e745f6974656d5f6d65746164617461223a5b7b2270726f76656e616e6365223a7b2274797065223a22736b696c6c73227d7d2c7b2270726f76656e616e6365223a7b2274797065223a226861726e657373222c22686f6f6b223a66616c73657d7d5d7d7d2c226d65746164617461223a7b22636c69656e745f617574686f726564223a66616c73652c226d63705f6174747269627574696f6e223a7b22737461747573223a226e6f6e65227d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3039325a222c226f7264696e616c223a332c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f30316132636439612d653839342d373230332d623334642d333837623931363633666364222c22726f6c65223a2275736572222c22636f6e74656e74223a5b7b2274797065223a22696e7075745f74657874222c2274657874223a223c656e7669726f6e6d656e745f636f6e746578743e5c6e20203c6377643e2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c65733c2f6377643e5c6e20203c7368656c6c3e626173683c2f7368656c6c3e5c6e20203c63757272656e745f646174653e323032362d31322d33313c2f63757272656e745f646174653e5c6e20203c74696d657a6f6e653e4574632f5554433c2f74696d657a6f6e653e5c6e20203c66696c6573797374656d3e3c776f726b73706163655f726f6f74733e3c726f6f743e2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c65733c2f726f6f743e3c2f776f726b73706163655f726f6f74733e3c7065726d697373696f6e5f70726f66696c6520747970653d5c2264697361626c65645c223e3c66696c655f73797374656d20747970653d5c22756e726573747269637465645c22202f3e3c2f7065726d697373696f6e5f70726f66696c653e3c2f66696c6573797374656d3e5c6e3c2f656e7669726f6e6d656e745f636f6e746578743e227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c226372656174655f74696d65223a313739383734353831312e303932323033392c22636f6e74656e745f6974656d5f6b696e6473223a5b22656e7669726f6e6d656e74732e656e7669726f6e6d656e745f636f6e74657874225d2c22636f6e74656e745f6974656d5f6d65746164617461223a5b7b2270726f76656e616e6365223a7b2274797065223a226861726e657373222c22686f6f6b223a66616c73657d7d5d7d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3039335a222c226f7264696e616c223a342c2274797065223a22776f726c645f7374617465222c227061796c6f6164223a7b2266756c6c223a747275652c227374617465223a7b226167656e74735f6d64223a7b7d2c22617070735f696e737472756374696f6e73223a66616c73652c22636f6c6c61626f726174696f6e5f6d6f6465223a7b226d6f6465223a2264656661756c74222c226d6f64656c223a227363726970746564222c22696e737472756374696f6e73223a2264666435333131346635663666396635666437383136333730643062663238343738303632343664227d2c22636f6e746578745f77696e646f775f67756964616e6365223a22222c22656e7669726f6e6d656e7473223a7b22656e7669726f6e6d656e7473223a7b226c6f63616c223a7b22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c22737461747573223a22617661696c61626c65222c227368656c6c223a2262617368227d7d2c2263757272656e745f64617465223a22323032362d31322d3331222c2274696d657a6f6e65223a224574632f555443222c2266696c6573797374656d223a223c66696c6573797374656d3e3c776f726b73706163655f726f6f74733e3c726f6f743e2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c65733c2f726f6f743e3c2f776f726b73706163655f726f6f74733e3c7065726d697373696f6e5f70726f66696c6520747970653d5c2264697361626c65645c223e3c66696c655f73797374656d20747970653d5c22756e726573747269637465645c22202f3e3c2f7065726d697373696f6e5f70726f66696c653e3c2f66696c6573797374656d3e227d2c22656e7669726f6e6d656e74735f696e737472756374696f6e73223a66616c73652c226769745f6174747269627574696f6e223a66616c73652c22686f73745f736b696c6c73223a7b22626f6479223a225c6e232320536b696c6c735c6e4120736b696c6c206973206120736574206f66206c6f63616c20696e737472756374696f6e7320746f20666f6c6c6f7720746861742069732073746f72656420696e20612060534b494c4c2e6d64602066696c652e2042656c6f7720697320746865206c697374206f6620736b696c6c7320746861742063616e20626520757365642e204561636820656e74727920696e636c756465732061206e616d652c206465736372697074696f6e2c20616e6420612073686f7274207061746820746861742063616e20626520657870616e64656420696e746f20616e206162736f6c7574652070617468207573696e672074686520736b696c6c20726f6f7473207461626c652e5c6e23232320536b696c6c20726f6f74735c6e2d2060723060203d20602f746d702f6d69647475726e2d302e322e302f636f6465782f736b696c6c732f2e73797374656d605c6e23232320417661696c61626c6520736b696c6c735c6e2d20696d61676567656e3a2047656e6572617465206f7220656469742072617374657220696d61676573207768656e20746865207461736b2062656e65666974732066726f6d2041492d63726561746564206269746d61702076697375616c7320737563682061732070686f746f732c20696c6c757374726174696f6e732c2074657874757265732c20737072697465732c206d6f636b7570732c206f72207472616e73706172656e742d6261636b67726f756e64206375746f7574732e20557365207768656e20436f6465782073686f756c64206372656174652061206272616e642d6e657720696d6167652c207472616e73666f726d20616e206578697374696e6720696d6167652c206f72206465726976652076697375616c2076617269616e74732066726f6d207265666572656e6365732c20616e6420746865206f75747075742073686f756c642062652061206269746d617020617373657420726174686572207468616e207265706f2d6e617469766520636f6465206f7220766563746f722e20446f206e6f7420757365207768656e20746865207461736b206973206265747465722068616e646c65642062792065646974696e67206578697374696e67205356472f766563746f722f636f64652d6e6174697665206173736574732c20657874656e64696e6720616e2065737461626c69736865642069636f6e206f72206c6f676f2073797374656d2c206f72206275696c64696e67207468652076697375616c206469726563746c7920696e2048544d4c2f4353532f63616e7661732e202866696c653a2072302f696d61676567656e2f534b494c4c2e6d64295c6e2d206f70656e61692d646f63733a2055736520666f7220436f646578206d6f64656c732f70726963696e672c207363686564756c6564207461736b732c20736b696c6c732c2073657474696e67732c2073657475702c2074726f75626c6573686f6f74696e672c20637573746f6d697a6174696f6e2c206175746f6d6174696f6e732c20616e642073656c662d6b6e6f776c65646765e28094696e636c7564696e672027796f752c272027796f75722c27202774686973206170702c27206f7220277468697320636f64696e67206167656e7427207768656e207468657920726566657220746f20436f646578e28094616e6420666f72204f70656e414920415049732f70726f647563747320616e64204368617447505420576f726b2e20416c736f2075736520666f72206d6f64656c2063686f6963652f6d6967726174696f6e2c2070726f6d7074696e672c2053444b732c20526573706f6e7365732c205265616c74696d652c206167656e74732c206576616c732c20616e6420436861742f576f726b2f436f64657820636f6d70617269736f6e732e20446f206e6f742075736520666f722067656e65726963206170702f736f667477617265207461736b732074686174206d6572656c79206d656e74696f6e20436f6465782e202866696c653a2072302f6f70656e61692d646f63732f534b494c4c2e6d64295c6e2d20736b696c6c2d63726561746f723a20437265617465206f7220757064617465206120436f64657820736b696c6c207769746820617070726f7072696174656c792073636f70656420696e737472756374696f6e7320616e6420616e79206e656564656420737570706f7274696e67207265736f75726365732e202866696c653a2072302f736b696c6c2d63726561746f722f534b494c4c2e6d64295c6e2d20736b696c6c2d696e7374616c6c65723a20496e7374616c6c20436f64657820736b696c6c7320696e746f2024434f4445585f484f4d452f736b696c6c732066726f6d20612063757261746564206c697374206f72206120476974487562207265706f20706174682e20557365207768656e206120757365722061736b7320746f206c69737420696e7374616c6c61626c6520736b696c6c732c20696e7374616c6c2061206375726174656420736b696c6c2c206f7220696e7374616c6c206120736b696c6c2066726f6d20616e6f74686572207265706f2028696e636c7564696e672070726976617465207265706f73292e202866696c653a2072302f736b696c6c2d696e7374616c6c65722f534b494c4c2e6d64295c6e222c22696e636c756465496e737472756374696f6e73223a747275657d2c226d616e616765645f646576656c6f7065725f696e737472756374696f6e73223a7b7d2c226d6f64656c223a227363726970746564222c226d6f64656c5f636174616c6f67223a2265613161353564653239373361353065326534303432323263353439396332346466353539316564222c226d756c74695f6167656e745f6d6f6465223a7b7d2c227065726d697373696f6e73223a7b22696e737472756374696f6e73223a2233326361323564366438356564616562366631653139623261356363346530386432613633316364222c22617070726f7665645f636f6d6d616e645f7072656669786573223a5b5d7d2c2270657273697374656e745f6d6f6465223a7b7d2c22706c7567696e735f696e737472756374696f6e73223a66616c73652c227265616c74696d65223a7b22616374697665223a66616c73657d2c22736b696c6c73223a7b22696e636c756465496e737472756374696f6e73223a747275657d7d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3039345a222c226f7264696e616c223a352c2274797065223a227475726e5f636f6e74657874222c227061796c6f6164223a7b227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c22726f6f745f7475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c2264697361626c65645f706c7567696e5f696473223a5b5d2c22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c22617070726f76616c5f706f6c696379223a226e65766572222c22617070726f76616c735f7265766965776572223a2275736572222c2273616e64626f785f706f6c696379223a7b2274797065223a2264616e6765722d66756c6c2d616363657373227d2c227065726d697373696f6e5f70726f66696c65223a7b2274797065223a2264697361626c6564227d2c226d6f64656c223a227363726970746564222c22636f6c6c61626f726174696f6e5f6d6f6465223a7b226d6f6465223a2264656661756c74222c2273657474696e6773223a7b226d6f64656c223a227363726970746564222c22726561736f6e696e675f6566666f7274223a226c6f77222c22646576656c6f7065725f696e737472756374696f6e73223a6e756c6c7d7d2c226d756c74695f6167656e745f76657273696f6e223a227631222c227265616c74696d655f616374697665223a66616c73652c226566666f7274223a226c6f77222c2273756d6d617279223a226e6f6e65227d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3039345a222c226f7264696e616c223a362c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a227468726561645f73657474696e67735f6170706c696564222c227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227468726561645f73657474696e6773223a7b226d6f64656c223a227363726970746564222c226d6f64656c5f70726f76696465725f6964223a226c6f63616c222c22617070726f76616c5f706f6c696379223a226e65766572222c22617070726f76616c735f7265766965776572223a2275736572222c227065726d697373696f6e5f70726f66696c65223a7b2274797065223a2264697361626c6564227d2c22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c2272756e74696d655f776f726b73706163655f726f6f7473223a5b222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573225d2c22726561736f6e696e675f6566666f7274223a226c6f77222c22636f6c6c61626f726174696f6e5f6d6f6465223a7b226d6f6465223a2264656661756c74222c2273657474696e6773223a7b226d6f64656c223a227363726970746564222c22726561736f6e696e675f6566666f7274223a226c6f77222c22646576656c6f7065725f696e737472756374696f6e73223a6e756c6c7d7d2c2264697361626c65645f706c7567696e5f696473223a5b5d7d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3039395a222c226f7264696e616c223a372c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f30316132636439612d653839622d376632302d393438362d303061396134333865613537222c22726f6c65223a2275736572222c22636f6e74656e74223a5b7b2274797065223a22696e7075745f74657874222c2274657874223a225b6d69647475726e206d657373616765207b5c22726f6c655c223a5c226f776e65725c227d5d5c6e5772697465206f6e65227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c226372656174655f74696d65223a313739383734353831312e303939303234352c22636f6e74656e745f6974656d5f6b696e6473223a5b22757365722e74657874225d2c22636f6e74656e745f6974656d5f6d65746164617461223a5b7b2270726f76656e616e6365223a7b2274797065223a2275736572227d7d5d7d7d2c226d65746164617461223a7b2272657461696e65645f736f75726365223a7b226964223a7b226d6573736167655f6964223a226d73675f30316132636439612d653839622d376632302d393438362d303061396134333865613537222c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c22726f6c65223a2275736572227d2c227265766973696f6e223a2272657461696e65645f30316132636439612d653839622d376632302d393438362d303063326130333439663736222c22636f6d706c657465223a747275657d2c22636c69656e745f617574686f726564223a66616c73652c22757365725f696e7075745f6f72646572223a302c226d63705f6174747269627574696f6e223a7b22737461747573223a226e6f6e65227d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3039395a222c226f7264696e616c223a382c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a226974656d5f636f6d706c65746564222c227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c226974656d223a7b2274797065223a22557365724d657373616765222c226964223a2230316132636439612d653839622d376632302d393438362d303062393865346632336564222c22636c69656e745f6964223a2234636262346133313365653966343235222c22636f6e74656e74223a5b7b2274797065223a2274657874222c2274657874223a225b6d69647475726e206d657373616765207b5c22726f6c655c223a5c226f776e65725c227d5d5c6e5772697465206f6e65222c22746578745f656c656d656e7473223a5b5d7d5d7d2c22737461727465645f61745f6d73223a313739383734353831313039392c22636f6d706c657465645f61745f6d73223a313739383734353831313039397d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 13, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3132385a222c226f7264696e616c223a392c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a2266756e6374696f6e5f63616c6c222c22737461747573223a22636f6d706c65746564222c226964223a2266635f63616c6c5f3131222c226e616d65223a22657865635f636f6d6d616e64222c22617267756d656e7473223a227b5c22636d645c223a205c226563686f206f6e65203e206f6e652e7478743b206563686f206275696c74203e206275696c642e6c6f675c222c205c226c6f67696e5c223a2066616c73657d222c2263616c6c5f6964223a2263616c6c5f3131222c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733227d7d2c226d65746164617461223a7b22636c69656e745f617574686f726564223a66616c73652c22757365725f696e7075745f6f72646572223a317d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3132395a222c226f7264696e616c223a31302c2274797065223a22746f6b656e5f75736167655f7265636f7264222c227061796c6f6164223a7b227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c2273657373696f6e5f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c22726f6f745f7475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c22726573706f6e73655f6964223a22726573705f3132222c227573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c227475726e5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c227468726561645f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3137355a222c226f7264696e616c223a31312c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a226974656d5f636f6d706c65746564222c227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c226974656d223a7b2274797065223a22436f6d6d616e64457865637574696f6e222c226964223a2263616c6c5f3131222c2270726f636573735f6964223a223533383737222c22636f6d6d616e64223a5b222f62696e2f62617368222c222d63222c226563686f206f6e65203e206f6e652e7478743b206563686f206275696c74203e206275696c642e6c6f67225d2c22637764223a2266696c653a2f2f2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c227061727365645f636d64223a5b7b2274797065223a22756e6b6e6f776e222c22636d64223a226563686f206f6e65203e206f6e652e7478743b206563686f206275696c74203e206275696c642e6c6f67227d5d2c22736f75726365223a22756e69666965645f657865635f73746172747570222c22737461747573223a22636f6d706c65746564222c22616767726567617465645f6f7574707574223a22222c22657869745f636f6465223a302c226475726174696f6e223a7b2273656373223a302c226e616e6f73223a32323832337d7d2c22737461727465645f61745f6d73223a313739383734353831313137352c22636f6d706c657465645f61745f6d73223a313739383734353831313137357d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 14, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3138305a222c226f7264696e616c223a31322c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a2266756e6374696f6e5f63616c6c5f6f7574707574222c226964223a2266636f5f30316132636439612d653865632d373830322d383433632d353034653366326332333130222c2263616c6c5f6964223a2263616c6c5f3131222c226f7574707574223a224368756e6b2049443a203963313838395c6e57616c6c2074696d653a20302e30303030207365636f6e64735c6e50726f6365737320657869746564207769746820636f646520305c6e4f726967696e616c20746f6b656e20636f756e743a20305c6e4f75747075743a5c6e222c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c226372656174655f74696d65223a313739383734353831312e313830393132337d7d2c226d65746164617461223a7b22636c69656e745f617574686f726564223a66616c73652c2266616c6c6261636b5f746f6b656e5f6c696d69745f6f76657272696465223a333030307d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3138325a222c226f7264696e616c223a31332c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a22746f6b656e5f636f756e74222c22696e666f223a7b22746f74616c5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c226c6173745f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c226c6173745f75736167655f696e636c756465735f726561736f6e696e67223a66616c73652c226d6f64656c5f636f6e746578745f77696e646f77223a3235383430307d2c22726174655f6c696d697473223a7b226c696d69745f6964223a22636f646578222c226c696d69745f6e616d65223a6e756c6c2c227072696d617279223a6e756c6c2c227365636f6e64617279223a6e756c6c2c2263726564697473223a6e756c6c2c22696e646976696475616c5f6c696d6974223a6e756c6c2c227370656e645f636f6e74726f6c5f72656163686564223a6e756c6c2c22706c616e5f74797065223a6e756c6c2c22726174655f6c696d69745f726561636865645f74797065223a6e756c6c7d7d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 15, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3230375a222c226f7264696e616c223a31342c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a226974656d5f636f6d706c65746564222c227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c226974656d223a7b2274797065223a224167656e744d657373616765222c226964223a226d73675f3133222c22636f6e74656e74223a5b7b2274797065223a2254657874222c2274657874223a2257726f7465206f6e652e227d5d7d2c22737461727465645f61745f6d73223a313739383734353831313230362c22636f6d706c657465645f61745f6d73223a313739383734353831313230377d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3230385a222c226f7264696e616c223a31352c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f3133222c22726f6c65223a22617373697374616e74222c22636f6e74656e74223a5b7b2274797065223a226f75747075745f74657874222c2274657874223a2257726f7465206f6e652e227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c22636f6e74656e745f6974656d5f6b696e6473223a5b22756e6b6e6f776e225d7d7d2c226d65746164617461223a7b2272657461696e65645f736f75726365223a7b226964223a7b226d6573736167655f6964223a226d73675f3133222c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c22726f6c65223a22617373697374616e74227d2c227265766973696f6e223a2272657461696e65645f30316132636439612d653930382d373138312d386665382d343762626239663036363565222c22636f6d706c657465223a747275657d2c22636c69656e745f617574686f726564223a66616c73652c22757365725f696e7075745f6f72646572223a327d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3230395a222c226f7264696e616c223a31362c2274797065223a22746f6b656e5f75736167655f7265636f7264222c227061796c6f6164223a7b227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c2273657373696f6e5f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c22726f6f745f7475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c22726573706f6e73655f6964223a22726573705f3134222c227573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c227475726e5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a32302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a31302c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a33307d2c227468726561645f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a32302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a31302c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a33307d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3231305a222c226f7264696e616c223a31372c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a22746f6b656e5f636f756e74222c22696e666f223a7b22746f74616c5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a32302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a31302c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a33307d2c226c6173745f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c226c6173745f75736167655f696e636c756465735f726561736f6e696e67223a66616c73652c226d6f64656c5f636f6e746578745f77696e646f77223a3235383430307d2c22726174655f6c696d697473223a7b226c696d69745f6964223a22636f646578222c226c696d69745f6e616d65223a6e756c6c2c227072696d617279223a6e756c6c2c227365636f6e64617279223a6e756c6c2c2263726564697473223a6e756c6c2c22696e646976696475616c5f6c696d6974223a6e756c6c2c227370656e645f636f6e74726f6c5f72656163686564223a6e756c6c2c22706c616e5f74797065223a6e756c6c2c22726174655f6c696d69745f726561636865645f74797065223a6e756c6c7d7d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 16, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3231345a222c226f7264696e616c223a31382c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a227461736b5f636f6d706c657465222c22726f6f745f7475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c227475726e5f6964223a2230316132636439612d653837352d373366322d383664352d326537613631613265653733222c226c6173745f6167656e745f6d657373616765223a2257726f7465206f6e652e222c22737461727465645f6174223a313739383734353831312c22636f6d706c657465645f6174223a313739383734353831312c226475726174696f6e5f6d73223a3135312c2274696d655f746f5f66697273745f746f6b656e5f6d73223a36357d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 17, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3236375a222c226f7264696e616c223a31392c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a227461736b5f73746172746564222c227475726e5f6174747269627574696f6e223a7b227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c227475726e5f74726967676572223a6e756c6c2c22706172656e745f7475726e5f6964223a6e756c6c2c22696e6974696174696e675f6167656e745f70617468223a6e756c6c2c22726f6f745f7475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638227d2c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c22726f6f745f7475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c22737461727465645f6174223a313739383734353831312c226d6f64656c5f636f6e746578745f77696e646f77223a3235383430302c22636f6c6c61626f726174696f6e5f6d6f64655f6b696e64223a2264656661756c74227d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3237355a222c226f7264696e616c223a32302c2274797065223a227475726e5f636f6e74657874222c227061796c6f6164223a7b227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c22726f6f745f7475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c2264697361626c65645f706c7567696e5f696473223a5b5d2c22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c22617070726f76616c5f706f6c696379223a226e65766572222c22617070726f76616c735f7265766965776572223a2275736572222c2273616e64626f785f706f6c696379223a7b2274797065223a2264616e6765722d66756c6c2d616363657373227d2c227065726d697373696f6e5f70726f66696c65223a7b2274797065223a2264697361626c6564227d2c226d6f64656c223a227363726970746564222c22636f6c6c61626f726174696f6e5f6d6f6465223a7b226d6f6465223a2264656661756c74222c2273657474696e6773223a7b226d6f64656c223a227363726970746564222c22726561736f6e696e675f6566666f7274223a226c6f77222c22646576656c6f7065725f696e737472756374696f6e73223a6e756c6c7d7d2c226d756c74695f6167656e745f76657273696f6e223a227631222c227265616c74696d655f616374697665223a66616c73652c226566666f7274223a226c6f77222c2273756d6d617279223a226e6f6e65227d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3238325a222c226f7264696e616c223a32312c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f30316132636439612d653935322d373765312d623237652d386334373861383039346338222c22726f6c65223a2275736572222c22636f6e74656e74223a5b7b2274797065223a22696e7075745f74657874222c2274657874223a225b6d69647475726e206d657373616765207b5c22726f6c655c223a5c226f776e65725c227d5d5c6e57726974652074776f227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c226372656174655f74696d65223a313739383734353831312e3238323136382c22636f6e74656e745f6974656d5f6b696e6473223a5b22757365722e74657874225d2c22636f6e74656e745f6974656d5f6d65746164617461223a5b7b2270726f76656e616e6365223a7b2274797065223a2275736572227d7d5d7d7d2c226d65746164617461223a7b2272657461696e65645f736f75726365223a7b226964223a7b226d6573736167655f6964223a226d73675f30316132636439612d653935322d373765312d623237652d386334373861383039346338222c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c22726f6c65223a2275736572227d2c227265766973696f6e223a2272657461696e65645f30316132636439612d653935322d373765312d623237652d386336626530633035366561222c22636f6d706c657465223a747275657d2c22636c69656e745f617574686f726564223a66616c73652c22757365725f696e7075745f6f72646572223a332c226d63705f6174747269627574696f6e223a7b22737461747573223a226e6f6e65227d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3238325a222c226f7264696e616c223a32322c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a226974656d5f636f6d706c65746564222c227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c226974656d223a7b2274797065223a22557365724d657373616765222c226964223a2230316132636439612d653935322d373765312d623237652d386335373033333465656365222c22636c69656e745f6964223a2238383035363932313034363531303237222c22636f6e74656e74223a5b7b2274797065223a2274657874222c2274657874223a225b6d69647475726e206d657373616765207b5c22726f6c655c223a5c226f776e65725c227d5d5c6e57726974652074776f222c22746578745f656c656d656e7473223a5b5d7d5d7d2c22737461727465645f61745f6d73223a313739383734353831313238322c22636f6d706c657465645f61745f6d73223a313739383734353831313238327d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 18, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3330385a222c226f7264696e616c223a32332c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a2266756e6374696f6e5f63616c6c222c22737461747573223a22636f6d706c65746564222c226964223a2266635f63616c6c5f3135222c226e616d65223a22657865635f636f6d6d616e64222c22617267756d656e7473223a227b5c22636d645c223a205c226563686f2074776f203e2074776f2e7478745c222c205c226c6f67696e5c223a2066616c73657d222c2263616c6c5f6964223a2263616c6c5f3135222c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638227d7d2c226d65746164617461223a7b22636c69656e745f617574686f726564223a66616c73652c22757365725f696e7075745f6f72646572223a347d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3330395a222c226f7264696e616c223a32342c2274797065223a22746f6b656e5f75736167655f7265636f7264222c227061796c6f6164223a7b227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c2273657373696f6e5f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c22726f6f745f7475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c22726573706f6e73655f6964223a22726573705f3136222c227573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c227475726e5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c227468726561645f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a33302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a31352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a34357d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3334325a222c226f7264696e616c223a32352c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a226974656d5f636f6d706c65746564222c227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c226974656d223a7b2274797065223a22436f6d6d616e64457865637574696f6e222c226964223a2263616c6c5f3135222c2270726f636573735f6964223a223336393730222c22636f6d6d616e64223a5b222f62696e2f62617368222c222d63222c226563686f2074776f203e2074776f2e747874225d2c22637764223a2266696c653a2f2f2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f636f64652d353639346430386132653533666663612f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c227061727365645f636d64223a5b7b2274797065223a22756e6b6e6f776e222c22636d64223a226563686f2074776f203e2074776f2e747874227d5d2c22736f75726365223a22756e69666965645f657865635f73746172747570222c22737461747573223a22636f6d706c65746564222c22616767726567617465645f6f7574707574223a22222c22657869745f636f6465223a302c226475726174696f6e223a7b2273656373223a302c226e616e6f73223a32303238377d7d2c22737461727465645f61745f6d73223a313739383734353831313334312c22636f6d706c657465645f61745f6d73223a313739383734353831313334327d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 20, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3337345a222c226f7264696e616c223a32382c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a226974656d5f636f6d706c65746564222c227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c226974656d223a7b2274797065223a224167656e744d657373616765222c226964223a226d73675f3137222c22636f6e74656e74223a5b7b2274797065223a2254657874222c2274657874223a2257726f74652074776f2e227d5d7d2c22737461727465645f61745f6d73223a313739383734353831313337332c22636f6d706c657465645f61745f6d73223a313739383734353831313337347d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3337355a222c226f7264696e616c223a32392c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f3137222c22726f6c65223a22617373697374616e74222c22636f6e74656e74223a5b7b2274797065223a226f75747075745f74657874222c2274657874223a2257726f74652074776f2e227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c22636f6e74656e745f6974656d5f6b696e6473223a5b22756e6b6e6f776e225d7d7d2c226d65746164617461223a7b2272657461696e65645f736f75726365223a7b226964223a7b226d6573736167655f6964223a226d73675f3137222c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c22726f6c65223a22617373697374616e74227d2c227265766973696f6e223a2272657461696e65645f30316132636439612d653961662d373833332d383232382d633761316365616231386530222c22636f6d706c657465223a747275657d2c22636c69656e745f617574686f726564223a66616c73652c22757365725f696e7075745f6f72646572223a357d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3337365a222c226f7264696e616c223a33302c2274797065223a22746f6b656e5f75736167655f7265636f7264222c227061796c6f6164223a7b227468726561645f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c2273657373696f6e5f6964223a2230316132636439612d653835642d373138322d393566392d613165366566326634613338222c22726f6f745f7475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c22726573706f6e73655f6964223a22726573705f3138222c227573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c227475726e5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a32302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a31302c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a33307d2c227468726561645f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a34302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a32302c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a36307d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3337365a222c226f7264696e616c223a33312c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a22746f6b656e5f636f756e74222c22696e666f223a7b22746f74616c5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a34302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a32302c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a36307d2c226c6173745f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c226c6173745f75736167655f696e636c756465735f726561736f6e696e67223a66616c73652c226d6f64656c5f636f6e746578745f77696e646f77223a3235383430307d2c22726174655f6c696d697473223a7b226c696d69745f6964223a22636f646578222c226c696d69745f6e616d65223a6e756c6c2c227072696d617279223a6e756c6c2c227365636f6e64617279223a6e756c6c2c2263726564697473223a6e756c6c2c22696e646976696475616c5f6c696d6974223a6e756c6c2c227370656e645f636f6e74726f6c5f72656163686564223a6e756c6c2c22706c616e5f74797065223a6e756c6c2c22726174655f6c696d69745f726561636865645f74797065223a6e756c6c7d7d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x62757379', 22, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a2275736572222c227061727473223a5b7b2274657874223a225b6d69647475726e206d657373616765207b5c22726f6c655c223a5c226f776e65725c227d5d5c6e537461727420776f726b696e67222c22696d61676573223a5b5d7d5d2c2264656c6976657279223a2231373333646431313331363166656639227d7d');
INSERT INTO midturn.transcripts VALUES ('\x62757379', 24, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a22746f6f6c222c2263616c6c223a2263616c6c5f3139222c2274657874223a22497420697320323120646567726565732e227d7d');
INSERT INTO midturn.transcripts VALUES ('\x627573792d636f6465', 26, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3536365a222c226f7264696e616c223a392c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a2266756e6374696f6e5f63616c6c222c22737461747573223a22636f6d706c65746564222c226964223a2266635f63616c6c5f3231222c226e616d65223a22657865635f636f6d6d616e64222c22617267756d656e7473223a227b5c22636d645c223a205c226563686f2068616c66203e2068616c662e7478745c222c205c226c6f67696e5c223a2066616c73657d222c2263616c6c5f6964223a2263616c6c5f3231222c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065227d7d2c226d65746164617461223a7b22636c69656e745f617574686f726564223a66616c73652c22757365725f696e7075745f6f72646572223a317d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3536375a222c226f7264696e616c223a31302c2274797065223a22746f6b656e5f75736167655f7265636f7264222c227061796c6f6164223a7b227468726561645f6964223a2230316132636439612d656131612d373438302d616139362d663139656263663963333566222c227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c2273657373696f6e5f6964223a2230316132636439612d656131612d373438302d616139362d663139656263663963333566222c22726f6f745f7475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c22726573706f6e73655f6964223a22726573705f3232222c227573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c227475726e5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c227468726561645f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3539395a222c226f7264696e616c223a31312c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a226974656d5f636f6d706c65746564222c227468726561645f6964223a2230316132636439612d656131612d373438302d616139362d663139656263663963333566222c227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c226974656d223a7b2274797065223a22436f6d6d616e64457865637574696f6e222c226964223a2263616c6c5f3231222c2270726f636573735f6964223a223637363931222c22636f6d6d616e64223a5b222f62696e2f62617368222c222d63222c226563686f2068616c66203e2068616c662e747874225d2c22637764223a2266696c653a2f2f2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c227061727365645f636d64223a5b7b2274797065223a22756e6b6e6f776e222c22636d64223a226563686f2068616c66203e2068616c662e747874227d5d2c22736f75726365223a22756e69666965645f657865635f73746172747570222c22737461747573223a22636f6d706c65746564222c22616767726567617465645f6f7574707574223a22222c22657869745f636f6465223a302c226475726174696f6e223a7b2273656373223a302c226e616e6f73223a31353234387d7d2c22737461727465645f61745f6d73223a313739383734353831313539392c22636f6d706c657465645f61745f6d73223a313739383734353831313539397d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 19, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3335305a222c226f7264696e616c223a32362c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a2266756e6374696f6e5f63616c6c5f6f7574707574222c226964223a2266636f5f30316132636439612d653939362d376139322d383533662d613937643837376463383636222c2263616c6c5f6964223a2263616c6c5f3135222c226f7574707574223a224368756e6b2049443a203532303036315c6e57616c6c2074696d653a20302e30303030207365636f6e64735c6e50726f6365737320657869746564207769746820636f646520305c6e4f726967696e616c20746f6b656e20636f756e743a20305c6e4f75747075743a5c6e222c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c226372656174655f74696d65223a313739383734353831312e333530323531347d7d2c226d65746164617461223a7b22636c69656e745f617574686f726564223a66616c73652c2266616c6c6261636b5f746f6b656e5f6c696d69745f6f76657272696465223a333030307d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3335305a222c226f7264696e616c223a32372c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a22746f6b656e5f636f756e74222c22696e666f223a7b22746f74616c5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a33302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a31352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a34357d2c226c6173745f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c226c6173745f75736167655f696e636c756465735f726561736f6e696e67223a66616c73652c226d6f64656c5f636f6e746578745f77696e646f77223a3235383430307d2c22726174655f6c696d697473223a7b226c696d69745f6964223a22636f646578222c226c696d69745f6e616d65223a6e756c6c2c227072696d617279223a6e756c6c2c227365636f6e64617279223a6e756c6c2c2263726564697473223a6e756c6c2c22696e646976696475616c5f6c696d6974223a6e756c6c2c227370656e645f636f6e74726f6c5f72656163686564223a6e756c6c2c22706c616e5f74797065223a6e756c6c2c22726174655f6c696d69745f726561636865645f74797065223a6e756c6c7d7d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x62757379', 23, '\x7b2276657273696f6e223a312c22656e747279223a7b2274797065223a22617373697374616e74222c2263616c6c73223a5b7b226964223a2263616c6c5f3139222c226e616d65223a226c6f6f6b5f7570222c22617267756d656e7473223a227b7d227d5d7d7d');
INSERT INTO midturn.transcripts VALUES ('\x627573792d636f6465', 27, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3630355a222c226f7264696e616c223a31322c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a2266756e6374696f6e5f63616c6c5f6f7574707574222c226964223a2266636f5f30316132636439612d656139352d376137302d613365352d623830363334316161653833222c2263616c6c5f6964223a2263616c6c5f3231222c226f7574707574223a224368756e6b2049443a203265346364355c6e57616c6c2074696d653a20302e30303030207365636f6e64735c6e50726f6365737320657869746564207769746820636f646520305c6e4f726967696e616c20746f6b656e20636f756e743a20305c6e4f75747075743a5c6e222c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c226372656174655f74696d65223a313739383734353831312e363035313137337d7d2c226d65746164617461223a7b22636c69656e745f617574686f726564223a66616c73652c2266616c6c6261636b5f746f6b656e5f6c696d69745f6f76657272696465223a333030307d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3630355a222c226f7264696e616c223a31332c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a22746f6b656e5f636f756e74222c22696e666f223a7b22746f74616c5f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c226c6173745f746f6b656e5f7573616765223a7b22696e7075745f746f6b656e73223a31302c226361636865645f696e7075745f746f6b656e73223a302c2263616368655f77726974655f696e7075745f746f6b656e73223a302c226f75747075745f746f6b656e73223a352c22726561736f6e696e675f6f75747075745f746f6b656e73223a302c22746f74616c5f746f6b656e73223a31357d2c226c6173745f75736167655f696e636c756465735f726561736f6e696e67223a66616c73652c226d6f64656c5f636f6e746578745f77696e646f77223a3235383430307d2c22726174655f6c696d697473223a7b226c696d69745f6964223a22636f646578222c226c696d69745f6e616d65223a6e756c6c2c227072696d617279223a6e756c6c2c227365636f6e64617279223a6e756c6c2c2263726564697473223a6e756c6c2c22696e646976696475616c5f6c696d6974223a6e756c6c2c227370656e645f636f6e74726f6c5f72656163686564223a6e756c6c2c22706c616e5f74797065223a6e756c6c2c22726174655f6c696d69745f726561636865645f74797065223a6e756c6c7d7d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x636f6465', 21, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3338305a222c226f7264696e616c223a33322c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a227461736b5f636f6d706c657465222c22726f6f745f7475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c227475726e5f6964223a2230316132636439612d653934312d373437302d396466662d663336303239666562656638222c226c6173745f6167656e745f6d657373616765223a2257726f74652074776f2e222c22737461727465645f6174223a313739383734353831312c22636f6d706c657465645f6174223a313739383734353831312c226475726174696f6e5f6d73223a3131342c2274696d655f746f5f66697273745f746f6b656e5f6d73223a34317d7d0a');
INSERT INTO midturn.transcripts VALUES ('\x627573792d636f6465', 25, '\x636f6465782d726f6c6c6f757420310a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3532395a222c226f7264696e616c223a302c2274797065223a2273657373696f6e5f6d657461222c227061796c6f6164223a7b2273657373696f6e5f6964223a2230316132636439612d656131612d373438302d616139362d663139656263663963333566222c226964223a2230316132636439612d656131612d373438302d616139362d663139656263663963333566222c2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3438385a222c22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c2272756e74696d655f776f726b73706163655f726f6f7473223a5b222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c6573225d2c226f726967696e61746f72223a226d69647475726e222c22636c695f76657273696f6e223a22302e3136372e30222c22736f75726365223a227673636f6465222c226d6f64656c5f70726f7669646572223a226c6f63616c222c22626173655f696e737472756374696f6e73223a7b2274657874223a22596f7520777269746520636f64652e222c2270726f76656e616e6365223a7b2274797065223a22637573746f6d227d7d2c2264796e616d69635f746f6f6c73223a5b7b2274797065223a2266756e6374696f6e222c226e616d65223a226c6f6f6b5f7570222c226465736372697074696f6e223a224c6f6f6b732075702074686520776561746865722e222c22696e707574536368656d61223a7b2274797065223a226f626a656374227d7d5d2c22686973746f72795f6d6f6465223a22706167696e61746564222c22636f6e746578745f77696e646f77223a7b2277696e646f775f6964223a2230316132636439612d656131622d373339332d623963652d326236366162616639373838227d2c22676974223a7b22636f6d6d69745f68617368223a2261393662656136643435623061326235306134336435626565393530306235333834303238633730222c226272616e6368223a226d69647475726e2f627573792d636f64652d33393332356338633032643062343935227d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3532395a222c226f7264696e616c223a312c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a227461736b5f73746172746564222c227475726e5f6174747269627574696f6e223a7b227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c227475726e5f74726967676572223a6e756c6c2c22706172656e745f7475726e5f6964223a6e756c6c2c22696e6974696174696e675f6167656e745f70617468223a6e756c6c2c22726f6f745f7475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065227d2c227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c22726f6f745f7475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c22737461727465645f6174223a313739383734353831312c226d6f64656c5f636f6e746578745f77696e646f77223a3235383430302c22636f6c6c61626f726174696f6e5f6d6f64655f6b696e64223a2264656661756c74227d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3533335a222c226f7264696e616c223a322c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f30316132636439612d656134632d376436302d613661332d646131336564646637343739222c22726f6c65223a22646576656c6f706572222c22636f6e74656e74223a5b7b2274797065223a22696e7075745f74657874222c2274657874223a223c736b696c6c735f696e737472756374696f6e733e5c6e232320536b696c6c735c6e4120736b696c6c206973206120736574206f66206c6f63616c20696e737472756374696f6e7320746f20666f6c6c6f7720746861742069732073746f72656420696e20612060534b494c4c2e6d64602066696c652e2042656c6f7720697320746865206c697374206f6620736b696c6c7320746861742063616e20626520757365642e204561636820656e74727920696e636c756465732061206e616d652c206465736372697074696f6e2c20616e6420612073686f7274207061746820746861742063616e20626520657870616e64656420696e746f20616e206162736f6c7574652070617468207573696e672074686520736b696c6c20726f6f7473207461626c652e5c6e23232320536b696c6c20726f6f74735c6e2d2060723060203d20602f746d702f6d69647475726e2d302e322e302f636f6465782f736b696c6c732f2e73797374656d605c6e23232320417661696c61626c6520736b696c6c735c6e2d20696d61676567656e3a2047656e6572617465206f7220656469742072617374657220696d61676573207768656e20746865207461736b2062656e65666974732066726f6d2041492d63726561746564206269746d61702076697375616c7320737563682061732070686f746f732c20696c6c757374726174696f6e732c2074657874757265732c20737072697465732c206d6f636b7570732c206f72207472616e73706172656e742d6261636b67726f756e64206375746f7574732e20557365207768656e20436f6465782073686f756c64206372656174652061206272616e642d6e657720696d6167652c207472616e73666f726d20616e206578697374696e6720696d6167652c206f72206465726976652076697375616c2076617269616e74732066726f6d207265666572656e6365732c20616e6420746865206f75747075742073686f756c642062652061206269746d617020617373657420726174686572207468616e207265706f2d6e617469766520636f6465206f7220766563746f722e20446f206e6f7420757365207768656e20746865207461736b206973206265747465722068616e646c65642062792065646974696e67206578697374696e67205356472f766563746f722f636f64652d6e6174697665206173736574732c20657874656e64696e6720616e2065737461626c69736865642069636f6e206f72206c6f676f2073797374656d2c206f72206275696c64696e67207468652076697375616c206469726563746c7920696e2048544d4c2f4353532f63616e7661732e202866696c653a2072302f696d61676567656e2f534b494c4c2e6d64295c6e2d206f70656e61692d646f63733a2055736520666f7220436f646578206d6f64656c732f70726963696e672c207363686564756c6564207461736b732c20736b696c6c732c2073657474696e67732c2073657475702c2074726f75626c6573686f6f74696e672c20637573746f6d697a6174696f6e2c206175746f6d6174696f6e732c20616e642073656c662d6b6e6f776c65646765e28094696e636c7564696e672027796f752c272027796f75722c27202774686973206170702c27206f7220277468697320636f64696e67206167656e7427207768656e207468657920726566657220746f20436f646578e28094616e6420666f72204f70656e414920415049732f70726f647563747320616e64204368617447505420576f726b2e20416c736f2075736520666f72206d6f64656c2063686f6963652f6d6967726174696f6e2c2070726f6d7074696e672c2053444b732c20526573706f6e7365732c205265616c74696d652c206167656e74732c206576616c732c20616e6420436861742f576f726b2f436f64657820636f6d70617269736f6e732e20446f206e6f742075736520666f722067656e65726963206170702f736f667477617265207461736b732074686174206d6572656c79206d656e74696f6e20436f6465782e202866696c653a2072302f6f70656e61692d646f63732f534b494c4c2e6d64295c6e2d20736b696c6c2d63726561746f723a20437265617465206f7220757064617465206120436f64657820736b696c6c207769746820617070726f7072696174656c792073636f70656420696e737472756374696f6e7320616e6420616e79206e656564656420737570706f7274696e67207265736f75726365732e202866696c653a2072302f736b696c6c2d63726561746f722f534b494c4c2e6d64295c6e2d20736b696c6c2d696e7374616c6c65723a20496e7374616c6c20436f64657820736b696c6c7320696e746f2024434f4445585f484f4d452f736b696c6c732066726f6d20612063757261746564206c697374206f72206120476974487562207265706f20706174682e20557365207768656e206120757365722061736b7320746f206c69737420696e7374616c6c61626c6520736b696c6c732c20696e7374616c6c2061206375726174656420736b696c6c2c206f7220696e7374616c6c206120736b696c6c2066726f6d20616e6f74686572207265706f2028696e636c7564696e672070726976617465207265706f73292e202866696c653a2072302f736b696c6c2d696e7374616c6c65722f534b494c4c2e6d64295c6e3c2f736b696c6c735f696e737472756374696f6e733e227d2c7b2274797065223a22696e7075745f74657874222c2274657874223a223c7065726d697373696f6e7320696e737472756374696f6e733e5c6e46696c6573797374656d2073616e64626f78696e6720646566696e65732077686963682066696c65732063616e2062652072656164206f72207772697474656e2e206073616e64626f785f6d6f646560206973206064616e6765722d66756c6c2d616363657373603a204e6f2066696c6573797374656d2073616e64626f78696e67202d20616c6c20636f6d6d616e647320617265207065726d69747465642e204e6574776f726b2061636365737320697320656e61626c65642e5c6e417070726f76616c20706f6c6963792069732063757272656e746c79206e657665722e20446f206e6f742070726f7669646520746865206073616e64626f785f7065726d697373696f6e736020666f7220616e7920726561736f6e2c20636f6d6d616e64732077696c6c2062652072656a65637465642e5c6e3c2f7065726d697373696f6e7320696e737472756374696f6e733e227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c226372656174655f74696d65223a313739383734353831312e3533323537382c22636f6e74656e745f6974656d5f6b696e6473223a5b22686f73745f736b696c6c732e696e737472756374696f6e73222c227065726d697373696f6e732e696e737472756374696f6e73225d2c22636f6e74656e745f6974656d5f6d65746164617461223a5b7b2270726f76656e616e6365223a7b2274797065223a22736b696c6c73227d7d2c7b2270726f76656e616e6365223a7b2274797065223a226861726e657373222c22686f6f6b223a66616c73657d7d5d7d7d2c226d65746164617461223a7b22636c69656e745f617574686f726564223a66616c73652c226d63705f6174747269627574696f6e223a7b22737461747573223a226e6f6e65227d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3533335a222c226f7264696e616c223a332c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f30316132636439612d656134632d376436302d613661332d646132376338336265376632222c22726f6c65223a2275736572222c22636f6e74656e74223a5b7b2274797065223a22696e7075745f74657874222c2274657874223a223c656e7669726f6e6d656e745f636f6e746578743e5c6e20203c6377643e2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c65733c2f6377643e5c6e20203c7368656c6c3e626173683c2f7368656c6c3e5c6e20203c63757272656e745f646174653e323032362d31322d33313c2f63757272656e745f646174653e5c6e20203c74696d657a6f6e653e4574632f5554433c2f74696d657a6f6e653e5c6e20203c66696c6573797374656d3e3c776f726b73706163655f726f6f74733e3c726f6f743e2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c65733c2f726f6f743e3c2f776f726b73706163655f726f6f74733e3c7065726d697373696f6e5f70726f66696c6520747970653d5c2264697361626c65645c223e3c66696c655f73797374656d20747970653d5c22756e726573747269637465645c22202f3e3c2f7065726d697373696f6e5f70726f66696c653e3c2f66696c6573797374656d3e5c6e3c2f656e7669726f6e6d656e745f636f6e746578743e227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c226372656174655f74696d65223a313739383734353831312e353332353738372c22636f6e74656e745f6974656d5f6b696e6473223a5b22656e7669726f6e6d656e74732e656e7669726f6e6d656e745f636f6e74657874225d2c22636f6e74656e745f6974656d5f6d65746164617461223a5b7b2270726f76656e616e6365223a7b2274797065223a226861726e657373222c22686f6f6b223a66616c73657d7d5d7d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3533335a222c226f7264696e616c223a342c2274797065223a22776f726c645f7374617465222c227061796c6f6164223a7b2266756c6c223a747275652c227374617465223a7b226167656e74735f6d64223a7b7d2c22617070735f696e737472756374696f6e73223a66616c73652c22636f6c6c61626f726174696f6e5f6d6f6465223a7b226d6f6465223a2264656661756c74222c226d6f64656c223a227363726970746564222c22696e737472756374696f6e73223a2264666435333131346635663666396635666437383136333730643062663238343738303632343664227d2c22636f6e746578745f77696e646f775f67756964616e6365223a22222c22656e7669726f6e6d656e7473223a7b22656e7669726f6e6d656e7473223a7b226c6f63616c223a7b22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c22737461747573223a22617661696c61626c65222c227368656c6c223a2262617368227d7d2c2263757272656e745f64617465223a22323032362d31322d3331222c2274696d657a6f6e65223a224574632f555443222c2266696c6573797374656d223a223c66696c6573797374656d3e3c776f726b73706163655f726f6f74733e3c726f6f743e2f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c65733c2f726f6f743e3c2f776f726b73706163655f726f6f74733e3c7065726d697373696f6e5f70726f66696c6520747970653d5c2264697361626c65645c223e3c66696c655f73797374656d20747970653d5c22756e726573747269637465645c22202f3e3c2f7065726d697373696f6e5f70726f66696c653e3c2f66696c6573797374656d3e227d2c22656e7669726f6e6d656e74735f696e737472756374696f6e73223a66616c73652c226769745f6174747269627574696f6e223a66616c73652c22686f73745f736b696c6c73223a7b22626f6479223a225c6e232320536b696c6c735c6e4120736b696c6c206973206120736574206f66206c6f63616c20696e737472756374696f6e7320746f20666f6c6c6f7720746861742069732073746f72656420696e20612060534b494c4c2e6d64602066696c652e2042656c6f7720697320746865206c697374206f6620736b696c6c7320746861742063616e20626520757365642e204561636820656e74727920696e636c756465732061206e616d652c206465736372697074696f6e2c20616e6420612073686f7274207061746820746861742063616e20626520657870616e64656420696e746f20616e206162736f6c7574652070617468207573696e672074686520736b696c6c20726f6f7473207461626c652e5c6e23232320536b696c6c20726f6f74735c6e2d2060723060203d20602f746d702f6d69647475726e2d302e322e302f636f6465782f736b696c6c732f2e73797374656d605c6e23232320417661696c61626c6520736b696c6c735c6e2d20696d61676567656e3a2047656e6572617465206f7220656469742072617374657220696d61676573207768656e20746865207461736b2062656e65666974732066726f6d2041492d63726561746564206269746d61702076697375616c7320737563682061732070686f746f732c20696c6c757374726174696f6e732c2074657874757265732c20737072697465732c206d6f636b7570732c206f72207472616e73706172656e742d6261636b67726f756e64206375746f7574732e20557365207768656e20436f6465782073686f756c64206372656174652061206272616e642d6e657720696d6167652c207472616e73666f726d20616e206578697374696e6720696d6167652c206f72206465726976652076697375616c2076617269616e74732066726f6d207265666572656e6365732c20616e6420746865206f75747075742073686f756c642062652061206269746d617020617373657420726174686572207468616e207265706f2d6e617469766520636f6465206f7220766563746f722e20446f206e6f7420757365207768656e20746865207461736b206973206265747465722068616e646c65642062792065646974696e67206578697374696e67205356472f766563746f722f636f64652d6e6174697665206173736574732c20657874656e64696e6720616e2065737461626c69736865642069636f6e206f72206c6f676f2073797374656d2c206f72206275696c64696e67207468652076697375616c206469726563746c7920696e2048544d4c2f4353532f63616e7661732e202866696c653a2072302f696d61676567656e2f534b494c4c2e6d64295c6e2d206f70656e61692d646f63733a2055736520666f7220436f646578206d6f64656c732f70726963696e672c207363686564756c6564207461736b732c20736b696c6c732c2073657474696e67732c2073657475702c2074726f75626c6573686f6f74696e672c20637573746f6d697a6174696f6e2c206175746f6d6174696f6e732c20616e642073656c662d6b6e6f776c65646765e28094696e636c7564696e672027796f752c272027796f75722c27202774686973206170702c27206f7220277468697320636f64696e67206167656e7427207768656e207468657920726566657220746f20436f646578e28094616e6420666f72204f70656e414920415049732f70726f647563747320616e64204368617447505420576f726b2e20416c736f2075736520666f72206d6f64656c2063686f6963652f6d6967726174696f6e2c2070726f6d7074696e672c2053444b732c20526573706f6e7365732c205265616c74696d652c206167656e74732c206576616c732c20616e6420436861742f576f726b2f436f64657820636f6d70617269736f6e732e20446f206e6f742075736520666f722067656e65726963206170702f736f667477617265207461736b732074686174206d6572656c79206d656e74696f6e20436f6465782e202866696c653a2072302f6f70656e61692d646f63732f534b494c4c2e6d64295c6e2d20736b696c6c2d63726561746f723a20437265617465206f7220757064617465206120436f64657820736b696c6c207769746820617070726f7072696174656c792073636f70656420696e737472756374696f6e7320616e6420616e79206e656564656420737570706f7274696e67207265736f75726365732e202866696c653a2072302f736b696c6c2d63726561746f722f534b494c4c2e6d64295c6e2d20736b696c6c2d696e7374616c6c65723a20496e7374616c6c20436f64657820736b696c6c7320696e746f2024434f4445585f484f4d452f736b696c6c732066726f6d20612063757261746564206c697374206f72206120476974487562207265706f20706174682e20557365207768656e206120757365722061736b7320746f206c69737420696e7374616c6c61626c6520736b696c6c732c20696e7374616c6c2061206375726174656420736b696c6c2c206f7220696e7374616c6c206120736b696c6c2066726f6d20616e6f74686572207265706f2028696e636c7564696e672070726976617465207265706f73292e202866696c653a2072302f736b696c6c2d696e7374616c6c65722f534b494c4c2e6d64295c6e222c22696e636c756465496e737472756374696f6e73223a747275657d2c226d616e616765645f646576656c6f7065725f696e737472756374696f6e73223a7b7d2c226d6f64656c223a227363726970746564222c226d6f64656c5f636174616c6f67223a2265613161353564653239373361353065326534303432323263353439396332346466353539316564222c226d756c74695f6167656e745f6d6f6465223a7b7d2c227065726d697373696f6e73223a7b22696e737472756374696f6e73223a2233326361323564366438356564616562366631653139623261356363346530386432613633316364222c22617070726f7665645f636f6d6d616e645f7072656669786573223a5b5d7d2c2270657273697374656e745f6d6f6465223a7b7d2c22706c7567696e735f696e737472756374696f6e73223a66616c73652c227265616c74696d65223a7b22616374697665223a66616c73657d2c22736b696c6c73223a7b22696e636c756465496e737472756374696f6e73223a747275657d7d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3533345a222c226f7264696e616c223a352c2274797065223a227475726e5f636f6e74657874222c227061796c6f6164223a7b227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c22726f6f745f7475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c2264697361626c65645f706c7567696e5f696473223a5b5d2c22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c22617070726f76616c5f706f6c696379223a226e65766572222c22617070726f76616c735f7265766965776572223a2275736572222c2273616e64626f785f706f6c696379223a7b2274797065223a2264616e6765722d66756c6c2d616363657373227d2c227065726d697373696f6e5f70726f66696c65223a7b2274797065223a2264697361626c6564227d2c226d6f64656c223a227363726970746564222c22636f6c6c61626f726174696f6e5f6d6f6465223a7b226d6f6465223a2264656661756c74222c2273657474696e6773223a7b226d6f64656c223a227363726970746564222c22726561736f6e696e675f6566666f7274223a6e756c6c2c22646576656c6f7065725f696e737472756374696f6e73223a6e756c6c7d7d2c226d756c74695f6167656e745f76657273696f6e223a227631222c227265616c74696d655f616374697665223a66616c73652c2273756d6d617279223a226e6f6e65227d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3533345a222c226f7264696e616c223a362c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a227468726561645f73657474696e67735f6170706c696564222c227468726561645f6964223a2230316132636439612d656131612d373438302d616139362d663139656263663963333566222c227468726561645f73657474696e6773223a7b226d6f64656c223a227363726970746564222c226d6f64656c5f70726f76696465725f6964223a226c6f63616c222c22617070726f76616c5f706f6c696379223a226e65766572222c22617070726f76616c735f7265766965776572223a2275736572222c227065726d697373696f6e5f70726f66696c65223a7b2274797065223a2264697361626c6564227d2c22637764223a222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c6573222c2272756e74696d655f776f726b73706163655f726f6f7473223a5b222f746d702f6d69647475726e2d302e322e302f73746174652f776f726b74726565732f627573792d636f64652d333336316637636135356231316563312f7265706f7369746f72792d646263336462353338313739626664382f66696c6573225d2c22636f6c6c61626f726174696f6e5f6d6f6465223a7b226d6f6465223a2264656661756c74222c2273657474696e6773223a7b226d6f64656c223a227363726970746564222c22726561736f6e696e675f6566666f7274223a6e756c6c2c22646576656c6f7065725f696e737472756374696f6e73223a6e756c6c7d7d2c2264697361626c65645f706c7567696e5f696473223a5b5d7d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3534305a222c226f7264696e616c223a372c2274797065223a22726573706f6e73655f6974656d222c227061796c6f6164223a7b2274797065223a226d657373616765222c226964223a226d73675f30316132636439612d656135342d373532322d613937322d363033373936663231303239222c22726f6c65223a2275736572222c22636f6e74656e74223a5b7b2274797065223a22696e7075745f74657874222c2274657874223a225b6d69647475726e206d657373616765207b5c22726f6c655c223a5c226f776e65725c227d5d5c6e537461727420776f726b696e67227d5d2c22696e7465726e616c5f636861745f6d6573736167655f6d657461646174615f706173737468726f756768223a7b227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c226372656174655f74696d65223a313739383734353831312e353430383330362c22636f6e74656e745f6974656d5f6b696e6473223a5b22757365722e74657874225d2c22636f6e74656e745f6974656d5f6d65746164617461223a5b7b2270726f76656e616e6365223a7b2274797065223a2275736572227d7d5d7d7d2c226d65746164617461223a7b2272657461696e65645f736f75726365223a7b226964223a7b226d6573736167655f6964223a226d73675f30316132636439612d656135342d373532322d613937322d363033373936663231303239222c227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c22726f6c65223a2275736572227d2c227265766973696f6e223a2272657461696e65645f30316132636439612d656135342d373532322d613937322d363035356266396630623231222c22636f6d706c657465223a747275657d2c22636c69656e745f617574686f726564223a66616c73652c22757365725f696e7075745f6f72646572223a302c226d63705f6174747269627574696f6e223a7b22737461747573223a226e6f6e65227d7d7d0a7b2274696d657374616d70223a22323032362d31322d33315431393a33363a35312e3534315a222c226f7264696e616c223a382c2274797065223a226576656e745f6d7367222c227061796c6f6164223a7b2274797065223a226974656d5f636f6d706c65746564222c227468726561645f6964223a2230316132636439612d656131612d373438302d616139362d663139656263663963333566222c227475726e5f6964223a2230316132636439612d656132382d376635312d626337612d343833383962396333313065222c226974656d223a7b2274797065223a22557365724d657373616765222c226964223a2230316132636439612d656135342d373532322d613937322d363034343737633661313830222c22636c69656e745f6964223a2234616535633633646534336461333138222c22636f6e74656e74223a5b7b2274797065223a2274657874222c2274657874223a225b6d69647475726e206d657373616765207b5c22726f6c655c223a5c226f776e65725c227d5d5c6e537461727420776f726b696e67222c22746578745f656c656d656e7473223a5b5d7d5d7d2c22737461727465645f61745f6d73223a313739383734353831313534312c22636f6d706c657465645f61745f6d73223a313739383734353831313534317d7d0a');


--
-- Data for Name: usage; Type: TABLE DATA; Schema: midturn; Owner: -
--

INSERT INTO midturn.usage VALUES ('\x74616c6b6564', '\x5b22616e61222c227363726970746564225d', '\x616e61', '\x7363726970746564', 40, 0, 20);
INSERT INTO midturn.usage VALUES ('\x7465616d3a61', '\x5b22222c227363726970746564225d', '\x', '\x7363726970746564', 10, 0, 5);
INSERT INTO midturn.usage VALUES ('\x636f6465', '\x5b22222c227363726970746564225d', '\x', '\x7363726970746564', 40, 0, 20);
INSERT INTO midturn.usage VALUES ('\x62757379', '\x5b22222c227363726970746564225d', '\x', '\x7363726970746564', 10, 0, 5);
INSERT INTO midturn.usage VALUES ('\x627573792d636f6465', '\x5b22222c227363726970746564225d', '\x', '\x7363726970746564', 10, 0, 5);


--
-- Name: attachments_number_seq; Type: SEQUENCE SET; Schema: midturn; Owner: -
--

SELECT pg_catalog.setval('midturn.attachments_number_seq', 1, false);


--
-- Name: calls_number_seq; Type: SEQUENCE SET; Schema: midturn; Owner: -
--

SELECT pg_catalog.setval('midturn.calls_number_seq', 3, true);


--
-- Name: delta_numbers; Type: SEQUENCE SET; Schema: midturn; Owner: -
--

SELECT pg_catalog.setval('midturn.delta_numbers', 1, false);


--
-- Name: history_number_seq; Type: SEQUENCE SET; Schema: midturn; Owner: -
--

SELECT pg_catalog.setval('midturn.history_number_seq', 13, true);


--
-- Name: posts_number_seq; Type: SEQUENCE SET; Schema: midturn; Owner: -
--

SELECT pg_catalog.setval('midturn.posts_number_seq', 5, true);


--
-- Name: transcripts_number_seq; Type: SEQUENCE SET; Schema: midturn; Owner: -
--

SELECT pg_catalog.setval('midturn.transcripts_number_seq', 27, true);


--
-- Name: attachments attachments_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.attachments
    ADD CONSTRAINT attachments_pkey PRIMARY KEY (session, id);


--
-- Name: bodies bodies_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.bodies
    ADD CONSTRAINT bodies_pkey PRIMARY KEY (session, id);


--
-- Name: calls calls_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.calls
    ADD CONSTRAINT calls_pkey PRIMARY KEY (id);


--
-- Name: deltas deltas_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.deltas
    ADD CONSTRAINT deltas_pkey PRIMARY KEY (number);


--
-- Name: duties duties_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.duties
    ADD CONSTRAINT duties_pkey PRIMARY KEY (name);


--
-- Name: events events_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (seq);


--
-- Name: history history_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.history
    ADD CONSTRAINT history_pkey PRIMARY KEY (number);


--
-- Name: hosts hosts_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.hosts
    ADD CONSTRAINT hosts_pkey PRIMARY KEY (term);


--
-- Name: messages messages_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.messages
    ADD CONSTRAINT messages_pkey PRIMARY KEY (session, id);


--
-- Name: notes notes_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.notes
    ADD CONSTRAINT notes_pkey PRIMARY KEY (book, key);


--
-- Name: outboxes outboxes_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.outboxes
    ADD CONSTRAINT outboxes_pkey PRIMARY KEY (name);


--
-- Name: owners owners_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.owners
    ADD CONSTRAINT owners_pkey PRIMARY KEY (session);


--
-- Name: post_lines post_lines_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.post_lines
    ADD CONSTRAINT post_lines_pkey PRIMARY KEY (outbox, line);


--
-- Name: posts posts_outbox_key_key; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.posts
    ADD CONSTRAINT posts_outbox_key_key UNIQUE (outbox, key);


--
-- Name: posts posts_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.posts
    ADD CONSTRAINT posts_pkey PRIMARY KEY (number);


--
-- Name: sessions sessions_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.sessions
    ADD CONSTRAINT sessions_pkey PRIMARY KEY (session);


--
-- Name: transcripts transcripts_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.transcripts
    ADD CONSTRAINT transcripts_pkey PRIMARY KEY (session, number);


--
-- Name: usage usage_pkey; Type: CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (session, spender);


--
-- Name: calls_owner_number_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX calls_owner_number_idx ON midturn.calls USING btree (owner, number);


--
-- Name: events_session_seq_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX events_session_seq_idx ON midturn.events USING btree (session, seq);


--
-- Name: history_session_seq_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX history_session_seq_idx ON midturn.history USING btree (session, seq);


--
-- Name: messages_settled_at_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX messages_settled_at_idx ON midturn.messages USING btree (settled_at) WHERE (settled_at IS NOT NULL);


--
-- Name: notes_book_number_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX notes_book_number_idx ON midturn.notes USING btree (book, number);


--
-- Name: owners_heir_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX owners_heir_idx ON midturn.owners USING btree (heir) WHERE (heir IS NOT NULL);


--
-- Name: owners_term_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX owners_term_idx ON midturn.owners USING btree (term);


--
-- Name: post_lines_outbox_ready_at_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX post_lines_outbox_ready_at_idx ON midturn.post_lines USING btree (outbox, ready_at);


--
-- Name: posts_attachment_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX posts_attachment_idx ON midturn.posts USING btree (attachment) WHERE (attachment IS NOT NULL);


--
-- Name: posts_outbox_line_turn_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX posts_outbox_line_turn_idx ON midturn.posts USING btree (outbox, line, turn) WHERE (state = 'waiting'::text);


--
-- Name: posts_outbox_number_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX posts_outbox_number_idx ON midturn.posts USING btree (outbox, number) WHERE (state = 'given_up'::text);


--
-- Name: posts_request_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX posts_request_idx ON midturn.posts USING btree (request) WHERE (request IS NOT NULL);


--
-- Name: posts_session_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX posts_session_idx ON midturn.posts USING btree (session);


--
-- Name: posts_settled_at_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX posts_settled_at_idx ON midturn.posts USING btree (settled_at) WHERE (settled_at IS NOT NULL);


--
-- Name: sessions_session_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX sessions_session_idx ON midturn.sessions USING btree (session) WHERE busy;


--
-- Name: sessions_thread_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX sessions_thread_idx ON midturn.sessions USING btree (thread) WHERE (thread IS NOT NULL);


--
-- Name: sessions_touched_idx; Type: INDEX; Schema: midturn; Owner: -
--

CREATE INDEX sessions_touched_idx ON midturn.sessions USING btree (touched);


--
-- Name: calls calls_caller_fkey; Type: FK CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.calls
    ADD CONSTRAINT calls_caller_fkey FOREIGN KEY (caller) REFERENCES midturn.hosts(term) ON DELETE CASCADE;


--
-- Name: calls calls_owner_fkey; Type: FK CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.calls
    ADD CONSTRAINT calls_owner_fkey FOREIGN KEY (owner) REFERENCES midturn.hosts(term) ON DELETE SET NULL;


--
-- Name: duties duties_term_fkey; Type: FK CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.duties
    ADD CONSTRAINT duties_term_fkey FOREIGN KEY (term) REFERENCES midturn.hosts(term) ON DELETE CASCADE;


--
-- Name: owners owners_heir_fkey; Type: FK CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.owners
    ADD CONSTRAINT owners_heir_fkey FOREIGN KEY (heir) REFERENCES midturn.hosts(term) ON DELETE SET NULL;


--
-- Name: owners owners_term_fkey; Type: FK CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.owners
    ADD CONSTRAINT owners_term_fkey FOREIGN KEY (term) REFERENCES midturn.hosts(term) ON DELETE SET NULL;


--
-- Name: post_lines post_lines_outbox_fkey; Type: FK CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.post_lines
    ADD CONSTRAINT post_lines_outbox_fkey FOREIGN KEY (outbox) REFERENCES midturn.outboxes(name) ON DELETE CASCADE;


--
-- Name: posts posts_outbox_fkey; Type: FK CONSTRAINT; Schema: midturn; Owner: -
--

ALTER TABLE ONLY midturn.posts
    ADD CONSTRAINT posts_outbox_fkey FOREIGN KEY (outbox) REFERENCES midturn.outboxes(name) ON DELETE CASCADE;


--
-- PostgreSQL database dump complete
--


