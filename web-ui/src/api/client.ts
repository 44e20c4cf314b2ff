// Requests to the HTTP API. URLs are relative, so that the page works behind a path prefix.

/** A longer wait for an answer is a dead connection. */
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
export function withQuery(path: string, query: Record<string, number | boolean | null>): string {
  const pairs = Object.entries(query).flatMap(([key, value]) => (value === null ? [] : `${key}=${String(value)}`));
  return pairs.length === 0 ? path : `${path}?${pairs.join("&")}`;
}

/** The API, as one token sees it. */
export class Client {
  constructor(
    private readonly token: string,
    private readonly run: string | null = null,
  ) {}

  /** A client that is refused once another job or record answers at this address. */
  forRun(run: string): Client {
    return new Client(this.token, run);
  }

  private async request(path: string, options: RequestInit): Promise<Response> {
    // fetch would throw on such a token, which would read as a network failure.
    if (!/^[ -~]+$/.test(this.token)) throw new Refusal(401, "a token is printable ASCII");
    const headers = { Authorization: `Bearer ${this.token}`, ...(this.run !== null && { "Bucketline-Run": this.run }) };
    const response = await fetch(`api/v1/${path}`, { ...options, headers });
    if (response.ok) return response;
    // A proxy's error page is not JSON.
    const body = (await response.json().catch(() => null)) as { error?: string } | null;
    throw new Refusal(response.status, body?.error ?? `a proxy or another server answered HTTP ${response.status}`);
  }

  /** The text that a route answers with. */
  async text(path: string, signal?: AbortSignal): Promise<string> {
    const timeout = AbortSignal.timeout(SILENCE_LIMIT_MS);
    return (await this.request(path, { signal: signal ? AbortSignal.any([signal, timeout]) : timeout })).text();
  }

  /** The JSON that a route answers with. */
  async get<T>(path: string, signal?: AbortSignal): Promise<T> {
    return JSON.parse(await this.text(path, signal)) as T;
  }

  /** Sends a file, or else JSON. There is no time limit, as the job may have to compile. */
  async send<T>(method: "PUT" | "POST", path: string, body: object): Promise<T> {
    const response = await this.request(path, { method, body: body instanceof File ? body : JSON.stringify(body) });
    return (await response.json()) as T;
  }
}
