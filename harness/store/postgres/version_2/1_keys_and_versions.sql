-- PostgreSQL refuses to update a table that is in a publication and has no key, so every table needs
-- one. These two have a single row each.
ALTER TABLE midturn.store ADD PRIMARY KEY (id);
ALTER TABLE midturn.clock ADD only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row);

-- A host says which format it writes. Those of format 1 do not, so they get the default.
ALTER TABLE midturn.hosts ADD version integer NOT NULL DEFAULT 1;

DROP FUNCTION midturn.join;
CREATE FUNCTION midturn.join(
    me text, host_name text, lease_s float8, my_room bytea, my_version integer DEFAULT 1
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM midturn.set_clock();
    INSERT INTO midturn.hosts (term, name, expires_at, room, version)
    VALUES (me, host_name, midturn.clock() + lease_s, my_room, my_version)
    ON CONFLICT DO NOTHING;
END $$;

-- Each migration makes this a trigger of midturn.hosts, with the new version as its argument. A join
-- that began before the migration still runs the old `midturn.join`, and may still see the old row of
-- midturn.store, but it cannot miss a trigger.
CREATE FUNCTION midturn.refuse_old_host() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.version < TG_ARGV[0]::integer THEN
        RAISE 'the database has the newer format version %; upgrade Midturn', TG_ARGV[0];
    END IF;
    RETURN NEW;
END $$;
