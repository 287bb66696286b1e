-- Each session gets its title from its oldest message, and its time from its newest item.
CREATE FUNCTION midturn.field_of(item bytea, field text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    -- No `text` can hold U+0000.
    RETURN replace(convert_from(item, 'UTF8'), E'\\u0000', E'\\u0020')::json ->> field;
EXCEPTION WHEN data_exception THEN
    RETURN NULL;  -- The database's encoding lacks one of its characters.
END $$;

UPDATE midturn.sessions AS known SET
    (titled_at, title) = (
        SELECT stored_at, convert_to(nullif(left(btrim(regexp_replace(
            left(midturn.field_of(item, 'text'), 1000), '[[:space:]]+', ' ', 'g')), 100), ''), 'UTF8')
        FROM (
            SELECT * FROM midturn.history WHERE session = known.session AND id IS NOT NULL
            ORDER BY seq LIMIT 1) AS oldest),
    active_at = coalesce((
        SELECT midturn.field_of(item, 'at')::float8 FROM (
            SELECT item FROM midturn.history WHERE session = known.session
            ORDER BY seq DESC LIMIT 1) AS newest), 0)
WHERE record IS NOT NULL;

DROP FUNCTION midturn.field_of;
CREATE INDEX ON midturn.sessions (active_at, session) WHERE record IS NOT NULL;
CREATE INDEX ON midturn.sessions (titled_at) WHERE title IS NOT NULL;
