-- Blocked lines hold up no others, names have a quota for each owner, and what a bound gives up is
-- counted for the log. harness/store/posts.py says what each function promises.

-- A line's `held_s` is null until its head has been handed out.
CREATE INDEX ON midturn.post_lines (outbox, ready_at) WHERE held_s IS NULL;

-- How many holders in a row have abandoned the line's head.
ALTER TABLE midturn.post_lines ADD abandoned integer NOT NULL DEFAULT 0;

CREATE FUNCTION midturn.set_abandoned(box text, post_key bytea, holder bytea, times integer)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    IF NOT midturn.is_held(post, holder) THEN
        RETURN false;
    END IF;
    UPDATE midturn.post_lines SET abandoned = times, ready_at = midturn.clock() + held_s
    WHERE outbox = post.outbox AND line = post.line;
    RETURN true;
END $$;

-- Only what no host has logged yet.
CREATE TABLE midturn.given_up_counts (
    outbox text COLLATE "C",
    reason bytea,
    count bigint NOT NULL,
    PRIMARY KEY (outbox, reason)
);

CREATE FUNCTION midturn.give_up_and_count(post midturn.posts, why bytea)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM midturn.settle_post(post, 'given_up', why);
    INSERT INTO midturn.given_up_counts AS known VALUES (post.outbox, why, 1)
    ON CONFLICT (outbox, reason) DO UPDATE SET count = known.count + 1;
END $$;

CREATE OR REPLACE FUNCTION midturn.settle_post(post midturn.posts, outcome text, why bytea)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF post.state = 'waiting' THEN
        IF (midturn.head_of(post.outbox, post.line)).number = post.number THEN
            UPDATE midturn.post_lines SET lease = NULL, held_s = NULL, ready_at = midturn.clock()
            WHERE outbox = post.outbox AND line = post.line;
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

CREATE OR REPLACE FUNCTION midturn.join_line(
    post midturn.posts, unix_time float8, bounds midturn.post_bounds
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now float8 := midturn.clock();
BEGIN
    IF (SELECT waiting FROM midturn.outboxes WHERE name = post.outbox) >= bounds.in_outbox THEN
        PERFORM midturn.give_up_and_count(post, bounds.outbox_full);
        RETURN;
    END IF;
    IF (SELECT waiting FROM midturn.post_lines WHERE outbox = post.outbox AND line = post.line)
        >= bounds.in_line
    THEN
        PERFORM midturn.give_up_and_count(post, bounds.line_full);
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

-- In a full outbox, give up the last post of a line that is longer than this post's will be.
CREATE FUNCTION midturn.make_room(post midturn.posts, bounds midturn.post_bounds)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    longest bytea;
    last midturn.posts;
BEGIN
    IF (SELECT waiting FROM midturn.outboxes WHERE name = post.outbox) < bounds.in_outbox THEN
        RETURN;
    END IF;
    SELECT line INTO longest FROM midturn.post_lines
    WHERE outbox = post.outbox AND waiting > 1 + coalesce((
        SELECT waiting FROM midturn.post_lines WHERE outbox = post.outbox AND line = post.line), 0)
    ORDER BY waiting DESC LIMIT 1;
    IF FOUND THEN
        SELECT * INTO last FROM midturn.posts
        WHERE outbox = post.outbox AND line = longest AND state = 'waiting'
        ORDER BY turn DESC LIMIT 1;
        PERFORM midturn.give_up_and_count(last, bounds.outbox_full);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION midturn.add_posts(
    drafts json, base bigint, bounds midturn.post_bounds
) RETURNS void LANGUAGE plpgsql AS $$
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
            PERFORM midturn.make_room(post, bounds);
            PERFORM midturn.join_line(post, draft.at, bounds);
        END LOOP;
    END LOOP;
END $$;

CREATE FUNCTION midturn.outbox_owner(box text, of_prefix bytea) RETURNS text LANGUAGE sql
RETURN CASE WHEN of_prefix <> '' AND strpos(box, '.') > 0 THEN split_part(box, '.', 1) ELSE '' END;

CREATE OR REPLACE FUNCTION midturn.register(
    box text, of_channel bytea, of_prefix bytea, most integer
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM midturn.store FOR UPDATE;
    INSERT INTO midturn.outboxes SELECT box, of_channel, of_prefix
    WHERE most > (
        SELECT count(*) FROM midturn.outboxes
        WHERE midturn.outbox_owner(name, prefix) = midturn.outbox_owner(box, of_prefix))
    ON CONFLICT DO NOTHING;
END $$;

DROP FUNCTION midturn.take_posts;
CREATE FUNCTION midturn.take_posts(
    box text, holder bytea, lease_s float8, most integer, room_bytes integer, max_age_s float8,
    unix_time float8, too_old bytea, retries boolean, head_start_s float8, suspect integer
) RETURNS SETOF midturn.posts LANGUAGE plpgsql AS $$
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
        SELECT line INTO ready FROM (
            (SELECT line, ready_at - head_start_s AS due FROM midturn.post_lines
            WHERE outbox = box AND ready_at <= now AND held_s IS NULL ORDER BY ready_at LIMIT 1)
            UNION ALL
            (SELECT line, ready_at FROM midturn.post_lines
            WHERE outbox = box AND ready_at <= now AND retries ORDER BY ready_at LIMIT 1)
        ) AS candidates ORDER BY due LIMIT 1;
        -- A short lease may have run out already.
        EXIT WHEN ready IS NULL OR ready = ANY (taken) OR cardinality(taken) = most OR room_bytes <= 0;
        post := midturn.head_of(box, ready);
        IF post.lapsed IS NOT NULL THEN
            PERFORM midturn.settle_post(post, 'given_up', post.lapsed);
        ELSIF greatest(unix_time - post.since, now - post.joined_at) > max_age_s THEN
            PERFORM midturn.give_up_and_count(post, too_old);
        ELSE
            UPDATE midturn.posts SET tries = tries + 1 WHERE number = post.number;
            UPDATE midturn.post_lines
            SET lease = holder, held_s = lease_s, ready_at = midturn.clock() + lease_s,
                abandoned = CASE WHEN lease IS NULL THEN 0
                    WHEN abandoned < suspect THEN abandoned + 1 ELSE abandoned END
            WHERE outbox = box AND line = ready;
            taken := taken || ready;
            room_bytes := room_bytes - octet_length(post.content);
            RETURN NEXT post;
        END IF;
    END LOOP;
END $$;
