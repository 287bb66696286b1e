// The HTTP API. Paths are relative, so the console also works under a prefix.

const RETRY_MS = 1000;
const ANSWER_MS = 60_000;
const SILENCE_MS = 45_000; // The server pings every 15 s.
const TRY_AGAIN = ["shutdown", "overloaded", "store_failed", "timeout", "internal", "unauthorized"];

/** Whether a failed call may have got through, or may get through later. */
export const isUnsure = ({ code }) => typeof code !== "string" || TRY_AGAIN.includes(code);

/** @type {(session: string, rest: string) => string} */
export const at = (session, rest) => `v1/sessions/${encodeURIComponent(session)}/${rest}`;

/** @param {number} ms */
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const visibilityChange = (signal) => new Promise((resolve) => {
  document.addEventListener("visibilitychange", resolve, { once: true, signal });
});

export class Api {
  #token;
  #onRefused;
  #skew = 0;
  /** @type {Error | undefined} Once the token is refused, retries wait for another. */
  #refusal;

  constructor(token, onRefused) {
    this.#token = token;
    this.#onRefused = onRefused;
  }

  /** Unix time by the server's clock, which stamps the events. */
  now() {
    return Date.now() / 1000 + this.#skew;
  }

  /** @type {(method: string, path: string, body?: object, hangUp?: AbortSignal) => Promise<any>} */
  async call(method, path, body, hangUp) {
    const signal = AbortSignal.any([AbortSignal.timeout(ANSWER_MS), ...(hangUp ? [hangUp] : [])]);
    const answer = await this.#fetch(path, { method, body: JSON.stringify(body), signal });
    return answer.status === 204 ? null : answer.json();
  }

  /** @param {string} path */
  async bytes(path) {
    return (await this.#fetch(path, { signal: AbortSignal.timeout(ANSWER_MS) })).arrayBuffer();
  }

  /** Read a session's events from the first, over any number of breaks, until `signal`. */
  async follow(session, signal, { onEvent, onOpen, onBreak }) {
    // Without its store's id, a cursor would skip events after a restart that kept nothing.
    const cursor = { after: 0 };
    while (!signal.aborted) {
      let failure;
      try {
        for await (const event of this.#events(session, cursor, signal, onOpen)) {
          cursor.after = event.seq ?? cursor.after;
          onEvent(event);
        }
      } catch (error) {
        failure = error;
      }
      if (signal.aborted) return;
      if (failure?.code === "events_missed") cursor.after = 0;
      onBreak(failure instanceof DOMException ? undefined : failure);
      await (document.hidden ? visibilityChange() : pause(RETRY_MS));
    }
  }

  // `EventSource` cannot send a header, and the token must not go into a URL.
  async *#events(session, cursor, leaving, onOpen) {
    const hangUp = new AbortController();
    const signal = AbortSignal.any([leaving, hangUp.signal]);
    const watch = () => setTimeout(() => hangUp.abort(), SILENCE_MS);
    let timer = watch();
    // A browser allows six connections to a host, so a hidden tab gives its own back.
    visibilityChange(signal).then(() => hangUp.abort());
    try {
      const query = new URLSearchParams(cursor);
      const answer = await this.#fetch(at(session, `events?${query}`), { signal });
      cursor.store_id = answer.headers.get("midturn-store-id");
      if (!answer.body) return;
      const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
      onOpen();
      let rest = "";
      for (;;) {
        const chunk = await reader.read();
        if (chunk.done || signal.aborted) return;
        clearTimeout(timer);
        timer = watch();
        const lines = (rest + chunk.value).split("\n");
        rest = lines.pop() ?? "";
        for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
      }
    } finally {
      clearTimeout(timer);
      hangUp.abort();
    }
  }

  async #fetch(path, options) {
    if (this.#refusal) throw this.#refusal;
    const headers = { authorization: `Bearer ${this.#token}`, "content-type": "application/json" };
    const answer = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("the server cannot be reached");
    });
    // The header is only good to a second or two, so a small difference is no difference.
    const skew = (Date.parse(answer.headers.get("date") ?? "") - Date.now()) / 1000;
    this.#skew = Math.abs(skew) > 3 ? skew : 0;
    if (answer.ok) return answer;
    const { error } = await answer.json().catch(() => ({}));
    const message = error?.message ?? `the server answered ${answer.status}`;
    // A proxy's own refusal has no code. Only its 5xx leaves open whether the request got through.
    const code = error?.code ?? (answer.status < 500 ? "refused" : undefined);
    const failure = Object.assign(new Error(message), { code });
    if (answer.status === 401) {
      this.#refusal = failure;
      this.#onRefused();
    }
    throw failure;
  }
}
