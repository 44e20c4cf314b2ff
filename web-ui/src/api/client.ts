// Requests to the HTTP API. URLs are relative, so that the page works behind a path prefix.

import { createParser, type EventSourceMessage } from "eventsource-parser";

/** The server sends a keep-alive every 10 s, so a longer silence is a dead connection. */
const SILENCE_LIMIT_MS = 30_000;

/** An answer other than success. */
export class Refusal extends Error {
  constructor(
    readonly status: number,
    cause: string,
  ) {
    super(cause);
  }
}

/** Why something failed, for a person. `fetch` throws a TypeError when no answer comes. */
export function causeOf(error: unknown): string {
  return error instanceof Error && !(error instanceof TypeError) ? error.message : "the job did not answer";
}

/** A path with a query. What is null is left out. */
export function withQuery(path: string, query: Record<string, number | null>): string {
  const pairs = Object.entries(query).flatMap(([key, value]) => (value === null ? [] : `${key}=${value}`));
  return pairs.length === 0 ? path : `${path}?${pairs.join("&")}`;
}

/** The API, as one token sees it. */
export class Client {
  constructor(private readonly token: string) {}

  private async request(path: string, options: RequestInit): Promise<Response> {
    // fetch would throw on such a token, which would read as a network failure.
    if (!/^[ -~]+$/.test(this.token)) throw new Refusal(401, "a token is printable ASCII");
    const response = await fetch(`api/v1/${path}`, { ...options, headers: { Authorization: `Bearer ${this.token}` } });
    if (response.ok) return response;
    // A proxy's error page is not JSON.
    const body = (await response.json().catch(() => null)) as { error?: string } | null;
    throw new Refusal(response.status, body?.error ?? `HTTP ${response.status}`);
  }

  /** The text that a route answers with. */
  async text(path: string, signal?: AbortSignal): Promise<string> {
    const timeout = AbortSignal.timeout(SILENCE_LIMIT_MS);
    return (await this.request(path, { signal: signal ? AbortSignal.any([signal, timeout]) : timeout })).text();
  }

  /** The JSON that a route answers with. */
  async get<T>(path: string, signal: AbortSignal): Promise<T> {
    return JSON.parse(await this.text(path, signal)) as T;
  }

  /** Sends a file, or else JSON. There is no time limit, as the job may have to compile. */
  async send<T>(method: "PUT" | "POST", path: string, body: object): Promise<T> {
    const response = await this.request(path, { method, body: body instanceof File ? body : JSON.stringify(body) });
    return (await response.json()) as T;
  }

  /** The server-sent events of a route. The browser's EventSource is of no use, as it cannot send the token. */
  async *events(path: string, signal: AbortSignal): AsyncGenerator<EventSourceMessage> {
    const connection = new AbortController();
    const startWatchdog = () => setTimeout(() => connection.abort(), SILENCE_LIMIT_MS);
    let watchdog = startWatchdog();
    try {
      const response = await this.request(path, { signal: AbortSignal.any([signal, connection.signal]) });
      const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
      const parsed: EventSourceMessage[] = [];
      const parser = createParser({ onEvent: (event) => parsed.push(event) });
      for (let chunk = await reader?.read(); chunk?.done === false; chunk = await reader?.read()) {
        clearTimeout(watchdog);
        watchdog = startWatchdog();
        parser.feed(chunk.value);
        yield* parsed.splice(0);
      }
    } finally {
      clearTimeout(watchdog);
      connection.abort();
    }
  }
}
