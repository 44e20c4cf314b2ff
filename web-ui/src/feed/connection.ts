// The state of the link to the job, and retrying until it is back.

import { Refusal } from "../api/client";

export const RETRY_MS = 2000;

/**
 * The state of the link to the job. It is silent while an answer is overdue. A cause is the server's own words, where it
 * gave any.
 */
export type Connection =
  | { state: "connecting" | "live" | "silent" | "record" | "ended" | "unauthorized" }
  | { state: "disconnected"; cause: string | null };

/** What a failed request says about the link. */
export function connectionAfter(error: unknown): Connection {
  if (!(error instanceof Refusal)) return { state: "disconnected", cause: null };
  return error.status === 401 ? { state: "unauthorized" } : { state: "disconnected", cause: error.message };
}

export const sleep = (milliseconds: number) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Runs `attempt` again and again with a pause between, until the returned function is called. */
export function repeat(attempt: (signal: AbortSignal) => Promise<void>, onFailure: (error: unknown) => void) {
  const stopped = new AbortController();
  const run = async () => {
    while (!stopped.signal.aborted) {
      await attempt(stopped.signal).catch((error: unknown) => {
        if (!stopped.signal.aborted) onFailure(error);
      });
      await sleep(RETRY_MS);
    }
  };
  void run();
  return () => stopped.abort();
}
