-- A message with images is too large to be sent as hex within JSON. A commit stores an empty body
-- for it, and this fills that in, within the same statement. It returns the commit's `base`.
CREATE FUNCTION midturn.fill_bodies(base bigint, sessions bytea[], ids bytea[], wholes bytea[])
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    FOR place IN 1..coalesce(cardinality(ids), 0) LOOP
        -- A body that is not empty means that this is a second try of a commit that was taken.
        UPDATE midturn.bodies SET body = wholes[place]
        WHERE session = sessions[place] AND id = ids[place] AND octet_length(body) = 0;
    END LOOP;
    RETURN base;
END $$;

-- A failed message is kept whole for a retry. Its host no longer has its images, and so sends an
-- empty value, which stands for the message's body. A commit saves the history before the messages.
CREATE FUNCTION midturn.copy_failed_body() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.failed := (SELECT body FROM midturn.bodies WHERE session = NEW.session AND id = NEW.id);
    RETURN NEW;
END $$;

CREATE TRIGGER copy_failed_body BEFORE INSERT ON midturn.history
FOR EACH ROW WHEN (octet_length(NEW.failed) = 0) EXECUTE FUNCTION midturn.copy_failed_body();
