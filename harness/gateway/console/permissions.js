// Words Codex's request for permissions, one to a line. Whoever approves must see all that is asked
// for, so a request with any part that is not known here is shown as it came.

const ACCESS = new Map([["read", "Read"], ["write", "Write"], ["deny", "No access to"]]);

const SPECIAL_PLACES = new Map([
  ["root", "the whole file system"],
  ["minimal", "the system files that programs need"],
  ["project_roots", "the project's folders"],
  ["tmpdir", "the temporary folder"],
  ["slash_tmp", "/tmp"],
]);

/** @param {unknown} isKnown */
function need(isKnown) {
  if (!isKnown) throw new TypeError("not a known permission");
}

/** @type {(value: any, ...keys: string[]) => any} Codex sends null for what it does not ask. */
function only(value, ...keys) {
  need(value?.constructor === Object);
  need(Object.keys(value).every((key) => keys.includes(key) || value[key] === null));
  return value;
}

/** @type {(text: unknown) => string} So that no path passes for words, or for a line of ours. */
function quoted(text) {
  need(typeof text === "string");
  return JSON.stringify(text);
}

function place(where) {
  if (where.type === "path") return quoted(only(where, "type", "path").path);
  if (where.type === "glob_pattern") {
    return `whatever matches ${quoted(only(where, "type", "pattern").pattern)}`;
  }
  const { kind, subpath } = only(only(where, "type", "value").value, "kind", "subpath");
  need(where.type === "special" && SPECIAL_PLACES.has(kind));
  if ((subpath ?? null) === null) return SPECIAL_PLACES.get(kind);
  return `${quoted(subpath)} in ${SPECIAL_PLACES.get(kind)}`;
}

function entryLine(entry) {
  const { access, path } = only(entry, "access", "path");
  need(ACCESS.has(access));
  return `${ACCESS.get(access)} ${place(path)}`;
}

function fileLines(files) {
  const { read, write, entries, globScanMaxDepth: depth } =
    only(files, "read", "write", "entries", "globScanMaxDepth");
  const lines = [
    ...(read ?? []).map((path) => `Read ${quoted(path)}`),
    ...(write ?? []).map((path) => `Write ${quoted(path)}`),
    ...(entries ?? []).map(entryLine),
  ];
  if ((depth ?? null) !== null) lines.push(`Match patterns to a depth of ${JSON.stringify(depth)}`);
  return lines;
}

function networkLines(network) {
  const enabled = only(network, "enabled").enabled ?? null;
  if (enabled === null) return [];
  need(typeof enabled === "boolean");
  return [enabled ? "Use the network" : "No use of the network"];
}

/** @param {string} detail Other runtimes put a tool's arguments or a sentence here. */
export function permissionLines(detail) {
  try {
    const { network, fileSystem } = only(JSON.parse(detail), "network", "fileSystem");
    // Codex names a path twice: in `entries`, and in the older `read` or `write`.
    const lines = new Set([...networkLines(network ?? {}), ...fileLines(fileSystem ?? {})]);
    return [...lines].join("\n") || detail;
  } catch {
    return detail;
  }
}
