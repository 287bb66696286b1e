-- Version 1 told Codex's transcript items apart by prefixes. Each now names its type in JSON.
-- A row does not say which runtime wrote it, so these match all that is fixed in an item's start.
UPDATE midturn.transcripts SET item = new_start || substring(item FROM octet_length(old_start) + 1)
FROM (VALUES
    ('codex-bookmark {"thread":"'::bytea, '{"type":"codex.bookmark","thread":"'::bytea),
    ('{"type":"codex","instructions":"', '{"type":"codex.briefing","instructions":"'),
    (E'codex-rollout 1\n', E'{"type":"codex.rollout","format":1}\n')
) AS starts (old_start, new_start)
WHERE substring(item FOR octet_length(old_start)) = old_start;
