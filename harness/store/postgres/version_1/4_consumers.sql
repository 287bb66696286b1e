-- What consumers do to an outbox. harness/store/posts.py says what each function promises.

CREATE FUNCTION midturn.register(box text, of_channel bytea, of_prefix bytea, most integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM midturn.store FOR UPDATE;
    INSERT INTO midturn.outboxes SELECT box, of_channel, of_prefix
    WHERE (SELECT count(*) FROM midturn.outboxes) < most ON CONFLICT DO NOTHING;
END $$;

-- Its fields are all null if there is no such post.
CREATE FUNCTION midturn.lock_post(box text, post_key bytea)
RETURNS midturn.posts LANGUAGE plpgsql AS $$
DECLARE
    post midturn.posts;
BEGIN
    PERFORM FROM midturn.outboxes WHERE name = box FOR NO KEY UPDATE;
    SELECT * INTO post FROM midturn.posts WHERE outbox = box AND key = post_key;
    RETURN post;
END $$;

CREATE FUNCTION midturn.is_held(post midturn.posts, holder bytea)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM midturn.post_lines WHERE outbox = post.outbox AND line = post.line
        AND lease = holder;
    RETURN FOUND AND (midturn.head_of(post.outbox, post.line)).number = post.number;
END $$;

CREATE FUNCTION midturn.take_posts(
    box text, holder bytea, lease_s float8, most integer, room_bytes integer, max_age_s float8,
    unix_time float8, too_old bytea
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

CREATE FUNCTION midturn.ack_post(box text, post_key bytea) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    PERFORM midturn.settle_post(post, 'posted', NULL);
    RETURN post.number IS NOT NULL;
END $$;

CREATE FUNCTION midturn.put_post_back(box text, post_key bytea, holder bytea, after_s float8)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    IF NOT midturn.is_held(post, holder) THEN
        RETURN false;
    END IF;
    PERFORM midturn.hold_line(post, NULL, after_s);
    RETURN true;
END $$;

CREATE FUNCTION midturn.give_post_up(box text, post_key bytea, holder bytea, why bytea)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    post midturn.posts := midturn.lock_post(box, post_key);
BEGIN
    IF NOT midturn.is_held(post, holder) THEN
        RETURN false;
    END IF;
    PERFORM midturn.settle_post(post, 'given_up', why);
    RETURN true;
END $$;

CREATE FUNCTION midturn.advance_post(box text, post_key bytea, holder bytea, done bigint)
RETURNS boolean LANGUAGE plpgsql AS $$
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

CREATE FUNCTION midturn.resend_post(box text, post_key bytea, unix_time float8, bounds json)
RETURNS SETOF midturn.posts LANGUAGE plpgsql AS $$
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
