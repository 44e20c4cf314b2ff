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

async function request(path: string, token: string, signal: AbortSignal): Promise<Response> {
  // fetch would throw on such a token, which would read as a network failure.
  if (!/^[ -~]+$/.test(token)) throw new Refusal(401, "a token is printable ASCII");
  const response = await fetch(`api/v1/${path}`, { headers: { Authorization: `Bearer ${token}` }, signal });
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const body = (await response.json().catch(() => null)) as { error?: string } | null;
  throw new Refusal(response.status, body?.error ?? `HTTP ${response.status}`);
}

/** The JSON that a route answers with. */
export async function getJson<T>(path: string, token: string, signal: AbortSignal): Promise<T> {
  const response = await request(path, token, AbortSignal.any([signal, AbortSignal.timeout(SILENCE_LIMIT_MS)]));
  return (await response.json()) as T;
}

/** The server-sent events of a route. The browser's EventSource is of no use, as it cannot send the token. */
export async function* getEvents(path: string, token: string, signal: AbortSignal): AsyncGenerator<EventSourceMessage> {
  const connection = new AbortController();
  const startWatchdog = () => setTimeout(() => connection.abort(), SILENCE_LIMIT_MS);
  let watchdog = startWatchdog();
  try {
    const response = await request(path, token, AbortSignal.any([signal, connection.signal]));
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
